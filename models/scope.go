package models

import (
	"slices"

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
