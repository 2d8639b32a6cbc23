package cuda

import (
	"cmp"
	"math"

	"github.com/shunt/shunt/ops"
)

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
	p.add(launch{kernel: k, blocks: b.Tokens.Max, threads: threads, args: []any{args}, writesKV: true})
}

// followsKVWrite reports whether the next kernel must wait for the last before it reads any page.
func (p *planner) followsKVWrite() bool {
	return len(p.launches) > 0 && p.launches[len(p.launches)-1].writesKV
}

// rotatesFirst reports whether attention_rope prepares the decodes, and not attention_decode itself.
func rotatesFirst(op ops.Attention) bool { return valueSlices(op) > 1 }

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
