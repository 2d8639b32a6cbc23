package models

import (
	"cmp"
	"slices"
	"strings"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/models/internal/arch"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// needs lists what a model's blocks have declared, which a shard must allocate.
type needs struct {
	weights   []*weight      // each once
	buffers   map[string]int // the bytes of a row of each
	caches    []CacheSpec
	scaled    []scaledBlock
	kept      []buffer // for a Rollback
	scores    []scoresSpec
	constants []constant
	ropes     []arch.RoPE // the first is the model's own
}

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

// scope declares the needs of a model that is being built, under a prefix of the checkpoint's names.
type scope struct {
	model  *Model
	prefix string
}

// in returns the scope within a module, or the same for no name.
func (s scope) in(name string) scope {
	if name != "" {
		s.prefix += name + "."
	}
	return s
}

// named gives parts their whole names.
func (s scope) named(suffix string, parts ...weights.Part) (named []weights.Part) {
	for _, p := range parts {
		p.Module = s.prefix + p.Module + suffix
		named = append(named, p)
	}
	return named
}

// matrix declares one that is held as BF16, however it is stored.
func (s scope) matrix(columns int, parts ...weights.Part) *weight {
	needs := &s.model.needs
	w := &weight{
		parts: s.named("", parts...), columns: columns, moduleColumns: columns, checkpoint: s.model.dir,
		seed: ops.Hash(0, uint64(len(needs.weights))), deviation: defaultDeviation,
	}
	needs.weights = append(needs.weights, w)
	return w
}

func (s scope) vector(parts ...weights.Part) *weight {
	w := s.matrix(0, parts...)
	w.float32 = true
	return w
}

func (s scope) norm(name string, size int) *weight { return s.partialNorm(name, cut{0, size, size}) }

func (s scope) partialNorm(name string, channels cut) *weight {
	w := s.vector(channels.of(weights.Whole(name+".weight", channels.total)))
	w.mean, w.offset = 1, s.model.arch.NormOffset
	return w
}

// ones declares a vector of ones, which no checkpoint holds.
func (s scope) ones(size int) *weight {
	w := s.vector(weights.Whole("", size))
	w.mean, w.deviation, w.made = 1, 0, true
	return w
}

// bias declares that of some projections.
func (s scope) bias(suffix string, projections ...weights.Part) *weight {
	w := s.vector(scope{}.named(suffix, projections...)...)
	w.deviation = faintDeviation
	return w
}

// linear is one or more of the checkpoint's projections of the same input, run as one GEMM.
type linear struct {
	weight, bias *weight // bias may be nil
	copies       int     // if above 1, the ranks of an attention group that add this same output to the residual
	gain         float32 // unless 0, it multiplies what is added to the residual
	cast         buffer  // for its input in FP8, if the weight casts its rows
}

// unquantisedLinear declares one that stays BF16: it is small, and much hangs on it.
func (s scope) unquantisedLinear(inputs int, bias bool, projections ...weights.Part) linear {
	l := linear{weight: s.matrix(inputs, projections...)}
	if bias {
		l.bias = s.bias(".bias", projections...)
	}
	return l
}

func (s scope) linear(inputs int, bias bool, projections ...weights.Part) linear {
	return s.quantise(s.unquantisedLinear(inputs, bias, projections...))
}

// output declares a projection to the residual stream. Within an attention group it is row-parallel: it takes this
// rank's channels to its part of a sum over the ranks.
func (s scope) output(name string, inputs cut, bias bool) linear {
	l := s.unquantisedLinear(inputs.count, bias, weights.Whole(name, s.model.Hidden))
	l.weight.firstColumn, l.weight.moduleColumns = inputs.first, inputs.total
	return s.quantise(l)
}

// mixerOutput is output for a block that mixes tokens.
func (s scope) mixerOutput(name string, inputs cut, bias bool) linear {
	l := s.output(name, inputs, bias)
	l.weight.deviation = faintDeviation
	return l
}

// quantise keeps a linear quantised if all its projections are stored so, and alike. Otherwise it gives it the conversion that
// the user asked for.
func (s scope) quantise(l linear) linear {
	f, packing := s.model.formats, weights.Packing{}
	if w := l.weight; f.inBlocks() {
		w.packing = f.scheme.BlockPacking(w.parts, w.firstColumn, w.columns)
		return l
	}
	for i, p := range l.weight.parts {
		names := s.model.arch.Names.InSchemes(strings.Replace(p.Module, arch.ExpertNumber, "0", 1))
		scheme := f.scheme.For(names...)
		if !scheme.Packs(names...) || f.plain[p.Module] || i > 0 && scheme.Packing != packing {
			packing = f.conversion
			break
		}
		packing = scheme.Packing
	}
	l.weight.stored = packing
	l.weight.packing = l.weight.fit(packing)
	if l.weight.packing.CastsRows() {
		l.cast = s.buffer("cast", ops.U8, ops.CastBytes(l.weight.columns))
	} else if l.weight.packing.ActOrder {
		l.cast = s.buffer("cast", ops.BF16, l.weight.columns)
	}
	return l
}

// keepBF16Rows has an FP8 linear take its input as it is. A cast would change which tokens an indexer picks.
func (l linear) keepBF16Rows() { l.weight.packing.WeightOnly = l.weight.packing.Format == ops.QuantFP8 }

// buffer has a row for every token of a step. Those of one name share their memory, so none outlives its stage
// unless its declaration says so.
type buffer struct {
	name  string
	dtype ops.DType
	width int
}

func (s scope) buffer(name string, dtype ops.DType, width int) buffer {
	buffers := s.model.needs.buffers
	buffers[name] = max(buffers[name], width*dtype.Size())
	return buffer{name, dtype, width}
}

// ropeTable declares a table of RoPE, which blocks with the same frequencies share, and returns its index among a shard's.
func (s scope) ropeTable(r arch.RoPE) int {
	ropes := &s.model.needs.ropes
	same := func(other arch.RoPE) bool {
		return other.Amplitude == r.Amplitude && slices.Equal(other.Frequencies, r.Frequencies)
	}
	if !slices.ContainsFunc(*ropes, same) {
		*ropes = append(*ropes, r)
	}
	return slices.IndexFunc(*ropes, same)
}

// constant is a tensor of integers that follows from the config, and that a checkpoint may hold too.
type constant struct {
	name   string
	values []int64
}

func (s scope) constant(name string, values []int64) {
	s.model.needs.constants = append(s.model.needs.constants, constant{s.prefix + name, values})
}

// cache declares what a block keeps between steps, and returns its index among a shard's caches.
func (s scope) cache(spec CacheSpec) int {
	m := s.model
	m.needs.caches = append(m.needs.caches, spec)
	m.Window = max(m.Window, spec.Window)
	return len(m.needs.caches) - 1
}
