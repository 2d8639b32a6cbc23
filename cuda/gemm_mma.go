package cuda

// The tiled GEMMs that every card can run. See kernels/gemm_mma.cuh. The figures come from measurements on an H200, where
// two blocks of four warps on a multiprocessor beat one of eight: each works while the other starts, waits or stores.

// mmaTiling is the shape of their block.
type mmaTiling struct {
	columns               int // rows of weights
	rowWarps, columnWarps int
	stepK, stages         int
	copyParts             int
}

// fourWarps returns a tiling with three stages, and as many warps side by side as fit, up to some number.
func fourWarps(columns, mostColumnWarps, stepK int) mmaTiling {
	columnWarps := min(mostColumnWarps, columns/16)
	return mmaTiling{columns: columns, rowWarps: 4 / columnWarps, columnWarps: columnWarps, stepK: stepK, stages: 3, copyParts: 2}
}

func (s mmaTiling) sharedBytes(g gemm) int {
	stage := (g.tileRows*g.inBits() + s.columns*g.weight.Format.Bits()) * s.stepK / 8
	if g.fp8In() {
		stage += 4 * (g.tileRows + s.columns) // scales
	}
	return s.stages * stage
}

// deepened gives a short tile more stages, since it mostly waits for its weights.
func (s mmaTiling) deepened(g gemm) mmaTiling {
	const room, mostStages = 44 << 10, 6
	if g.tileRows < mostTileRows {
		s.stages = min(max(room*s.stages/s.sharedBytes(g), s.stages), mostStages)
	}
	return s
}

func (g gemm) inBits() int { return 8 * g.inRowBytes() / g.k() }

// prefersSplit reports whether a dense layer has too few tiles of 64 x 64, so that it is faster to split K.
func (t target) prefersSplit(g gemm, enoughTiles int) bool {
	return !t.deterministic && !g.grouped && ceilDiv(g.inRows, 64)*g.columnTiles(64) < enoughTiles
}

// gemmMMA halves its steps where only that lets two blocks share a multiprocessor.
func (p *planner) gemmMMA(g gemm) {
	s := fourWarps(p.tileColumns(g), 2, 64).deepened(g)
	if s.sharedBytes(g) > p.pairedShared {
		s.stepK = 32
	}
	p.addMMA(g, s, newKernel("gemm_mma", g.shape(), s.shape(g)))
}

// shape returns the constants that kernels/gemm_mma.cuh adds to those of a GEMM.
func (s mmaTiling) shape(g gemm) constants {
	heights := 1
	if g.grouped || g.tileRows < mostTileRows { // many tiles lack rows: an expert's last, or a small batch's only one
		heights = min(g.tileRows/16/s.rowWarps, 4)
	}
	return constants{
		"kTileColumns": s.columns, "kRowWarps": s.rowWarps, "kColumnWarps": s.columnWarps, "kHeights": heights,
		"kStepK": s.stepK, "kStages": s.stages, "kCopyParts": s.copyParts,
		"kInBits": g.inBits(), "kWeightBits": g.weight.Format.Bits(), "kInPitch": g.inPitch,
	}
}

func (p *planner) addMMA(g gemm, s mmaTiling, k kernel) {
	k.shared = s.sharedBytes(g)
	p.add(launch{kernel: k, blocks: g.mostTiles * g.columnTiles(s.columns), threads: 32 * s.rowWarps * s.columnWarps, args: []any{g.args}})
}
