package cuda

import "github.com/shunt/shunt/ops"

// bundleRows is the rows of 4-bit weights whose scales lie together. See kernels/quant_gemm_repack_scales.cu.
const bundleRows = 8

// fourBits reports whether a matrix has a format of 4 bits, with its scales apart.
func fourBits(m ops.Matrix) bool { return m.Format != ops.QuantBlocks && m.Format.Bits() == 4 }

// scaleEntry returns the channels and the bytes of an entry in a table of scales. Kernels take two of NVFP4's as one.
func scaleEntry(m ops.Matrix) (channels, bytes int) {
	if m.Format == ops.QuantNVFP4 {
		return 2 * ops.NVFP4Group, 2
	}
	return m.Group, m.Scales.DType.Size()
}

// bundled reports whether repack interleaves a matrix's scales and zero points.
func bundled(m ops.Matrix) bool { return fourBits(m) && m.Rows()%bundleRows == 0 }

// repack reorders weights of 4 bits, and their scales and zero points. Others are read as they were published.
func (p *planner) repack(op ops.Repack) {
	const threads, chunkBytes = 256, 16
	m := op.Matrix
	if !fourBits(m) {
		return
	}
	chunks := m.Size() / chunkBytes
	p.add(launch{
		kernel: newKernel("quant_gemm_repack", constants{"kFloats": m.Format != ops.QuantInt4}),
		blocks: min(ceilDiv(chunks, threads), 8*p.multiprocessors), threads: threads,
		args: []any{m.Tensor, uint64(chunks)}, exclusive: true,
	})
	group, _ := scaleEntry(m)
	rows, rowEntries := m.Len()/m.Dim(-1), ceilDiv(m.K(), group)
	for _, table := range []ops.Tensor{m.Scales, m.Zeros} {
		if table.Present() && bundled(m) {
			entryBytes := table.Size() / (rows * rowEntries)
			p.add(launch{
				kernel: newKernel("quant_gemm_repack_scales", constants{"kBlocks": rowEntries, "kEntryBytes": entryBytes, "kThreads": threads}),
				blocks: rows / bundleRows, threads: threads, args: []any{table}, exclusive: true,
			})
		}
	}
}

// quantShape returns the constants that kernels/quant_gemm.cuh adds to those of shape.
func (g gemm) quantShape() constants {
	m := g.weight
	group, _ := scaleEntry(m)
	return constants{
		"kFormat": int(m.Format), "kBand": m.Band, "kGroup": group, "kZeros": m.Zeros.Present(), "kBundled": bundled(m),
		"kF16Scales": m.Scales.DType == ops.F16,
	}
}

// orderInputs plans a copy of a GEMM's input rows in the Order of its weights' columns, and has the GEMM read that.
func (p *planner) orderInputs(g *gemm) {
	const threads = 256
	p.add(launch{
		kernel: newKernel("quant_gemm_order", g.shape(), constants{"kThreads": threads}),
		blocks: g.mostTiles * g.tileRows, threads: threads, args: []any{g.args, g.weight.Order, g.ordered},
	})
	g.args.in, g.gather = g.ordered, false
}

func (p *planner) quantGEMMStream(g gemm) {
	s := p.quantSplit(g)
	p.add(launch{
		kernel: p.amongFewRows(newKernel("quant_gemm_stream", g.shape(), g.quantShape(), constants{
			"kRows": s.rows, "kSlabs": s.slabs, "kWarps": s.warps, "kBatch": s.batch,
		})),
		blocks: g.columnTiles(s.slabs * streamColumns), blockRows: g.mostTiles * g.tileRows / s.rows, threads: 32 * s.warps,
		args: []any{g.args},
	})
}

func (p *planner) quantGEMMWGMMA(g gemm) {
	// A stage is 128 channels of the tile's input rows, and of 64 rows of weights for each warpgroup.
	const room, mostStages, stageK = 224 << 10, 12, 128
	const loadingThreads = 96
	groups := p.quantGroups(g)
	columns := 64 * groups
	stageBytes := (2*g.tileRows + columns) * stageK
	stages := min(room/stageBytes, mostStages)
	k := newKernel("quant_gemm_wgmma", g.shape(), g.quantShape(), constants{"kGroups": groups, "kStages": stages, "kRowsFirst": g.rowsFirst()})
	k.shared = stages*stageBytes + panelAlignment
	p.add(launch{
		kernel: k, blocks: min(g.mostTiles*g.columnTiles(columns), p.multiprocessors), threads: warpgroup*groups + loadingThreads,
		args: []any{g.args, mapMatrix(g.weight.Tensor, g.outputs(columns))},
	})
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
	p.addMMA(g, s, newKernel("quant_gemm_mma", g.shape(), g.quantShape(), s.shape(g)))
}

// quantGroups returns the warpgroups of quant_gemm_wgmma. More of them share the input rows, and hide each other's waits.
func (t target) quantGroups(g gemm) int {
	most := 3
	if g.tileRows > 64 {
		most = 2 // three would have too few registers
	}
	cost := func(groups int) int {
		return ceilDiv(g.typicalTiles*g.columnTiles(64*groups), t.multiprocessors) * (groups + 1)
	}
	best := most
	for groups := most - 1; groups > 0; groups-- {
		if cost(groups) < cost(best) {
			best = groups
		}
	}
	return best
}

// quantSplit is the shape of a block of quant_gemm_stream: its kRows, kSlabs, kWarps and kBatch.
type quantSplit struct{ rows, slabs, warps, batch int }

func (t target) quantSplit(g gemm) quantSplit {
	steps := ceilDiv(g.k()*g.weight.Format.Bits(), 4*128) // of four chunks of 128 bits
	if !t.streams(g.workload) {
		s := quantSplit{rows: min(g.tileRows, 32), slabs: 4, warps: min(ceilDiv(steps, 4), 4), batch: 1}
		for s.slabs > 1 && g.typicalTiles*g.columnTiles(s.slabs*streamColumns) < t.multiprocessors {
			s.slabs /= 2
		}
		return s
	}
	const fill = 24 // warps on a multiprocessor
	s := quantSplit{rows: g.tileRows, slabs: 1, batch: 2}
	if !g.grouped && fourBits(g.weight) && g.mostTiles > 1 && g.mostTiles*g.columnTiles(streamColumns) > t.multiprocessors {
		s.slabs = 2 // the input rows are many times the bytes of a slab, so a multiprocessor should read them once
	}
	most := min(max(fill*t.multiprocessors/(g.typicalTiles*g.columnTiles(s.slabs*streamColumns)), 2), 16)
	if steps > 2*most && steps <= 4*most && s.rows == 8 {
		s.batch = 4 // all is loaded at once
	}
	batches := ceilDiv(steps, s.batch)
	s.warps = ceilDiv(batches, ceilDiv(batches, most))
	return s
}
