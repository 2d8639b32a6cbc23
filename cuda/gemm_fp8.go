package cuda

import "github.com/shunt/shunt/ops"

// GEMMs of FP8 rows and FP8 weights. The rows are cast by the kernel that writes them where that can: a norm, or the
// experts' first GEMM. Otherwise gemm_fp8_cast does it or, for very few rows, the GEMM itself.

// fp8Rows is where rows lie once they are cast.
type fp8Rows struct{ values, scales uint64 }

// castOf is BF16 rows, by their address, with their cast.
type castOf struct {
	in uint64
	fp8Rows
}

// castIn returns the place for the cast of a Linear's input, within its scratch.
func castIn(op ops.Linear) castOf {
	return castOf{op.In.Addr, fp8Rows{op.Scratch.Addr, op.Scratch.Addr + uint64(op.Rows.Max*op.Weight.K())}}
}

// castAfter returns where a norm is to put the cast of its rows, if a Linear among the next operations will want it.
func (t target) castAfter(norm ops.Norm, rest []ops.Op) (cast castOf, wanted bool) {
	for _, op := range rest {
		if linear, ok := op.(ops.Linear); ok && linear.Weight.CastsRows() {
			return castIn(linear), sameRows(linear.Rows, norm.Rows) && linear.In.Addr == norm.Out.Addr && !t.takesGEMV(linear)
		}
		if !keepsCast(op, norm.Out.Addr) {
			break
		}
	}
	return castOf{}, false
}

// keepsCast reports whether the cast of some rows is still good after an operation that does not itself cast others.
func keepsCast(op ops.Op, rows uint64) bool {
	switch op := op.(type) {
	case ops.Linear:
		return op.Out.Addr != rows && !op.Weight.Order.Present() // which would use the same scratch
	case ops.Route:
		return true
	}
	return false
}

// castLinearInput gives a dense GEMM its rows in FP8.
func (p *planner) castLinearInput(g *gemm, op ops.Linear) {
	const fewRows = 4
	want := castIn(op)
	if p.cast.castOf != want || p.cast.count != op.Rows.Live.Addr {
		if p.streams(g.workload) && op.Rows.Max <= fewRows {
			g.castsItself = true
			return
		}
		p.castRows(*g, want.fp8Rows, g.k())
		p.cast.castOf, p.cast.count = want, op.Rows.Live.Addr
	}
	g.args.in, g.args.inScales, g.inPitch = want.values, want.scales, g.k()
}

// castActivations arranges for the rows between the experts' two GEMMs to become FP8, each in the first half of its
// place, and plans the first GEMM.
func (p *planner) castActivations(up gemm, down *gemm) {
	if p.streams(up.workload) && up.tileRows == 8 {
		down.castsItself = true
		p.gemm(up)
		return
	}
	down.args.inScales = p.scratch("activation scales", 4*down.inRows*ops.ScaleBlocks(down.k()))
	// A tile of the first GEMM can cast if it holds whole blocks, which is worth it if such wide tiles fill the card.
	fills := up.typicalTiles*up.columnTiles(2*ops.ScaleBlock) >= p.multiprocessors
	if p.wgmma && up.fp8In() && up.mode == swiGLU && !p.streams(up.workload) && fills {
		up.fp8Out, up.outScales = true, down.args.inScales
		p.gemm(up)
		return
	}
	p.gemm(up)
	p.castRows(*down, fp8Rows{down.args.in, down.args.inScales}, down.inPitch)
}

// castRows plans gemm_fp8_cast for a GEMM's input.
func (p *planner) castRows(g gemm, to fp8Rows, pitch int) {
	const threadsOnMultiprocessor = 2048
	threads := rowThreads(g.k())
	if g.inRows > p.multiprocessors {
		threads = rowThreads(ceilDiv(g.k(), 4)) // more loads are then on their way at once
	}
	p.add(launch{
		kernel: newKernel("gemm_fp8_cast", constants{"kK": g.k(), "kOutPitch": pitch, "kThreads": threads, "kGrouped": g.grouped, "kPortable": p.portable}),
		blocks: min(g.inRows, 4*p.multiprocessors*threadsOnMultiprocessor/threads), threads: threads,
		args: []any{g.args.count, g.args.tiles, g.args.in, to.values, to.scales},
	})
}

func (p *planner) fp8GEMMWGMMA(g gemm) {
	b := p.newWGMMABlock(g)
	p.addWGMMA(g, b, newKernel("gemm_fp8", g.shape(), b.shape(g)))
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
	p.addMMA(g, s, newKernel("gemm_fp8_mma", g.shape(), constants{"kBand": g.weight.Band}, s.shape(g)))
}

func (p *planner) fp8GEMMStream(g gemm) {
	rows, slabs, warps, batch := p.fp8StreamSplit(g)
	tiles, revisits := p.streamedTiles(g.workload)
	p.add(launch{
		kernel: newKernel("gemm_fp8_stream", g.shape(), revisits, constants{
			"kRows": rows, "kSlabs": slabs, "kWarps": warps, "kBatch": batch,
			"kBand": g.weight.Band, "kInPitch": g.inPitch, "kCast": g.castsItself, "kPortable": p.portable,
		}),
		blocks: g.columnTiles(slabs * streamColumns), blockRows: tiles * g.tileRows / rows, threads: 32 * warps, args: []any{g.args},
	})
}

// fp8StreamSplit returns the shape of a block of gemm_fp8_stream. For a few rows it aims at enough warps to fill the
// card once. For more, the warps depend on K alone, so that a row's sum has the same order in any batch.
func (t target) fp8StreamSplit(g gemm) (rows, slabs, warps, batch int) {
	steps := ops.ScaleBlocks(g.k())
	if !t.streams(g.workload) {
		slabs = 2
		if g.typicalTiles*g.columnTiles(2*streamColumns) < t.multiprocessors {
			slabs = 1
		}
		return 32, slabs, min(ceilDiv(steps, 2), 4), 1
	}
	const fill = 32 // warps on a multiprocessor
	most := min(max(fill*t.multiprocessors/(g.typicalTiles*g.columnTiles(streamColumns)), 2), 16)
	batch = 1
	if steps > most && steps <= 2*most && g.tileRows == 8 && !g.gather {
		batch = 2 // all is loaded at once
	}
	batches := ceilDiv(steps, batch)
	return g.tileRows, 1, ceilDiv(batches, ceilDiv(batches, most)), batch
}
