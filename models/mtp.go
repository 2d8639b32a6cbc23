package models

import (
	"fmt"
	"slices"
	"strings"

	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// mtpTokens is how many tokens a draft layer is asked for at most. It was trained to guess one, and each further guess is worse.
const mtpTokens = 4

// mtp starts a checkpoint's own draft layer. Its projections stay BF16, as most quantised checkpoints have them without saying so.
type mtp struct {
	join
	projection linear
	targetNorm *weight
}

// streamsMTP is mtp for a draft layer with several residual streams.
type streamsMTP struct {
	join
	projection, hiddenProjection linear

	streams buffer
}

func mtpPrefix(names arch.Names, d arch.MTP) string {
	if d.InBody {
		return names.Within(d.Prefix) + "."
	}
	return d.Prefix + "."
}

func (d *drafter) addMTP(description arch.MTP) {
	s, hidden := scope{d.Model, mtpPrefix(d.arch.Names, description)}, d.Hidden
	d.Draft.Tokens = mtpTokens
	for _, l := range description.Layers {
		d.layers = append(d.layers, s.in(l.Name).layer(l.Layer))
	}
	if description.RoundsHead {
		d.roundHead()
	}
	if description.HiddenProjection != "" {
		d.addStreamsMTP(s, description)
		return
	}
	d.norm, d.draftInput = s.norm(description.FinalNorm, hidden), mtp{
		s.join(weights.Whole(description.EmbeddingNorm+".weight", hidden), weights.Whole(description.HiddenNorm+".weight", hidden)),
		s.unquantisedLinear(2*hidden, false, weights.Whole(description.Projection, hidden)),
		d.target.norm,
	}
	if description.FeedsRawState {
		d.keepResidual()
	}
}

// headIsDear reports whether drafts would spend much of a step on reading the head, as each of their tokens does.
func (m *Model) headIsDear() bool {
	const leastBytes, leastShare = 256 << 20, 1.0 / 12 // of the weights that one token reads
	size := m.Bytes()
	read := size.Shared + size.Head + size.Expert*int64(m.TopK*m.SparseLayers)
	plain := m.head.packing.Format == ops.Unquantized && !m.formats.inBlocks()
	return plain && size.Head >= leastBytes && float64(size.Head) >= leastShare*float64(read)
}

// roundHead gives the drafter its own head, which is the model's in 8-bit integers. With SmolLM2-135M's head that changes 1% of the
// tokens, where FP8 changes 12% and 4 bits 16%.
func (d *drafter) roundHead() {
	head := *d.head
	packing, _ := weights.Conversion("int8")
	head.packing, head.rounded = head.fit(packing), true
	d.head, d.needs.weights = &head, append(d.needs.weights, &head)
}

func (d *drafter) addStreamsMTP(s scope, description arch.MTP) {
	hidden, streams, last := d.Hidden, d.arch.Streams, &d.layers[len(d.layers)-1]
	in := streamsMTP{
		projection:       s.unquantisedLinear(hidden, false, weights.Whole(description.Projection, hidden)),
		hiddenProjection: s.unquantisedLinear(hidden, false, weights.Whole(description.HiddenProjection, hidden)),
		streams:          s.streams(),
	}
	norms := []weights.Part{weights.Whole(description.EmbeddingNorm+".weight", hidden)}
	if streams.GateRank > 0 { // each stream has a norm of its own
		norms = append(norms, weights.Whole(description.HiddenNorm+".weight", in.streams.width))
		*last = append(*last, s.in(streams.Head).gatedConnection(nil))
	} else {
		head := s.connection(streams.Head, true)
		norms = append(norms, slices.Repeat([]weights.Part{weights.Whole(description.HiddenNorm+".weight", hidden)}, streams.Count)...)
		*last, d.norm = append(*last, joinStreams{head}), s.norm(description.FinalNorm, hidden)
	}
	in.join = s.join(norms...)
	d.draftInput, d.state, d.width = in, func(p *pass) ops.Tensor { return p.buffer(in.streams) }, in.streams.width
}

func (m mtp) follow(p *pass) {
	p.normalize(p.residual, m.targetNorm)
	m.fromOwn(p, p.owned)
	m.project(p)
}

func (m mtp) extend(p *pass, kept ops.Tensor) {
	m.fromAll(p, kept)
	m.project(p)
}

func (m mtp) project(p *pass) {
	p.add(p.linear(p.own, m.projection, p.buffer(m.normed), ops.Store, p.residual))
}

func (m streamsMTP) follow(p *pass) {
	m.fromOwn(p, p.buffer(m.streams))
	m.project(p)
}

func (m streamsMTP) extend(p *pass, kept ops.Tensor) {
	m.fromAll(p, kept)
	m.project(p)
}

// project fills the streams, and leaves zeros in the residual.
func (m streamsMTP) project(p *pass) {
	hidden, streams := p.model.Hidden, p.buffer(m.streams)
	project := func(l linear, column int) {
		p.copyHidden(p.owned, 0, p.buffer(m.normed), column)
		p.add(p.linear(p.own, l, p.owned, ops.Store, p.residual))
	}
	for column := 0; column < m.streams.width; column += hidden {
		project(m.hiddenProjection, hidden+column)
		p.copyHidden(streams, column, p.residual, 0)
	}
	project(m.projection, 0)
	p.add(ops.Inject{Rows: p.own, In: p.residual, Streams: p.byStream(m.streams)})
}

// checkMTP tells a checkpoint that was saved without its draft layer, as most fine-tuned ones are, from a damaged one.
func (m *Model) checkMTP(c *weights.Checkpoint) error {
	d, ok := m.arch.Drafter.(arch.MTP)
	if name := mtpPrefix(m.arch.Names, d) + d.Projection; ok && !c.Has(m.newLoader(c).rename(name)) {
		return fmt.Errorf("%w: it lacks %s.weight", ErrNoDraftLayers, name)
	}
	return nil
}

// plainDraftModules finds those of the draft layer that a checkpoint holds in BF16. Quantisers often leave that layer alone, and do not list it.
func (m *Model) plainDraftModules(c *weights.Checkpoint) map[string]bool {
	plain, l := map[string]bool{}, m.newLoader(c)
	for _, w := range m.quantisedDraftWeights() {
		stored, _ := l.find(w, l.parts(w)[0], 0)
		plain[w.parts[0].Module] = len(stored.Tensors) > 0 && !stored.Quantized
	}
	return plain
}

// quantisedDraftWeights returns those of the draft layer that the config says are stored quantised.
func (m *Model) quantisedDraftWeights() []*weight {
	d, ok := m.arch.Drafter.(arch.MTP)
	if !ok || m.formats.scheme.Method == "" || m.formats.inBlocks() {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(m.needs.weights), func(w *weight) bool {
		return w.stored.Format == ops.Unquantized || !strings.HasPrefix(w.parts[0].Module, mtpPrefix(m.arch.Names, d))
	})
}
