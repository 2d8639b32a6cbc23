package models

import (
	"cmp"
	"math"

	"github.com/shunt/shunt/ops"
)

// Parameters counts a model's weights, or their bytes.
type Parameters struct {
	Total  int64
	Expert int64 // of one expert in one layer
	Shared int64 // those in the layers that every token meets: all but the experts'
	Head   int64 // those that score the vocabulary, though they may be the embedding's
	Host   int64 // those of n-grams, which each node keeps in host memory
}

// Parameters counts the model's weights.
func (m *Model) Parameters() Parameters {
	p := m.count((*weight).values)
	if m.arch.TiedHead && m.head != m.embedding {
		p.Total -= p.Head
	}
	if m.drafter != nil && m.drafter.head.rounded {
		p.Total -= p.Head
	}
	return p
}

// values counts a weight's elements, of one expert if it has several.
func (w *weight) values() int64 { return int64(w.rows()) * int64(max(w.columns, 1)) }

// Bytes counts the memory of the model's weights, with their scales.
func (m *Model) Bytes() Parameters {
	return m.count(func(w *weight) int64 {
		var plan ops.Arena
		w.allocate(plan.New)
		return plan.Size
	})
}

func (m *Model) count(size func(*weight) int64) Parameters {
	p := Parameters{Head: size(m.head)}
	for _, w := range m.needs.weights {
		n := size(w)
		switch {
		case w.moe != nil:
			p.Expert += n
			n *= int64(m.Experts)
		case w.onHost:
			p.Host += n
		case w != m.embedding && w != m.head && !w.rounded:
			p.Shared += n
		}
		p.Total += n
	}
	p.Expert /= int64(max(m.SparseLayers, 1))
	return p
}

// AttentionFLOPs returns the arithmetic with which all layers attend over a prompt.
func (m *Model) AttentionFLOPs(tokens int) (flops float64) {
	for _, l := range m.layers {
		for _, stage := range l {
			flops += stage.attentionFLOPs(float64(tokens))
		}
	}
	return flops
}

// LeastAttentionFLOPs is AttentionFLOPs, or less where that counts sparse MLA in its absorbed form. For a short prompt it is less
// arithmetic to attend to all keys in the expanded form, and to mask those that are not picked.
func (m *Model) LeastAttentionFLOPs(tokens int) float64 {
	flops, n := m.AttentionFLOPs(tokens), float64(tokens)
	for _, a := range m.sparseMLAs {
		flops -= max(a.absorbedFLOPs(n)-a.expandedFLOPs(n), 0)
	}
	return flops
}

// attendedPairs returns how many keys the tokens of a prompt attend to in all, if each takes no more than a limit, or 0 for none.
func attendedPairs(tokens float64, limit int) float64 {
	beyond := 0.0
	if limit > 0 {
		beyond = max(tokens-float64(limit), 0)
	}
	return (tokens*tokens - beyond*beyond) / 2
}

// AttentionOverhead returns how many times AttentionFLOPs the back ends do. It is above 1 in MLA's absorbed form, whose heads
// attend to latent rows that are wider than their own keys and values.
func (s Shape) AttentionOverhead() float64 { return cmp.Or(s.mlaOverhead, 1) }

// ExpertFLOPs returns one token's arithmetic in one expert, in BF16's terms: FP8 GEMMs run at twice that rate.
func (s Shape) ExpertFLOPs() float64 {
	products := float64(s.ExpertHidden * (s.gateUpRows() + s.ExpertWidth))
	if s.FP8Experts {
		return products
	}
	return 2 * products
}

// SharedFLOPs is ExpertFLOPs for the weights that every token meets. A matrix counts as FP8 if its checkpoint lets it cast its
// rows, even where shunt does not.
func (m *Model) SharedFLOPs() float64 {
	return float64(m.count(func(w *weight) int64 {
		if w.packing.Format == ops.QuantFP8 && w.stored.CastsRows() {
			return w.values()
		}
		return 2 * w.values()
	}).Shared)
}

// gateUpRows returns those of an expert's first matrix.
func (s Shape) gateUpRows() int {
	if s.ExpertActivation == ops.SquaredReLU {
		return s.ExpertWidth
	}
	return 2 * s.ExpertWidth
}

// ExpertsTouched returns how many of a layer's experts some tokens choose, on average, if routing is even.
func (s Shape) ExpertsTouched(tokens int) float64 {
	if s.Experts == 0 {
		return 0
	}
	return float64(s.Experts) * (1 - math.Pow(1-float64(s.TopK)/float64(s.Experts), float64(tokens)))
}
