package models

import (
	"cmp"
	"slices"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// build makes the blocks of a description, for one place in an attention group.
func build(a *arch.Model, f formats, p place) *Model {
	m := &Model{
		Shape: Shape{
			Family: a.Family, Vocab: a.Vocab, Hidden: a.Hidden, Layers: len(a.Layers),
			Heads: a.Heads, KVHeads: a.KVHeads, HeadDim: a.HeadDim, MaxPositions: a.MaxPositions,
		},
		arch: a, formats: f, place: p, limit: splitLimit{ep.MaxTeamSize, "no attention group is larger"},
		needs: needs{buffers: map[string]int{}, ropes: []arch.RoPE{a.RoPE}},
	}
	root := scope{model: m}
	body, vocab := scope{m, a.Names.Within("")}, p.cut(a.Vocab)
	m.limit.lower(a.Vocab, "tokens")
	m.embedding = body.matrix(a.Hidden, vocab.of(weights.Whole(cmp.Or(a.Names.Embedding, "embed_tokens"), a.Vocab)))
	m.embedding.deviation = embeddingDeviation
	for i, l := range a.Layers {
		m.layers = append(m.layers, scope{m, a.Names.Layer(i)}.layer(l))
	}
	body.ends()

	packing := m.embedding.fit(f.head())
	if f.inBlocks() {
		packing = m.headBlocks(vocab)
	}
	switch {
	case !a.TiedHead:
		m.head = root.matrix(a.Hidden, vocab.of(weights.Whole(a.Names.Head, a.Vocab)))
	case packing.Format != ops.Unquantized: // a quantised copy of the embedding
		m.head = root.matrix(a.Hidden, m.embedding.parts...)
	default:
		m.head = m.embedding
	}
	m.head.packing = packing
	m.ownCaches = len(m.needs.caches)
	if a.Drafter != nil {
		m.addDrafter()
	}
	return m
}

// ends declares what comes between the last layer and the head and, with several residual streams, before the first layer.
func (s scope) ends() {
	m, d := s.model, s.model.arch.Streams
	enclose := func(first, last stage) {
		m.layers[0] = slices.Insert(m.layers[0], 0, first)
		m.layers[len(m.layers)-1] = append(m.layers[len(m.layers)-1], last)
	}
	switch {
	case d.GateRank > 0:
		enclose(copyToStreams{s.streams()}, s.in(d.Head).gatedConnection(nil))
		return
	case d.Count > 0:
		enclose(copyToStreams{s.streams()}, joinStreams{s.connection(d.Head, true)})
	}
	m.norm = s.norm(cmp.Or(m.arch.Names.FinalNorm, "norm"), m.Hidden)
}
