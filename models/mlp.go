package models

import (
	"cmp"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// gatedMLP is down(silu(gate(x)) * up(x)).
type gatedMLP struct {
	gateUp, down linear
	gated        buffer

	// share, if it has a weight, gives each token a number whose sigmoid multiplies the output.
	share  linear
	shares buffer
}

func (s scope) gatedMLP(width int, bias bool) *gatedMLP {
	own := s.model.cutWidth(width)
	return &gatedMLP{
		gateUp: s.linear(s.model.Hidden, bias, whole("gate_proj", width).cut(own), whole("up_proj", width).cut(own)),
		down:   s.output("down_proj", own, bias),
		gated:  s.buffer("gated", ops.BF16, own.count),
	}
}

func (g *gatedMLP) record(p *pass) {
	var gate ops.Tensor
	if p.gather(); g.share.weight != nil {
		gate = p.buffer(g.shares)
		p.project(g.share, p.normed, ops.Store, gate)
	}
	p.project(g.gateUp, p.normed, ops.SwiGLU, p.buffer(g.gated))
	p.emit(g.down, p.buffer(g.gated), gate)
}

// sparseMLP sends each token to its top-k experts, wherever they live.
type sparseMLP struct {
	index int // among the sparse layers

	router    linear
	route     ops.Route // without its tensors
	meritBias *weight
	scale     float32 // multiplies the weights of the chosen

	gateUp, down  linear
	expertWeights []*weight // the weights and biases of those two
	limit         float32   // as in ops.Experts

	shared *gatedMLP // an expert that every token meets; optional
}

// sparseNames are a checkpoint's names for the parts of a sparseMLP.
type sparseNames struct {
	router string
	gateUp []part
	down   string
	biased bool // the router and the experts
}

// separateExperts are the names in a checkpoint that has three tensors for each expert.
func (m *Model) separateExperts(gate, up, down string) sparseNames {
	const expert = "experts." + expertNumber + "."
	return sparseNames{router: "gate", gateUp: []part{whole(expert+gate, m.ExpertWidth), whole(expert+up, m.ExpertWidth)}, down: expert + down}
}

// projExperts are the names that most families use.
func (m *Model) projExperts() sparseNames {
	return m.separateExperts("gate_proj", "up_proj", "down_proj")
}

func (s scope) sparseMLP(names sparseNames, route ops.Route) *sparseMLP {
	m, down := s.model, []part{whole(names.down, s.model.Hidden)}
	b := &sparseMLP{
		index: len(m.sparse), route: route, scale: 1,
		router: s.plainLinear(m.Hidden, names.biased, whole(names.router, m.Experts)),
		gateUp: s.linear(m.Hidden, false, names.gateUp...), down: s.linear(m.ExpertWidth, false, down...),
	}
	b.expertWeights = []*weight{b.gateUp.weight, b.down.weight}
	if names.biased {
		b.gateUp.bias, b.down.bias = s.bias("_bias", names.gateUp), s.bias("_bias", down)
		b.expertWeights = append(b.expertWeights, b.gateUp.bias, b.down.bias)
	} else { // transformers 5 stacks the experts of any family so, and Qwen3.5 is published that way
		b.gateUp.weight.orParts = s.named("", split("experts.gate_up_proj", 1, m.ExpertWidth, m.ExpertWidth))
		b.down.weight.orParts = s.named("", []part{whole("experts.down_proj", m.Hidden)})
	}
	for _, w := range b.expertWeights {
		w.experts = b
	}
	m.gateUp, m.down = b.gateUp.weight.packing, b.down.weight.packing
	m.FP8Experts = m.gateUp.Format == ops.PackedFP8 && (m.FP8Experts || b.index == 0)
	m.sparse, m.SparseLayers, m.ExpertGroups = append(m.sparse, b), b.index+1, route.Groups
	return b
}

// meritBias declares the Bias of ops.Route.
func (s scope) meritBias(name string) *weight {
	w := s.vector(whole(name, s.model.Experts))
	w.deviation = 0 // the best experts' sigmoids are so close that any bias would favour some
	return w
}

func (b *sparseMLP) record(p *pass) {
	tokens := ep.Tokens{Rows: p.own, Hidden: p.owned, IDs: p.choices, Weights: p.shares}
	if p.Choices.Present() {
		tokens.IDs = p.Choices.At(b.index)
	}
	route := b.route
	if p.Step.Load.Present() {
		route.Load = p.Step.Load.At(b.index)
	}
	route.Rows, route.Logits, route.Bias, route.IDs, route.Weights = tokens.Rows, p.scores, p.tensor(b.meritBias), tokens.IDs, tokens.Weights
	p.add(p.linear(p.own, b.router, p.owned, ops.Store, p.scores), route)

	meanwhile := &pass{Shard: p.Shard, Step: p.Step}
	if b.shared != nil {
		b.shared.record(meanwhile)
	}
	list, err := p.exchanges[b.index].Apply(tokens, p.experts(b), ep.Sum{Scale: p.model.residualScale * b.scale, Out: p.residual}, meanwhile.list...)
	p.add(list...)
	p.err = cmp.Or(p.err, err)
}

// experts returns what a block does with the tokens that it receives.
func (p *pass) experts(b *sparseMLP) func(ep.Received) []ops.Op {
	return func(r ep.Received) (list []ops.Op) {
		tensors := p.tensors
		if r.Borrowed.Present() {
			list, tensors = p.loan.fetch(b, r.Borrowed)
		}
		return append(list, ops.Experts{
			Counts: r.Counts, MaxRows: r.MaxRows, Total: p.model.Experts, In: r.Rows, InScales: r.Scales, Slots: r.IDs,
			GateUp: tensors[b.gateUp.weight], GateUpBias: tensors[b.gateUp.bias].Tensor, Limit: b.limit,
			Down: tensors[b.down.weight], DownBias: tensors[b.down.bias].Tensor,
			Scratch: p.expertScratch, Out: r.Out, Lone: r.Lone, Touched: p.Touched,
		})
	}
}
