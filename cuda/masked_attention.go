package cuda

import "github.com/shunt/shunt/ops"

// pickMasks is PickMasks in kernels/pick_masks.cuh.
type pickMasks struct {
	words           uint64
	stride, context int32
}

// masksPicks reports whether a program's chunks may attend densely under masks. That rounds differently from a gather, so a
// deterministic program never does.
func (t target) masksPicks(op ops.SparseAttention) bool {
	const leastTokens = 129 // a shorter chunk would save less than the further launches cost
	return t.wgmma && !t.deterministic && t.wantsPromptForm(op.Batch, leastTokens) && op.Block == ceilPow2(op.Block)
}

// pickedKeys returns the most keys that a token's picks stand for.
func pickedKeys(op ops.SparseAttention) int { return op.Picks.Dim(2) * op.Block }

// maskShape returns the Shape of kernels/pick_masks.cuh.
func maskShape(op ops.SparseAttention) constants {
	return constants{"kBlock": op.Block, "kLists": op.Picks.Dim(1)}
}

// maskPicks plans the masks of a step's tokens before a position, or before an earlier one if their memory is short.
func (p *planner) maskPicks(op ops.SparseAttention, context int) pickMasks {
	const room, mostWords, vecWords, threads = 16 << 20, 1024, 4, 128
	lists := op.Batch.Tokens.Max * op.Picks.Dim(1)
	stride := vecWords * min(ceilDiv(context, 32*vecWords*op.Block), mostWords/vecWords, room/(4*vecWords*lists))
	masks := pickMasks{p.scratch("pick masks", room), int32(stride), int32(min(context, 32*stride*op.Block))}
	p.add(launch{
		kernel: newKernel("masked_attention_picks", maskShape(op), constants{"kTopK": op.Picks.Dim(2), "kTail": op.Tail, "kMostWords": mostWords, "kThreads": threads}),
		blocks: lists, threads: threads, args: []any{newBatchArgs(op.Batch), op.Picks.Addr, masks},
	})
	return masks
}

// attendsDensely reports whether an operation is grouped-query attention that kernels/masked_attention.cu can take.
func (t target) attendsDensely(op ops.SparseAttention, valueDim int) bool {
	plain := op.Values.Present() && op.Picks.Present() && op.Keys.Ratio == 1 && !op.Sinks.Present()
	return plain && t.masksPicks(op) && op.KeyDim() == valueDim && (valueDim == 128 || valueDim == 256)
}

// attendDensely plans the tokens that are early in their contexts. It returns the arguments by which a gather leaves those out.
func (p *planner) attendDensely(op ops.SparseAttention, shape constants, args sparseAttentionArgs) sparseAttentionArgs {
	dim, tiling := op.KeyDim(), attentionTiling{rows: 128, keys: 128, stages: 3, heldDim: 128}
	if dim == 256 {
		tiling = attentionTiling{rows: 128, keys: 64, stages: 2}
	}
	// A tile of keys costs about as much as its gather for one token, and serves all the tokens of a tile of queries.
	tileTokens := max(tiling.rows*op.KVHeads/op.Heads, 1)
	args.masks = p.maskPicks(op, tileTokens*pickedKeys(op))
	args.fillingTokens = int32(ceilDiv(p.multiprocessors*tiling.rows, op.Heads))

	l := tiling.launch(newKernel("masked_attention", shape, tiling.shape(), constants{"kLists": op.Picks.Dim(1), "kDecodesToo": false}), dim, dim)
	l.blocks = p.multiprocessors
	l.args = []any{args, mapMatrix(op.Keys.Tensor, ops.PageSize), mapMatrix(op.Values, ops.PageSize), p.ticketCounter()}
	p.add(l)
	return args
}
