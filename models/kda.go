package models

import (
	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// kda is Kimi Delta Attention: the delta rule, in which each channel of the keys forgets at a rate of its own.
type kda struct {
	arch.KDA
	qkv, rates, out    linear
	forget, outputGate lowRank
	conv               convolution
	decayLog, norm     *weight

	projected, rated, scanned, mixed buffer
}

// lowRank is two projections in a row, which give each channel of this rank's heads a gate.
type lowRank struct {
	down, up   linear
	low, gates buffer
}

func (s scope) lowRank(name string, rank int, channels cut, gates buffer) lowRank {
	return lowRank{
		down: s.linear(s.model.Hidden, false, weights.Whole(name+"_a_proj", rank)),
		up:   s.linear(rank, false, channels.of(weights.Whole(name+"_b_proj", channels.total))),
		low:  s.buffer("low "+name, ops.BF16, rank), gates: gates,
	}
}

func (s scope) kda(d arch.KDA) *kda {
	m, s := s.model, s.in("self_attn")
	heads := s.cutHeads(d.Heads, d.Heads).heads
	channels := heads.times(d.HeadDim)
	ofQKV := func(suffix string) (parts []weights.Part) {
		for _, name := range []string{"q", "k", "v"} {
			parts = append(parts, heads.of(weights.Whole(name+suffix, channels.total)))
		}
		return parts
	}
	n := &kda{
		KDA: d, qkv: s.linear(m.Hidden, false, ofQKV("_proj")...),
		conv:       s.convolution(d.Taps, false, ofQKV("_conv1d"), heads.count, d.HeadDim, d.HeadDim),
		rates:      s.unquantisedLinear(m.Hidden, false, heads.of(weights.Whole("b_proj", d.Heads))),
		forget:     s.lowRank("f", d.HeadDim, channels, s.buffer("steps", ops.F32, channels.count)),
		outputGate: s.lowRank("g", d.HeadDim, channels, s.buffer("gated", ops.BF16, channels.count)),
		decayLog:   s.vector(heads.of(weights.Whole("A_log", d.Heads))), norm: s.norm("o_norm", d.HeadDim),
		out: s.mixerOutput("o_proj", channels, false),

		projected: s.buffer("projected", ops.BF16, 3*channels.count), rated: s.buffer("rates", ops.F32, heads.count),
		scanned: s.buffer("scanned", ops.F32, channels.count), mixed: s.buffer("mixed", ops.BF16, channels.count),
	}
	n.forget.up.bias = s.vector(heads.of(weights.Whole("dt_bias", channels.total)))
	s.keeps(n.projected, n.forget.gates, n.rated)
	s.splitCache(n.conv.cache, along(1, channels, channels, channels), along(0, heads))
	return n
}

// attentionFLOPs counts three matrix-vector products with the state: to recall, to update and to read it.
func (n *kda) attentionFLOPs(tokens float64) float64 {
	return 6 * tokens * float64(n.mixed.width*n.HeadDim)
}

func (n *kda) record(p *pass) {
	qkv, rates, scanned, mixed := p.buffer(n.projected), p.buffer(n.rated), p.buffer(n.scanned), p.buffer(n.mixed)
	conv := n.conv.of(p, qkv)
	p.allGather()
	p.project(n.qkv, p.normed, ops.Store, qkv) // those of one input stand together, and so share its cast to FP8
	p.project(n.rates, p.normed, ops.Store, rates)
	lowRanks := []lowRank{n.forget, n.outputGate}
	for _, l := range lowRanks {
		p.project(l.down, p.normed, ops.Store, p.buffer(l.low))
	}
	for _, l := range lowRanks {
		p.project(l.up, p.buffer(l.low), ops.Store, p.buffer(l.gates))
	}
	steps, gates := p.buffer(n.forget.gates), p.buffer(n.outputGate.gates)
	p.add(conv,
		ops.DeltaScan{
			Batch: p.Batch, In: conv.Out, Steps: steps, Rates: rates, DecayLog: p.tensor(n.decayLog), DecayFloor: n.DecayFloor,
			State: n.conv.state(p), Out: scanned,
		},
		ops.GatedNorm{Rows: p.Batch.Tokens, In: scanned, Gates: gates, Run: n.HeadDim, Weight: p.tensor(n.norm), Eps: p.model.arch.NormEps, Out: mixed})
	p.addToResidual(n.out, mixed, ops.Tensor{})
}
