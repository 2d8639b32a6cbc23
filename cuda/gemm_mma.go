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
	p.addMMA("gemm_mma", g, s, nil)
}

// fp8GEMMMMA gives a warp 32 columns at most, since it holds a step's sums beside its totals. Where two blocks
// cannot share a multiprocessor, one has eight warps.
func (p *planner) fp8GEMMMMA(g gemm) {
	if p.prefersSplit(g, p.multiprocessors/2) {
		p.fp8GEMMStream(g)
		return
	}
	columns := p.tileColumns(g)
	s := fourWarps(min(columns, 64), 2, 128)
	if s.sharedBytes(g) > p.pairedShared && columns == 128 {
		s.columns, s.columnWarps = columns, 4
	}
	s.copyParts = 4
	p.addMMA("gemm_fp8_mma", g, s, constants{"kBand": g.weight.Band})
}

// quantGEMMMMA puts its warps side by side, so that each weight is dequantised once.
func (p *planner) quantGEMMMMA(g gemm) {
	if p.prefersSplit(g, 3*p.multiprocessors/4) {
		p.quantGEMMStream(g)
		return
	}
	s := fourWarps(p.tileColumns(g), 4, 64).deepened(g)
	if g.tileRows == mostTileRows && s.columns == 128 {
		s.stages, s.copyParts = 2, 1
	}
	p.addMMA("quant_gemm_mma", g, s, g.quantShape())
}

func (p *planner) addMMA(name string, g gemm, s mmaTiling, own constants) {
	heights := 1
	if g.grouped || g.tileRows < mostTileRows { // many tiles lack rows: an expert's last, or a small batch's only one
		heights = min(g.tileRows/16/s.rowWarps, 4)
	}
	k := newKernel(name, g.shape(), own, constants{
		"kTileColumns": s.columns, "kRowWarps": s.rowWarps, "kColumnWarps": s.columnWarps, "kHeights": heights,
		"kStepK": s.stepK, "kStages": s.stages, "kCopyParts": s.copyParts,
		"kInBits": g.inBits(), "kWeightBits": g.weight.Format.Bits(), "kInPitch": g.inPitch,
	})
	k.shared = s.sharedBytes(g)
	p.add(launch{kernel: k, blocks: g.mostTiles * g.columnTiles(s.columns), threads: 32 * s.rowWarps * s.columnWarps, args: []any{g.args}})
}
