package models

import (
	"math"

	"github.com/shunt/shunt/ops"
)

// attention is grouped-query attention with rotary positions.
type attention struct {
	qkv, out     linear
	qNorm, kNorm *weight // both or neither
	scale        float32
}

// qkNorm says how queries and keys are normalised.
type qkNorm int

const (
	noQKNorm qkNorm = iota
	normEachHead
	normAllHeads
)

func (s scope) attention(bias bool, norm qkNorm) attention {
	m := s.model
	queries, keys := m.Heads*m.HeadDim, m.KVHeads*m.HeadDim
	s = s.in("self_attn")
	a := attention{
		qkv:   s.linear(m.Hidden, bias, part{"q_proj", queries}, part{"k_proj", keys}, part{"v_proj", keys}),
		out:   s.linear(queries, bias, part{"o_proj", m.Hidden}),
		scale: float32(1 / math.Sqrt(float64(m.HeadDim))),
	}
	a.out.weight.deviation = attentionOutDeviation
	switch norm {
	case normEachHead:
		a.qNorm, a.kNorm = s.norm("q_norm", m.HeadDim), s.norm("k_norm", m.HeadDim)
	case normAllHeads:
		a.qNorm, a.kNorm = s.norm("q_norm", queries), s.norm("k_norm", keys)
	case noQKNorm:
	}
	return a
}

func (a attention) record(p *pass) {
	p.project(a.qkv, p.normed, ops.Store, p.qkv)
	p.add(ops.Attention{
		Batch: p.Batch, QKV: p.qkv, Heads: p.model.Heads,
		QNorm: p.tensors[a.qNorm], KNorm: p.tensors[a.kNorm], Eps: p.model.eps,
		Rotary: p.rotary, Scale: a.scale,
		Keys: p.cache.keys, Values: p.cache.values, Out: p.attended,
	})
	p.project(a.out, p.attended, ops.Accumulate, p.residual)
}
