package models

import (
	"cmp"
	"math"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// moe sends each token to its top-k experts, wherever they live.
type moe struct {
	arch.MoE
	index, layer int // among the sparse layers, and among all

	router                                  linear
	scoreBias, hashTable, gains, routerNorm *weight // each optional
	routerInput                             buffer  // with a routerNorm

	latent *latentRows // optional

	gateUp, down  linear
	expertWeights []*weight // the weights and biases of those two

	shared *mlp // optional
}

// latentRows takes tokens to the narrower rows that experts work on, and their sum back. All ranks have the whole of both
// projections, for the tokens that they own.
type latentRows struct {
	down, up  linear
	rows, sum buffer
}

func (s scope) moe(d arch.MoE) *moe {
	m, beside, s := s.model, s, s.in(d.Name)
	hidden := cmp.Or(m.arch.ExpertLatent, m.Hidden)
	experts, width, down := m.arch.Experts, m.arch.ExpertWidth, weights.Whole(d.Down, hidden)
	d.Scale = cmp.Or(d.Scale, 1)
	b := &moe{
		MoE: d, index: len(m.moes), layer: len(m.layers),
		router: s.unquantisedLinear(m.Hidden, d.Biased, weights.Whole(d.Router, experts)),
		gateUp: s.linear(hidden, false, d.GateUp...), down: s.linear(width, false, down),
	}
	b.gateUp.weight.storedTransposed, b.down.weight.storedTransposed = d.Transposed, d.Transposed
	b.expertWeights = []*weight{b.gateUp.weight, b.down.weight}
	if d.Biased {
		b.gateUp.bias, b.down.bias = s.bias("_bias", d.GateUp...), s.bias("_bias", down)
		b.expertWeights = append(b.expertWeights, b.gateUp.bias, b.down.bias)
	} else { // transformers 5 stacks the experts of any family so, and Qwen3.5 is published that way
		b.gateUp.weight.orParts = s.named("", weights.Split("experts.gate_up_proj", 1, width, width)...)
		b.down.weight.orParts = s.named("", weights.Whole("experts.down_proj", hidden))
		if d.Activation == ops.SquaredReLU {
			b.gateUp.weight.orParts = s.named("", weights.Whole("experts.up_proj", width))
		}
	}
	for _, w := range b.expertWeights {
		w.moe = b
	}
	if d.ScoreBias != "" {
		b.scoreBias = s.vector(weights.Whole(d.ScoreBias, experts))
		b.scoreBias.deviation = 0 // the best experts' sigmoids are so close that a random bias would favour some
	}
	if d.HashTable != "" {
		b.hashTable = s.hashTable(d.HashTable)
	}
	if d.Gains != "" {
		b.gains = s.vector(weights.Whole(d.Gains, experts))
		b.gains.mean = 1
	}
	if d.RouterNorm != "" {
		b.routerNorm, b.routerInput = s.vector(weights.Whole(d.RouterNorm, m.Hidden)), s.buffer("router's input", ops.BF16, m.Hidden)
		b.routerNorm.mean = 1
	}
	if m.arch.ExpertLatent > 0 {
		b.latent = &latentRows{
			down: s.linear(m.Hidden, false, weights.Whole("fc1_latent_proj", hidden)), up: s.linear(hidden, false, weights.Whole("fc2_latent_proj", m.Hidden)),
			rows: s.buffer("latent", ops.BF16, hidden), sum: s.buffer("mixed", ops.BF16, hidden),
		}
	}
	if d.SharedBeside {
		b.shared = beside.mlp(*d.Shared)
	} else if d.Shared != nil {
		b.shared = s.mlp(*d.Shared)
	}
	m.addMoE(b)
	return b
}

// addMoE counts a sparse layer in the model's shape.
func (m *Model) addMoE(b *moe) {
	m.moes, m.SparseLayers = append(m.moes, b), b.index+1
	m.Experts, m.TopK, m.ExpertWidth, m.ExpertGroups = m.arch.Experts, m.arch.TopK, m.arch.ExpertWidth, b.Route.Groups
	m.ExpertHidden, m.ExpertActivation = b.gateUp.weight.columns, b.Activation
	m.gateUp, m.down = b.gateUp.weight.packing, b.down.weight.packing
	allBeforeAreFP8 := m.FP8Experts || b.index == 0
	m.FP8Experts = allBeforeAreFP8 && m.gateUp.CastsRows()
}

func (*moe) attentionFLOPs(float64) float64 { return 0 }

func (b *moe) record(p *pass) {
	tokens := ep.Tokens{Rows: p.own, Hidden: p.owned, IDs: p.chosen, Weights: p.chosenWeights}
	if p.Choices.Present() {
		tokens.IDs = p.Choices.At(b.index)
	}
	sum := ep.Sum{Scale: p.model.arch.ResidualScale * b.Scale, Out: p.output}
	if l := b.latent; l != nil {
		tokens.Hidden, sum.Out = p.buffer(l.rows), p.buffer(l.sum)
		p.add(p.linear(p.own, l.down, p.owned, ops.Store, tokens.Hidden))
	}
	b.route(p, tokens)

	// The shared expert runs while the tokens travel.
	meanwhile := p.aside()
	if b.shared != nil {
		b.shared.record(meanwhile)
	}
	err := p.exchange(p.exchanges[b.index], tokens, b.experts(p), sum, meanwhile.list)
	p.err = cmp.Or(p.err, err)
	if b.latent != nil {
		p.add(p.linear(p.own, b.latent.up, sum.Out, ops.Accumulate, p.output))
	}
}

// route fills the tokens' IDs and Weights.
func (b *moe) route(p *pass, tokens ep.Tokens) {
	logits := p.linear(p.own, b.router, p.owned, ops.Store, p.scores)
	if b.routerNorm != nil {
		logits.In, logits.Scale = p.buffer(b.routerInput), float32(1/math.Sqrt(float64(p.model.Hidden)))
		p.add(ops.Norm{Rows: p.own, In: p.residual, Weight: p.tensor(b.routerNorm), Eps: p.model.arch.NormEps, Out: logits.In})
	}
	route := b.Route
	route.Gains = p.tensor(b.gains)
	if p.Step.Load.Present() {
		route.Load = p.Step.Load.At(b.index)
	}
	if b.hashTable != nil {
		route.Hash = ops.HashRouting{Table: p.tensor(b.hashTable), Tokens: p.Tokens, Last: p.Last, Dealt: p.model.place.dealt()}
	}
	route.Rows, route.Logits, route.Bias, route.IDs, route.Weights = tokens.Rows, p.scores, p.tensor(b.scoreBias), tokens.IDs, tokens.Weights
	p.add(logits, route)
}

// experts returns what this rank does with the tokens that a dispatch brings it.
func (b *moe) experts(p *pass) func(ep.Received) []ops.Op {
	return func(r ep.Received) (list []ops.Op) {
		matrices := p.matrices
		if r.Borrowed.Present() {
			if p.Borrowed == nil {
				p.err = cmp.Or(p.err, errNotBorrowed)
				return nil
			}
			list, matrices = p.Borrowed.fetch(b, r.Borrowed, r.Stays)
		}
		among := max(p.model.Experts*r.MaxRows/r.Tokens, 1) // compact rows are those that have chosen among this domain's
		return append(list, ops.Experts{
			Counts: r.Counts, MaxRows: r.MaxRows, Total: among, In: r.Rows, InScales: r.Scales, Slots: r.IDs,
			GateUp: matrices[b.gateUp.weight], GateUpBias: matrices[b.gateUp.bias].Tensor, Limit: b.Limit, ClampOnly: b.ClampOnly,
			Down: matrices[b.down.weight], DownBias: matrices[b.down.bias].Tensor,
			Activation: b.Activation, Scratch: p.expertScratch, Ordered: p.orderedRows, Out: r.Out, Lone: r.Lone, Touched: p.Touched,
		})
	}
}
