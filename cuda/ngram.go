package cuda

import "github.com/shunt/shunt/ops"

// nGramArgs is NGrams in kernels/ngram.cuh.
type nGramArgs struct {
	stateBatchArgs
	ids, last, history uint64
	multipliers        [ops.NGramHistory + 1]int64
	boundary           int32
}

// nGramEmbed plans the lookups, and then the update of the histories that they read.
func (p *planner) nGramEmbed(op ops.NGramEmbed) {
	const threads, lookupThreads = 128, 256
	args := nGramArgs{stateBatchArgs: newStateBatchArgs(op.Batch), ids: op.Tokens.Addr, last: op.Last.Addr, history: op.History.Addr, boundary: op.Boundary}
	copy(args.multipliers[:], op.Multipliers)
	shape := constants{"kHistory": ops.NGramHistory}
	// A range's blocks must be a good part of those that run at once, or all ranges would run together.
	heads, dim, ranges := len(op.Sizes), op.Table.Dim(1), 1
	blocks := ceilDiv(op.Batch.Tokens.Max*dim/8, lookupThreads)
	if blocks >= p.multiprocessors {
		ranges = 8
	}
	p.add(launch{
		kernel: newKernel("ngram_embed", shape, constants{"kLongest": len(op.Multipliers), "kHeads": heads, "kDim": dim, "kRanges": ranges}),
		blocks: blocks, blockRows: heads * ranges, threads: lookupThreads,
		args: []any{args, op.Sizes, op.Table, op.Out},
	})
	p.add(launch{kernel: newKernel("ngram_history", shape), blocks: ceilDiv(mostSequences(op.Batch), threads), threads: threads, args: []any{args}})
}

func (p *planner) nGramMatch(op ops.NGramMatch) {
	n, hidden := op.Queries.Dim(1), op.Queries.Dim(2)
	p.add(launch{
		kernel: newKernel("ngram_match", constants{"kStreams": n, "kHidden": hidden, "kOutWidth": op.Out.Dim(1)}), blocks: op.Rows.Max, threads: 32 * n,
		args: []any{op.Rows.Live, int32(op.Dealt.First), int32(op.Dealt.Stride), op.Queries, op.Keys, op.Out},
	})
}

func (p *planner) nGramAdd(op ops.NGramAdd) {
	width := op.Streams.Dim(1)
	p.add(launch{
		kernel: newKernel("ngram_add", constants{"kWidth": width}), blocks: op.Rows.Max, threads: min(rowThreads(width), 512),
		args: []any{op.Rows.Live, int32(op.Dealt.First), int32(op.Dealt.Stride), op.Values, op.Convolved, op.Streams},
	})
}
