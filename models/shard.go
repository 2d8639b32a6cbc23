package models

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// ShardConfig says what a shard has room for, and which ranks it works with.
type ShardConfig struct {
	Tokens    int // in one step
	LogitRows int // in one step
	Positions int // in one sequence
	// PromptContexts is that of the steps' ops.Batch.
	PromptContexts int

	// The entries of the Paged, Window and State caches.
	Pages, WindowPages, SequenceSlots int

	// Exchanges has one for each sparse layer. They may place the experts differently, in as many slots.
	Exchanges []ep.Layer
	// Team is the rank's attention group. A Part needs one, and a whole model has none.
	Team *ep.Team
	// Halves makes room for ForwardInHalves, in steps of up to so many Sequences. A Team then needs RoomForHalves.
	Halves    bool
	Sequences int

	// ExpertsOnly makes the shard of a CPU rank, which has experts and nothing else, and records Serve in place of Forward.
	// It needs only Tokens and Exchanges.
	ExpertsOnly bool
	// SpareSlots is how many of a CPU rank's experts the shard can borrow at once, and StayingSlots how many more of each
	// layer's it can keep, as in ep.HostConfig.
	SpareSlots, StayingSlots int
	// HostEmbedding leaves the embedding in host memory, unless it is the head too. A token reads only one row of it.
	HostEmbedding bool
	// HostTables lets the shards of a node have one copy of the tables of n-grams. With the zero value a shard has its own.
	HostTables HostTables
}

// HostTables is the host memory of the weights that Parameters.Host counts.
type HostTables struct {
	Memory ops.Tensor // U8, pinned for the shard's back end
	Filled bool       // another shard loads them
}

// take returns the next tensor of the memory.
func (h *HostTables) take(dtype ops.DType, shape ...int) ops.Tensor {
	t := h.Memory.View(0, dtype, shape...)
	h.Memory = h.Memory.Slice(t.Size(), h.Memory.Len())
	return t
}

// Shard is one rank's part of a model in a back end's memory: its own experts, all other weights of its Model, its caches,
// and the activations of a step.
type Shard struct {
	model     *Model
	exchanges []ep.Layer
	team      *ep.Team

	weights  []*weight              // those of the model that it loads
	matrices map[*weight]ops.Matrix // a nil weight gives the absent tensor
	spare    spareSlots             // for borrowed experts
	staying  map[*weight]ops.Matrix // for those that stay
	rope     ops.Tensor             // the first of ropes
	ropes    []ops.Tensor
	caches   [][]ops.Tensor

	batch          activations
	halves         *halves // nil without two-batch overlap
	expertScratch  ops.Tensor
	orderedRows    ops.Tensor // ops.Experts.Ordered
	indexScores    ops.Tensor // the indexers' scratch
	picked, logits ops.Tensor
	kept           ops.Tensor // the hidden states from which the drafter goes on
	draftLogits    ops.Tensor // over its own vocabulary
}

// activations are the tensors in which one batch passes through the layers.
type activations struct {
	// These have a row for each token that this rank owns: in an attention group a share, and otherwise all.
	residual                      ops.Tensor
	owned                         ops.Tensor // the residual, normalised; without a group, the same memory as normed
	scores, chosen, chosenWeights ops.Tensor // the router's

	// These have a row for every token.
	normed  ops.Tensor
	buffers map[string]ops.Tensor
}

// NewShard allocates a shard; Load or Randomize fills it. Its errors go to the arena.
func NewShard(a *ops.Arena, m *Model, c ShardConfig) *Shard {
	a.Err = cmp.Or(a.Err, c.check(m))
	needs := m.needs
	if c.ExpertsOnly {
		needs = needs.ofExperts()
	}
	if c.Halves {
		c.Tokens = RoomForHalves(c.Tokens, m.place.ranks)
	}
	s := &Shard{
		model: m, exchanges: slices.Clone(c.Exchanges), team: c.Team,
		weights: needs.weights, matrices: map[*weight]ops.Matrix{}, staying: map[*weight]ops.Matrix{},
		indexScores: allocateScores(a, needs.scores, c),
		batch:       newActivations(a, m, m.withExpansion(needs.buffers, c), c),
		picked:      a.New(ops.BF16, c.LogitRows, m.Hidden),
		logits:      a.New(ops.F32, c.LogitRows, m.Vocab),
	}
	s.allocateForDrafter(a, c.LogitRows)
	if c.Halves {
		s.halves = s.newHalves(a, c)
	}
	slots := 0
	if len(c.Exchanges) > 0 {
		slots = len(c.Exchanges[0].Held())
		s.expertScratch = a.New(ops.BF16, c.Exchanges[0].MostReceived()*min(m.TopK, max(slots, c.SpareSlots, c.StayingSlots)), m.ExpertWidth)
		if slices.ContainsFunc(s.weights, func(w *weight) bool { return w.moe != nil && w.packing.ActOrder }) {
			s.orderedRows = a.New(ops.BF16, s.expertScratch.Dim(0), max(m.ExpertHidden, m.ExpertWidth))
		}
	}
	for _, w := range s.weights {
		switch {
		case w.moe != nil:
			s.matrices[w] = w.allocate(a.New, slots)
			if c.StayingSlots > 0 {
				s.staying[w] = w.allocate(a.New, c.StayingSlots)
			}
		case w.onHost && c.HostTables.Memory.Present():
			s.matrices[w] = w.allocate(c.HostTables.take)
		case w.onHost || c.HostEmbedding && w == m.embedding && w != m.head:
			s.matrices[w] = w.allocate(a.NewShared)
		default:
			s.matrices[w] = w.allocate(a.New)
		}
	}
	if c.HostTables.Filled {
		s.weights = slices.DeleteFunc(slices.Clone(s.weights), func(w *weight) bool { return w.onHost })
	}
	for _, spec := range needs.caches {
		s.caches = append(s.caches, spec.allocate(a, c))
	}
	if c.SpareSlots > 0 {
		s.spare = newSpareSlots(a, m, c.SpareSlots)
	}
	for i, rope := range m.needs.ropes {
		s.ropes = append(s.ropes, a.New(ops.F32, c.Positions, 2*len(rope.Frequencies)))
		if a.Backend != nil {
			a.Fill(s.ropes[i], ops.Bytes(rope.Table(c.Positions)))
		}
	}
	s.rope = s.ropes[0]
	return s
}

func (c ShardConfig) check(m *Model) error {
	switch {
	case len(c.Exchanges) != m.SparseLayers:
		return fmt.Errorf("the model has %d sparse layers, and its shard %d exchanges", m.SparseLayers, len(c.Exchanges))
	case c.StayingSlots > 0 && len(c.Exchanges) > 1 && c.Exchanges[0] == c.Exchanges[1]:
		return errors.New("borrowed experts can stay only where each layer has its own exchange")
	case m.place.ranks > 1 && c.Team == nil:
		return fmt.Errorf("the shard holds one of %d parts of the model, and has no attention group", m.place.ranks)
	case m.place.ranks == 1 && c.Team != nil:
		return errors.New("the shard holds the whole model, and cannot be in an attention group")
	}
	return nil
}

// ofExperts leaves the experts' weights, and nothing else.
func (n needs) ofExperts() needs {
	return needs{weights: slices.DeleteFunc(slices.Clone(n.weights), func(w *weight) bool { return w.moe == nil })}
}

func newActivations(a *ops.Arena, m *Model, buffers map[string]int, c ShardConfig) activations {
	share := ops.Share(c.Tokens, 0, m.place.ranks)
	batch := activations{
		residual:      a.New(ops.F32, share, m.Hidden),
		normed:        a.New(ops.BF16, c.Tokens, m.Hidden),
		scores:        a.New(ops.F32, share, m.Experts),
		chosen:        a.New(ops.I32, share, m.TopK),
		chosenWeights: a.New(ops.F32, share, m.TopK),
		buffers:       map[string]ops.Tensor{},
	}
	batch.owned = batch.normed
	if c.Team != nil {
		batch.owned = c.Team.Own
	}
	for _, name := range slices.Sorted(maps.Keys(buffers)) {
		batch.buffers[name] = a.New(ops.U8, c.Tokens, buffers[name])
	}
	return batch
}

func (a activations) buffer(b buffer) ops.Tensor {
	memory := a.buffers[b.name]
	return memory.View(0, b.dtype, memory.Dim(0), b.width)
}

// wholeBuffer is buffer with as many rows as the memory holds.
func (a activations) wholeBuffer(b buffer) ops.Tensor {
	memory := a.buffers[b.name]
	return memory.View(0, b.dtype, memory.Size()/(b.width*b.dtype.Size()), b.width)
}

func (s *Shard) tensor(w *weight) ops.Tensor { return s.matrices[w].Tensor }
