package cuda

import (
	"math"

	"github.com/shunt/shunt/ops"
)

// sparseAttentionArgs is SparseAttention in kernels/sparse_attention.cuh.
type sparseAttentionArgs struct {
	batch, windowBatch                               batchArgs
	queries, out, keys, values, recent, picks, sinks uint64
	scale                                            float32
	mostParts                                        int32
	masks                                            pickMasks
	fillingTokens, _                                 int32
}

func (p *planner) sparseAttention(op ops.SparseAttention) {
	valueDim := op.Out.Dim(1) / op.Heads
	p.attendSparsely(op, headRows{op.Queries.Addr, op.KeyDim()}, headRows{op.Out.Addr, valueDim}, valueDim)
}

// attendSparsely takes queries and results wherever they lie. It splits the tokens' keys if whole lists would leave the card
// idle, unless the sums must have one order.
func (p *planner) attendSparsely(op ops.SparseAttention, queries, out headRows, valueDim int) {
	tokens, group, width := op.Batch.Tokens.Max, op.Heads/op.KVHeads, op.KeyDim()
	if op.Values.Present() {
		width += valueDim
	}
	rows := min(max(ceilPow2(group), 16), 64)
	onWGMMA := p.attendsOnWGMMA(op, valueDim)
	if onWGMMA {
		rows = mlaPipelineTile
	}
	blocks, parts := tokens*op.KVHeads*ceilDiv(group, rows), 1
	var partials uint64
	if fitting := p.multiprocessors * min(64/rows, 2); !p.deterministic && 0 < blocks && 2*blocks <= fitting {
		parts = fitting / blocks
		partials = p.scratch("mla partials", tokens*parts*op.Heads*(4*valueDim+16))
	}
	operands := sparseAttentionArgs{
		batch: newBatchArgs(op.Batch), windowBatch: newBatchArgs(op.WindowBatch), queries: queries.addr, out: out.addr,
		keys: op.Keys.Addr, values: op.Values.Addr, recent: op.Recent.Addr, picks: op.Picks.Addr, sinks: op.Sinks.Addr,
		scale: op.Scale * math.Log2E, mostParts: int32(parts),
	}

	shape := p.sparseShape(op)
	shape["kValueDim"], shape["kQueryRow"], shape["kQueryStride"], shape["kOutStride"] = valueDim, op.Heads*queries.stride, queries.stride, out.stride
	if op.Queries.Present() {
		shape["kQueryRow"] = op.Queries.Dim(1)
	}
	if parts == 1 && p.attendsDensely(op, valueDim) {
		operands = p.attendDensely(op, shape, operands)
	}
	args := []any{operands, partials}
	tile, shared, threads := mlaTile(rows, valueDim, width)
	if onWGMMA {
		tile = constants{"kTileKeys": mlaPipelineTile}
		attend := newKernel("sparse_attention_wgmma", shape, tile)
		attend.shared = mlaPipelineShared
		p.add(launch{kernel: attend, blocks: min(blocks*parts, p.multiprocessors), threads: mlaPipelineThreads, args: args})
	} else {
		attend := newKernel("sparse_attention", shape, tile, constants{"kParts": 0})
		attend.shared = shared
		p.add(launch{kernel: attend, blocks: blocks, blockRows: parts, threads: threads, args: args})
	}
	if parts > 1 {
		const mostBatch, residentBlocks = 16, 8
		merge := newKernel("sparse_attention_merge", shape, tile, constants{"kBatch": min(ceilPow2(parts), mostBatch)})
		p.add(launch{kernel: merge, blocks: min(tokens*op.Heads, residentBlocks*p.multiprocessors), threads: valueDim / 4, args: args})
	}
}

// attendsOnWGMMA reports whether the keys are rows that kernels/mla_pipeline.cuh takes.
func (t target) attendsOnWGMMA(op ops.SparseAttention, valueDim int) bool {
	shared := op.KVHeads == 1 && !op.Values.Present()
	return t.wgmma && shared && valueDim == 512 && op.KeyDim()%panelK == 0
}

// sparseShape returns those constants of kernels/sparse_attention.cuh that describe the keys.
func (t target) sparseShape(op ops.SparseAttention) constants {
	cache, ratio, topK := op.Recent, 0, 0
	if op.Keys.Present() {
		cache, ratio = op.Keys.Tensor, op.Keys.Ratio
	}
	if op.Picks.Present() {
		topK = op.Picks.Dim(2)
	}
	shape := t.cacheShape(cache, op.Heads, op.KVHeads, 0)
	shape["kKeyDim"], shape["kValuesApart"], shape["kSinks"] = op.KeyDim(), op.Values.Present(), op.Sinks.Present()
	shape["kRecent"], shape["kRatio"], shape["kTopK"], shape["kBlock"] = op.Window, ratio, topK, op.Block
	shape["kTail"], shape["kOneList"] = op.Tail, op.Picks.Present() && op.Picks.Dim(1) == 1
	return shape
}
