package cuda

import (
	"cmp"
	"math"
	"strings"

	"github.com/shunt/shunt/ops"
)

// batchArgs is Batch in kernels/batch.cuh.
type batchArgs struct {
	tokens, decodes, chunks                                       uint64
	positions, slotMapping, starts, blockTableStarts, blockTables uint64
}

func newBatchArgs(b ops.Batch) batchArgs {
	return batchArgs{
		b.Tokens.Live.Addr, b.Decodes.Live.Addr, b.Chunks.Live.Addr,
		b.Positions.Addr, b.SlotMapping.Addr, b.Starts.Addr, b.BlockTableStarts.Addr, b.BlockTables.Addr,
	}
}

func mostSequences(b ops.Batch) int { return min(b.Decodes.Max+b.Chunks.Max, b.Tokens.Max) }

// wantsPromptForm reports whether a program needs the kernels for long chunks, which pay from so many tokens on.
func (t target) wantsPromptForm(b ops.Batch, leastTokens int) bool {
	if t.deterministic {
		return b.Prompts.Max > 0
	}
	return b.Chunks.Max > 0 && !b.Verifies() && b.Tokens.Max >= leastTokens
}

// asDecodes presents each token of a batch that verifies drafts as a sequence of its own, for split-KV attention over a cache
// that has all their keys already. The blocks of a sequence's tokens run side by side, and can share its pages in the L2 cache.
// The counts change places, since such a batch has no decodes.
func asDecodes(b ops.Batch) ops.Batch {
	b.Decodes, b.Chunks, b.BlockTableStarts = b.Tokens, ops.Count{Live: b.Decodes.Live}, b.TokenTableStarts
	return b
}

// cacheShape returns the constants of kernels/kv_cache.cuh.
func (t target) cacheShape(cache ops.Tensor, heads, kvHeads, window int) constants {
	return constants{
		"kHeads": heads, "kKVHeads": kvHeads, "kPageSize": ops.PageSize, "kWindow": window,
		"kFP8Cache": cache.DType == ops.U8, "kPortable": t.portable,
	}
}

// attentionArgs is Attention in kernels/attention.cuh.
type attentionArgs struct {
	batchArgs
	qkv, qNorm, kNorm, ropeTable, keys, values, out uint64
	eps, scale                                      float32
	sinks                                           uint64
	keyFactor, valueFactor                          float32
}

// The values of kQKNorm.
const noNorm, normEachHead, normAllHeads = 0, 1, 2

// attention plans up to three kernels. Chunks store their keys first and attend last, so that either kind of sequence
// may read a page that the other fills in the same step.
func (p *planner) attention(op ops.Attention) {
	b := op.Batch
	args := attentionArgs{
		newBatchArgs(b), op.QKV.Addr, op.QNorm.Addr, op.KNorm.Addr, op.RoPE.Addr, op.Keys.Addr, op.Values.Addr, op.Out.Addr,
		op.Eps, op.Scale * math.Log2E, op.Sinks.Addr, cmp.Or(op.KeyFactor, 1), cmp.Or(op.ValueFactor, 1),
	}
	shape := p.cacheShape(op.Keys, op.Heads, op.KVHeads(), op.Window)
	shape["kHeadDim"], shape["kRotaryDim"], shape["kQKNorm"] = op.HeadDim(), op.RoPE.Dim(1), noNorm
	shape["kGated"], shape["kSinks"] = op.Gated, op.Sinks.Present()
	shape["kKeysAsValues"], shape["kNormValues"], shape["kValueDim"] = op.KeysAsValues, op.NormValues, op.HeadDim()/valueSlices(op)
	switch {
	case op.QNorm.Present() && op.QNorm.Len() == op.HeadDim():
		shape["kQKNorm"] = normEachHead
	case op.QNorm.Present():
		shape["kQKNorm"] = normAllHeads
	}

	// How a context is split depends on the batch, so deterministic decodes and drafts take the prefill kernels, or one with their bits.
	if (b.Verifies() || op.Bidirectional) && !p.deterministic {
		p.attentionRoPE(b, shape, args, true, true)
		p.attendInParts(op, shape, args)
		return
	}
	if p.attendsInOrder(op, shape) {
		p.attentionOrdered(op, shape, args)
		return
	}
	var prefill launch
	var rotatesQueries bool
	if b.Chunks.Max > 0 || p.deterministic {
		attend := p.prefillAttention
		if op.Bidirectional {
			attend = (*planner).attentionMMA
		}
		prefill, rotatesQueries = attend(p, op, shape, args)
	}
	if decodesToo := p.deterministic || rotatesFirst(op); b.Chunks.Max > 0 || decodesToo {
		p.attentionRoPE(b, shape, args, decodesToo, !rotatesQueries)
	}
	if b.Decodes.Max > 0 && !p.deterministic {
		p.attentionDecode(op, shape, args)
	}
	p.add(prefill)
}

func (p *planner) attentionRoPE(b ops.Batch, shape constants, args attentionArgs, decodesToo, queriesToo bool) {
	const threads = 128
	k := newKernel("attention_rope", shape, constants{"kThreads": threads, "kDecodesToo": decodesToo, "kQueriesToo": queriesToo})
	p.add(launch{kernel: k, blocks: b.Tokens.Max, threads: threads, args: []any{args}})
}

// rotatesFirst reports whether attention_rope prepares the decodes, and not attention_decode itself.
func rotatesFirst(op ops.Attention) bool { return valueSlices(op) > 1 }

// valueSlices returns how many blocks divide a head's output channels, so that each has its share in registers.
func valueSlices(op ops.Attention) int { return ceilDiv(op.HeadDim(), 256) }

// The layout of Partial in kernels/attention_decode.cuh: for each head of a tile, its channels as float32, 16 bytes of
// padding, its largest score and its sum of weights.
const decodeTileHeads, partialChannelBytes, partialHeadBytes = 8, 4, 16 + 8

func tooShortToSplit(op ops.Attention) bool { return op.Window > 0 && op.Window <= 16*ops.PageSize }

// attendInParts plans split-KV attention for sequences of a few tokens, which share one pass over their context.
func (p *planner) attendInParts(op ops.Attention, shape constants, args attentionArgs) {
	const resident, weightBytes = 2, 8
	columns, channels := op.KVHeads()*valueSlices(op), op.HeadDim()/valueSlices(op)
	parts := max(1, resident*p.multiprocessors/columns)
	if tooShortToSplit(op) {
		parts = 1
	}
	l, tile, rows := p.mmaAttention(op, shape, parts)
	l.blocks, l.blockRows = columns, parts+queryTiles(op, rows)/op.KVHeads() // each tile may round its share up
	l.args = []any{args, p.scratch("partials", 2*parts*columns*rows*(partialChannelBytes*channels+weightBytes))}
	p.add(l)
	if parts > 1 {
		p.add(launch{
			kernel: newKernel("attention_merge", shape, tile), args: l.args,
			blocks: op.Batch.Tokens.Max, blockRows: op.Heads * valueSlices(op), threads: 32 * ceilDiv(channels/4, 32),
		})
	}
}

// attentionDecode plans split-KV attention. A column of its grid is a tile of heads, and a row is a part of a context.
// Where the card has room, a cluster of rows takes each part of a lone sequence's. Several long ones are faster without.
func (p *planner) attentionDecode(op ops.Attention, shape constants, args attentionArgs) {
	const tileHeads, mostParts = decodeTileHeads, 64
	columns := headTiles(op) * valueSlices(op)
	short := tooShortToSplit(op)
	warps := 8
	switch {
	case valueSlices(op) > 1:
		warps = 4
	case op.HeadDim() > 128:
		warps = 5 // as many as shared memory holds
	case short && columns*op.Batch.Decodes.Max > 2*p.multiprocessors:
		warps = 3 // a block mostly waits to start and to end, so many should run at once
	}
	resident := 1 // blocks on a multiprocessor, as far as registers go
	if op.HeadDim() <= 128 {
		resident = 16 / warps
	}
	sequences, early := op.Batch.Decodes.Max, p.pdl && !p.followsAttention()
	cluster, parts := 1, max(1, min(16/warps*p.multiprocessors/columns, mostParts))
	clusters, wave := p.multiprocessors/(columns*p.largestCluster), resident*p.multiprocessors/columns
	switch {
	case short:
		parts = 1
	case early && p.largestCluster > 1 && sequences == 1 && clusters > 0:
		cluster, parts = p.largestCluster, clusters
	case parts <= wave && 4*sequences <= wave:
		// Shares that are rounded up must fit one wave too: a few blocks in a second would take long, on an idle card.
		parts = min(parts, wave-(sequences-1))
	}
	rows := parts + sequences - 1 // each sequence but one may round its share up

	partialSize := tileHeads * (partialChannelBytes*op.HeadDim()/valueSlices(op) + partialHeadBytes)
	shared := (warps+min(cluster-1, 1))*partialSize + (tileHeads+2)*(2*op.HeadDim()+64) // the queries, the key and the value
	k := newKernel("attention_decode", shape, constants{
		"kWarps": warps, "kResident": resident, "kCluster": cluster, "kParts": parts, "kSharedBytes": shared,
		"kRotated": rotatesFirst(op), "kEarly": early,
	})
	k.shared = shared
	if sequences == 1 {
		k = p.amongFewRows(k)
	}
	p.add(launch{
		kernel: k, blocks: columns, blockRows: rows * cluster, clusterRows: cluster, threads: 32 * warps,
		args: []any{args, int32(sequences), p.scratch("partials", rows*columns*partialSize), p.scratch("arrivals", rows*cluster*columns*4)},
	})
}

// followsAttention reports whether the last kernel so far is one that may write to a KV cache.
func (p *planner) followsAttention() bool {
	return len(p.launches) > 0 && strings.HasPrefix(p.launches[len(p.launches)-1].name, "attention_")
}

// attentionMMA returns the prefill attention that any card can run.
func (p *planner) attentionMMA(op ops.Attention, shape constants, args attentionArgs) (l launch, rotatesQueries bool) {
	l, _, rows := p.mmaAttention(op, shape, 0)
	l.blocks, l.blockRows, l.args = queryTiles(op, rows), valueSlices(op), []any{args, uint64(0)}
	return l, false
}

// mmaAttention returns a launch without its grid and its arguments, and the constants and the rows of its tile.
func (p *planner) mmaAttention(op ops.Attention, shape constants, parts int) (l launch, tile constants, rows int) {
	s := p.tileMMAAttention(op, parts)
	tile = constants{"kTileRows": s.rows, "kTileKeys": s.keys, "kParts": parts}
	k := newKernel("attention_mma", shape, tile, s.shape(), constants{"kDecodesToo": p.deterministic, "kBidirectional": op.Bidirectional})
	k.shared = s.sharedBytes(op.HeadDim())
	return launch{kernel: k, threads: 2 * s.rows / s.slabs}, tile, s.rows
}

// wgmmaTiling returns the tiling that is fastest on an H100, if the heads have one of the usual sizes.
func wgmmaTiling(op ops.Attention) (_ attentionTiling, ok bool) {
	const shortWindow = 1024
	switch dim := op.HeadDim(); {
	case dim == 64 && op.Window > 0 && op.Window <= shortWindow:
		return attentionTiling{rows: 128, keys: 128, stages: 4, heldDim: dim}, true
	case dim == 64:
		return attentionTiling{rows: 192, keys: 128, stages: 4}, true
	case dim == 128:
		return attentionTiling{rows: 128, keys: 128, stages: 3, heldDim: dim}, true
	case dim == 256:
		return attentionTiling{rows: 128, keys: 80, stages: 2}, true
	}
	return attentionTiling{}, false
}

// attentionWGMMA is attentionMMA for Hopper, which has a kernel of its own for the usual sizes of a head.
func (p *planner) attentionWGMMA(op ops.Attention, shape constants, args attentionArgs) (l launch, rotatesQueries bool) {
	tiling, ok := wgmmaTiling(op)
	if !ok {
		return p.attentionMMA(op, shape, args)
	} else if op.HeadDim() == 128 && op.Keys.DType == ops.U8 {
		return p.attentionWGMMAFP8(op, shape, args, tiling.keys), false
	}
	// Rotating a head in registers saves a pass over the queries. A norm over all heads needs that pass, and so does one that must add
	// as attention_ordered's does.
	rotatesQueries = tiling.heldDim == op.HeadDim() && (shape["kQKNorm"] == noNorm || shape["kQKNorm"] == normEachHead && !p.deterministic)
	tiling.parts = p.keyParts(op, tiling.rows)
	k := newKernel("attention_wgmma", shape, tiling.shape(), constants{"kDecodesToo": p.deterministic, "kRotates": rotatesQueries})
	l = tiling.launch(k, op.HeadDim(), op.HeadDim())
	l.blocks = min(max(queryTiles(op, tiling.rows), tiling.parts), p.multiprocessors)
	l.args = []any{args, tensorMap{op.Keys, ops.PageSize, panelRowBytes}, tensorMap{op.Values, ops.PageSize, panelRowBytes}, p.ticketCounter(), p.partialSums(op, tiling)}
	return l, rotatesQueries
}

func (p *planner) attentionWGMMAFP8(op ops.Attention, shape constants, args attentionArgs, keys int) launch {
	const rows, stages = 192, 2
	k := newKernel("attention_wgmma_fp8", shape, constants{"kTileRows": rows, "kTileKeys": keys, "kStages": stages, "kDecodesToo": p.deterministic})
	k.shared = (rows+2*stages*keys)*2*op.HeadDim() + panelAlignment
	return launch{kernel: k, blocks: queryTiles(op, rows), threads: 2*rows + warpgroup, args: []any{args}}
}

// queryTiles returns the most tiles that a step can need. A row is a token's query head, and each sequence may end in a partial tile.
func queryTiles(op ops.Attention, tileRows int) int {
	rows := op.Batch.Tokens.Max * (op.Heads / op.KVHeads())
	return (rows/tileRows + mostSequences(op.Batch)) * op.KVHeads()
}
