package models

import (
	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// gatedDeltaRule is linear attention, also called Gated DeltaNet. It keeps a state of fixed size in each sequence slot.
type gatedDeltaRule struct {
	arch.DeltaSizes           // with this rank's heads
	in, rates, out            linear
	sigmoidGate               bool
	conv                      convolution
	decayLog, decayBias, norm *weight

	projected, rated, mixed buffer
}

func (s scope) gatedDeltaRule(d arch.GatedDeltaRule) *gatedDeltaRule {
	const queriesAndKeys = 2 // the parts that go by key head
	m, s := s.model, s.in("linear_attn")
	own := s.cutHeads(d.ValueHeads, d.KeyHeads)
	in, rates, conv := own.of(queriesAndKeys, d.In), own.of(0, d.Rates), own.of(queriesAndKeys, d.SplitQKV("conv1d"))
	perHead := func(name string) *weight { return s.vector(own.heads.of(weights.Whole(name, own.heads.total))) }
	keys, values := own.keys.times(d.KeyDim), own.heads.times(d.ValueDim)
	d.KeyHeads, d.ValueHeads = own.keys.count, own.heads.count
	n := &gatedDeltaRule{
		DeltaSizes: d.DeltaSizes, sigmoidGate: d.SigmoidGate,
		in: s.linear(m.Hidden, false, in...), rates: s.unquantisedLinear(m.Hidden, false, rates...),
		out:  s.mixerOutput("out_proj", values, false),
		conv: s.convolution(d.Taps, false, conv, d.ValueHeads, d.KeyDim, d.ValueDim),
		norm: s.norm("norm", d.ValueDim), decayLog: perHead("A_log"), decayBias: perHead("dt_bias"),

		projected: s.buffer("projected", ops.BF16, d.Channels()+values.count), rated: s.buffer("rates", ops.F32, 2*d.ValueHeads),
		mixed: s.buffer("mixed", ops.BF16, values.count),
	}
	if ops.DeltaHasPromptForm(d.KeyDim) {
		m.PromptTile = ops.DeltaTile
	}
	s.keeps(n.projected, n.rated)
	s.splitCache(n.conv.cache, along(1, keys, keys, values), along(0, own.heads))
	n.norm.offset = 0 // unlike the family's other norms
	return n
}

// attentionFLOPs counts three matrix-vector products with the state: to recall, to update and to read it.
func (n *gatedDeltaRule) attentionFLOPs(tokens float64) float64 {
	return 6 * tokens * float64(n.mixed.width*n.KeyDim)
}

func (n *gatedDeltaRule) record(p *pass) {
	in, rates, mixed := p.buffer(n.projected), p.buffer(n.rated), p.buffer(n.mixed)
	conv := n.conv.of(p, in)
	p.allGather()
	p.project(n.rates, p.normed, ops.Store, rates) // Rollback.Split relies on the order of these three
	p.project(n.in, p.normed, ops.Store, in)
	p.add(ops.GatedDeltaRule{
		Batch: p.Batch, In: in, Rates: rates, KeyHeads: n.KeyHeads,
		Conv: conv.Weight, DecayLog: p.tensor(n.decayLog), DecayBias: p.tensor(n.decayBias),
		Norm: p.tensor(n.norm), Eps: p.model.arch.NormEps, SigmoidGate: n.sigmoidGate,
		History: conv.History, State: n.conv.state(p), Scratch: conv.Out, Out: mixed,
	})
	p.addToResidual(n.out, mixed, ops.Tensor{})
}
