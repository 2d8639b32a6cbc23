package cuda

import (
	"cmp"
	"math"

	"github.com/shunt/shunt/ops"
)

// mlaArgs is Mla in kernels/mla.cuh.
type mlaArgs struct {
	batchArgs
	queries, latent, norm, ropeTable, cache, scratch uint64
	eps, scale                                       float32
}

// A block of kernels/mla_pipeline.cuh.
const (
	mlaPipelineTile    = 64 // rows, and keys
	mlaPipelineShared  = 26*mlaPipelineTile*panelRowBytes + panelAlignment
	mlaPipelineThreads = 4 * warpgroup
)

// mla plans multi-head latent attention: RoPE and the write to the KV cache, the absorbed form for decodes and short
// chunks, and the expanded form for long ones.
func (p *planner) mla(op ops.MLA) {
	b := op.Batch
	heads, latentDim, nopeDim, ropeDim := op.KeyUp.Dim(0), op.KeyUp.Dim(1), op.KeyUp.Dim(2), op.RoPE.Dim(1)
	args := mlaArgs{
		newBatchArgs(b), op.Queries.Addr, op.Latent.Addr, op.Norm.Addr, op.RoPE.Addr, op.Cache.Addr, op.Scratch.Addr,
		op.Eps, op.Scale * math.Log2E,
	}
	shape := p.cacheShape(op.Cache, heads, 1, 0)
	shape["kLatentDim"], shape["kRopeDim"], shape["kNopeDim"] = latentDim, ropeDim, nopeDim
	if !op.Queries.Present() {
		p.mlaRoPE(op, shape, args, b.Tokens)
		return
	}
	expanded, rest := p.planExpansion(op, shape)
	p.mlaRoPE(op, shape, args, rest.Tokens)
	absorbed, absorbedArgs := op, args
	absorbed.Batch, absorbedArgs.batchArgs = rest, newBatchArgs(rest)
	p.attendAbsorbed(absorbed, shape, absorbedArgs)
	p.attendExpanded(expanded, shape, args)
}

func (p *planner) mlaRoPE(op ops.MLA, shape constants, args mlaArgs, absorbed ops.Count) {
	const threads = 128
	p.add(launch{
		kernel: newKernel("mla_rope", shape, constants{"kThreads": threads, "kInterleaved": op.Interleaved, "kQueriesToo": op.Queries.Present()}),
		blocks: op.Batch.Tokens.Max, threads: threads, args: []any{args, absorbed.Live, cmp.Or(op.CacheFactor, 1)},
	})
}

// attendAbsorbed plans the GEMM that absorbs KeyUp into the queries, attention, and the GEMM with ValueUp.
func (p *planner) attendAbsorbed(op ops.MLA, shape constants, args mlaArgs) {
	b := op.Batch
	latentDim, nopeDim, ropeDim := op.KeyUp.Dim(1), op.KeyUp.Dim(2), op.RoPE.Dim(1)

	// For each token and head, Scratch has the absorbed query and then the result of its attention.
	queryDim := latentDim + ropeDim
	absorbed := headRows{op.Scratch.Addr, queryDim + latentDim}
	attended := headRows{op.Scratch.Addr + uint64(2*queryDim), queryDim + latentDim}
	p.mlaGEMM(b.Tokens, headRows{op.Queries.Addr, nopeDim + ropeDim}, op.KeyUp, absorbed)
	switch {
	case op.Picks.Present():
		p.attendSparsely(op.Sparse(), absorbed, attended, latentDim)
	case p.wgmma && latentDim == 512 && ropeDim == 64 && op.Cache.DType == ops.BF16:
		p.mlaWGMMA(op, shape, args)
	default:
		p.mlaMMA(op, shape, args)
	}
	p.mlaGEMM(b.Tokens, attended, op.ValueUp, headRows{op.Out.Addr, op.ValueUp.Dim(1)})
}

// mlaWGMMA plans Hopper's attention for decodes and chunks alike, and the merge of the contexts that it splits.
func (p *planner) mlaWGMMA(op ops.MLA, shape constants, args mlaArgs) {
	const tileRows, splitBytes = mlaPipelineTile, 16
	heads, latentDim, width := op.KeyUp.Dim(0), op.KeyUp.Dim(1), op.Cache.Dim(2)
	columns := ceilDiv(heads, tileRows)
	blocks, unitRows := max(1, p.multiprocessors/columns), max(1, tileRows/heads)*heads
	schedule := constants{"kBlocks": blocks, "kSplit": !p.deterministic}

	var partials, splits uint64
	if !p.deterministic {
		partialBytes := unitRows*4*latentDim + ceilDiv(unitRows, 16)*16*8
		partials, splits = p.scratch("mla partials", 2*blocks*partialBytes), p.scratch("mla splits", blocks*splitBytes)
	}
	queries := op.Scratch
	queries.Shape = []int{op.Batch.Tokens.Max * heads, width + latentDim}
	k := newKernel("mla_wgmma", shape, schedule, constants{"kCluster": 2 - columns%2})
	k.shared = mlaPipelineShared
	p.add(launch{
		kernel: k, blocks: columns, blockRows: blocks, threads: mlaPipelineThreads,
		args: []any{args, mapMatrix(queries, ops.PageSize), mapMatrix(op.Cache, ops.PageSize), partials, splits},
	})
	if !p.deterministic {
		p.add(launch{
			kernel: newKernel("mla_wgmma_merge", shape, schedule), threads: latentDim / 4, args: []any{args, partials, splits},
			blocks: min(op.Batch.Tokens.Max*heads, 4*p.multiprocessors),
		})
	}
}

// mlaMMA plans the attention that any card can run, of any shape.
func (p *planner) mlaMMA(op ops.MLA, shape constants, args mlaArgs) {
	if op.Batch.Verifies() && !p.deterministic {
		op.Batch = asDecodes(op.Batch)
		args.batchArgs = newBatchArgs(op.Batch)
	}
	b, heads := op.Batch, op.KeyUp.Dim(0)
	if b.Decodes.Max > 0 && !p.deterministic {
		p.mlaDecodes(op, shape, args)
	}
	if b.Chunks.Max > 0 || p.deterministic {
		const rows = 64
		l := p.mlaAttention(op, shape, rows, 0)
		l.blocks, l.args = b.Tokens.Max*heads/rows+mostSequences(b), []any{args, uint64(0), uint64(0)}
		p.add(l)
	}
}

// mlaDecodes plans split-KV attention, and the merge of its parts.
func (p *planner) mlaDecodes(op ops.MLA, shape constants, args mlaArgs) {
	heads, latentDim, decodes := op.KeyUp.Dim(0), op.KeyUp.Dim(1), op.Batch.Decodes.Max
	rows := min(max(ceilPow2(heads), 16), 64)
	columns := ceilDiv(heads, rows)
	parts := max(1, p.multiprocessors/columns)
	if rows == 16 && 2*decodes > parts {
		parts *= 2 // two such blocks fit a multiprocessor, and whole sequences would load it unevenly
	}
	operands := []any{args, p.scratch("mla partials", parts*heads*(4*latentDim+16)), p.scratch("mla splits", decodes*8)}
	l := p.mlaAttention(op, shape, rows, parts)
	l.blocks, l.blockRows, l.args = columns, parts+decodes, operands
	p.add(l)
	shares := min(heads, ceilDiv(4*p.multiprocessors, decodes))
	p.add(launch{kernel: newKernel("mla_merge", shape), blocks: shares, blockRows: decodes, threads: latentDim / 4, args: operands})
}

// mlaAttention returns a launch without its grid and its arguments.
func (p *planner) mlaAttention(op ops.MLA, shape constants, rows, parts int) launch {
	tile, shared, threads := mlaTile(rows, op.KeyUp.Dim(1), op.Cache.Dim(2))
	k := newKernel("mla_attention", shape, tile, constants{"kParts": parts, "kDecodesToo": p.deterministic})
	k.shared = shared
	return launch{kernel: k, threads: threads}
}

// mlaTile returns what a block of kernels/mla_tile.cuh needs. Width is the channels of a key and its value together.
func mlaTile(rows, valueDim, width int) (shape constants, shared, threads int) {
	const keys = 32
	slices := 2
	if rows <= 32 && valueDim%64 == 0 {
		slices = 4
	}
	return constants{"kTileRows": rows, "kTileKeys": keys, "kSlices": slices}, 2 * keys * (2*width + 16), 2 * rows * slices
}
