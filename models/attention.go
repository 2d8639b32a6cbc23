package models

import (
	"cmp"
	"math"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// attention is grouped-query attention with RoPE.
type attention struct {
	arch.Attention
	own headCuts

	qkv, out     linear
	qNorm, kNorm *weight // both or neither
	sinks        *weight
	gate         linear // optional

	projected, attended, gates buffer
	cache                      int // keys, then values
	rope                       int
}

func (s scope) attention(d arch.Attention) *attention {
	m, s := s.model, s.in(cmp.Or(d.Name, "self_attn"))
	d.Heads, d.KVHeads, d.HeadDim = cmp.Or(d.Heads, m.Heads), cmp.Or(d.KVHeads, m.KVHeads), cmp.Or(d.HeadDim, m.HeadDim)
	own := s.cutHeads(d.Heads, d.KVHeads)
	queries, keys := own.heads.times(d.HeadDim), own.keys.times(d.HeadDim)
	d.Scale = cmp.Or(d.Scale, float32(1/math.Sqrt(float64(d.HeadDim))))
	if d.Window >= m.MaxPositions {
		d.Window = 0
	}
	a := &attention{Attention: d, own: own, qkv: s.linear(cmp.Or(d.Inputs, m.Hidden), d.QKVBias, own.qkv(d)...), out: s.mixerOutput("o_proj", queries, d.OutBias)}
	a.projected, a.attended = s.buffer("projected", ops.BF16, a.qkv.weight.rows()), s.buffer("mixed", ops.BF16, queries.count)
	switch d.QKNorm {
	case arch.NormEachHead:
		a.qNorm, a.kNorm = s.norm("q_norm", d.HeadDim), s.norm("k_norm", d.HeadDim)
	case arch.NormAllHeads:
		a.qNorm, a.kNorm = s.partialNorm("q_norm", queries), s.partialNorm("k_norm", keys)
	case arch.NoQKNorm:
	}
	if d.RoPE != nil {
		a.rope = s.ropeTable(*d.RoPE)
	}
	if d.SoftplusGate != arch.NoSoftplusGate {
		gates := own.heads
		if d.SoftplusGate == arch.GateEachChannel {
			gates = queries
		}
		a.gate = s.unquantisedLinear(m.Hidden, false, own.heads.of(weights.Whole("g_proj", gates.total)))
		a.gates = s.buffer("heads' gates", ops.F32, gates.count)
	}
	if d.Sinks {
		a.sinks = s.vector(own.heads.of(weights.Whole("sinks", d.Heads)))
	}

	page := TensorSpec{m.formats.cache, []int{own.keys.count, ops.PageSize, d.HeadDim}}
	spec := CacheSpec{Kind: Paged, Tensors: []TensorSpec{page, page}}
	if d.Window > 0 && !d.KeepsAll {
		spec.Kind, spec.Window = Window, d.Window
	} else {
		spec.MostRead = d.Window
	}
	a.cache = s.cache(spec)
	s.splitCache(a.cache, along(0, own.keys), along(0, own.keys))
	s.scalesCache(scaledBlock{cache: a.cache, out: a.out})
	return a
}

// qkv returns a rank's projections, in the order of ops.Attention's QKV.
func (h headCuts) qkv(d arch.Attention) []weights.Part {
	queries, keys := h.heads.total*d.HeadDim, h.keys.total*d.HeadDim
	parts := []weights.Part{h.heads.of(weights.Whole("q_proj", queries)), h.keys.of(weights.Whole("k_proj", keys))}
	if !d.KeysAsValues {
		parts = append(parts, h.keys.of(weights.Whole("v_proj", keys)))
	}
	if d.Gated { // the gates go last
		halves := weights.Split("q_proj", h.heads.total, d.HeadDim, d.HeadDim)
		parts[0] = h.heads.of(halves[0])
		parts = append(parts, h.heads.of(halves[1]))
	}
	return parts
}

func (a *attention) attentionFLOPs(tokens float64) float64 {
	return 4 * attendedPairs(tokens, a.Window) * float64(a.attended.width)
}

func (a *attention) record(p *pass) {
	p.allGather()
	a.attend(p, p.normed)
	if a.gate.weight != nil {
		p.project(a.gate, p.normed, ops.Store, p.buffer(a.gates))
		p.add(ops.SoftplusGate{Rows: p.Batch.Tokens, Gates: p.buffer(a.gates), InOut: p.buffer(a.attended)})
	}
	p.addToResidual(p.afterCache(a.out, a.cache), p.buffer(a.attended), ops.Tensor{})
}

// attend takes the input of all tokens, and fills attended.
func (a *attention) attend(p *pass, in ops.Tensor) {
	batch, qkv, attended, cache := p.Batch, p.buffer(a.projected), p.buffer(a.attended), p.caches[a.cache]
	if a.Window > 0 && !a.KeepsAll {
		batch = p.WindowBatch
	}
	p.project(a.qkv, in, ops.Store, qkv)
	op := ops.Attention{
		Batch: batch, QKV: qkv, Heads: a.own.heads.count, Gated: a.Gated, Bidirectional: a.Bidirectional, Window: a.Window, Sinks: p.tensor(a.sinks),
		QNorm: p.tensor(a.qNorm), KNorm: p.tensor(a.kNorm), Eps: p.model.arch.NormEps,
		NormValues: a.NormValues, KeysAsValues: a.KeysAsValues, RoPE: p.ropes[a.rope], Scale: a.Scale,
		Keys: cache[0], Values: cache[1], Out: attended,
	}
	op.KeyFactor, op.ValueFactor = p.model.formats.cacheScales[a.cache].factors()
	op.Scale /= op.KeyFactor
	if a.QKNorm == arch.NormAllHeads && p.team != nil { // the norms need the heads of every rank
		queries, keys := a.own.heads.times(a.HeadDim), a.own.keys.times(a.HeadDim)
		means := [2]float32{1 / float32(queries.total), 1 / float32(keys.total*a.own.copies)}
		p.add(p.team.Normalize(
			ops.Squares{Rows: batch.Tokens, QKV: qkv, Widths: [2]int{queries.count, keys.count}, Scales: means},
			ops.Rescale{QKV: qkv, QNorm: op.QNorm, KNorm: op.KNorm, Eps: op.Eps})...)
		op.QNorm, op.KNorm = ops.Tensor{}, ops.Tensor{}
	}
	if p.cacheOnly {
		op.Window, op.Bidirectional = 1, false
	}
	p.add(op)
}
