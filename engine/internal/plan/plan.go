// Package plan fits a model into the memory of some ranks, and says what each of them holds. It allocates nothing: a rank's
// needs come from a dry run of the code that later allocates them.
//
// A Planner takes the user's Settings and the Sites where ranks run, and returns a Plan. The leader and all ranks work from
// that one value, which travels to worker processes as JSON.
package plan

import (
	"cmp"
	"math/bits"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/balance"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// Plan is the sizes and placements that the leader and all ranks agree on. Nothing changes a Plan once it is returned.
type Plan struct {
	Ranks []Rank
	// GroupSize is how many consecutive ranks form an attention group. They split the attention of the same sequences, get the
	// same messages, and so have the same slots and pages. The scheduler takes a group for one rank.
	GroupSize int

	Context    int // the most tokens in a sequence
	MaxNumSeqs int // the most sequences that run at once, in all groups

	// These are the most of one attention group.
	StepTokens    int
	SequenceSlots int // each holds a running sequence's block table and sampler state
	DraftSlots    int // each holds the sampler state of one drafted token. They come after the sequences'

	// DraftTokens is the most tokens that the model's own drafter proposes for a sequence, or 0 if it has none.
	// DraftBlock, unless 0, is the tokens of the one pass in which it proposes them all.
	DraftTokens, DraftBlock int

	Caches []kvcache.Spec
	// Snapshots and SnapshotSpacing are those of kvcache.Capacity, for recurrent layers.
	Snapshots, SnapshotSpacing int
	HostTier                   kvcache.Layout // not yet sized, since nodes differ; nil without a tier in host memory
	// AttentionSpan is the context at which a token's attention costs as much as all its other work.
	AttentionSpan int
	// PromptTile is the model's, if the ranks have ops.Info.PromptForms. Otherwise it is 0, and no batch has Prompts.
	PromptTile int

	Exchange ep.Config // zero if the ranks exchange nothing
	Experts  Experts   // zero unless experts are spread over the ranks
	Overlap  Overlap

	// Advice says how the same ranks could hold a longer context, if it was cut and they could.
	Advice string
}

// Rank is one rank's part of a Plan.
type Rank struct {
	Role        Role
	Pages       int // of its KV cache; the same throughout an attention group
	ExpertSlots int // in each sparse layer
}

// Role is what a rank does.
type Role int

// The roles.
const (
	// Full runs sequences through the whole model, and computes its experts for all ranks.
	Full Role = iota
	// CPUExperts is the CPU beside rank 0's GPU. It computes experts and nothing else. It has no pages, so the scheduler
	// gives it no sequence, and it takes every step as an idle rank does.
	CPUExperts
)

// Experts is where the experts are when the ranks start, and the room that they have to move.
type Experts struct {
	Layers    []ep.Placement // of each sparse layer
	MaxCopies int            // of one expert
	Movable   bool           // each rank has a spare layer of slots, a models.Staging
	Balance   balance.Planner
}

// ScoreRows is how many prompt tokens an attention group scores in a step. Each costs a row of logits.
const ScoreRows = 256

// Groups returns the number of attention groups.
func (p *Plan) Groups() int { return len(p.Ranks) / p.GroupSize }

// Share returns the most that one rank owns of its attention group's tokens.
func (p *Plan) Share(tokens int) int { return ops.Share(tokens, 0, p.GroupSize) }

// LogitRows returns the most rows of logits in a step.
func (p *Plan) LogitRows() int { return min(p.SequenceSlots+ScoreRows, p.StepTokens) }

// PromptContexts returns that of ops.Batch. It holds the longest context, or a step of many short prompts.
func (p *Plan) PromptContexts() int {
	if p.PromptTile == 0 {
		return 0
	}
	return (max(p.Context, 4*p.StepTokens) + ops.ContextTile - 1) / ops.ContextTile * ops.ContextTile
}

// DecodeTokens returns the most tokens that a rank's programs take as decodes or drafts. With drafts it is a power of two, like the
// size of every program but the largest.
func (p *Plan) DecodeTokens() int {
	if p.DraftSlots == 0 {
		return p.SequenceSlots
	}
	return min(1<<bits.Len(uint(p.SequenceSlots+p.DraftSlots-1)), p.StepTokens)
}

// ProposalSlot returns the entry of ops.Sample's Last that holds a token of the draft for a sequence slot. These come last.
func (p *Plan) ProposalSlot(slot int32, depth int) int32 {
	return int32(p.SequenceSlots + p.DraftSlots + int(slot)*p.DraftTokens + depth)
}

// CacheCapacity returns the room in a rank's KV cache.
func (p *Plan) CacheCapacity(rank int) kvcache.Capacity {
	lookahead := 0
	if p.DraftSlots > 0 { // a draft that is in flight or was wrong, and the drafter's way beyond the next
		lookahead = ops.MaxDraft + max(2*p.DraftTokens, p.DraftTokens+p.DraftBlock)
	}
	return kvcache.Capacity{
		Pages: p.Ranks[rank].Pages, Sequences: p.SequenceSlots, StepTokens: p.StepTokens, Context: p.Context, Lookahead: lookahead,
		Snapshots: p.Snapshots, SnapshotSpacing: p.SnapshotSpacing,
	}
}

// Exchanges reports whether the ranks need a transport, for experts or within attention groups.
func (p *Plan) Exchanges() bool { return p.Exchange.Placement.Ranks() > 1 }

// SpreadsExperts reports whether tokens are dispatched to other ranks' experts.
func (p *Plan) SpreadsExperts() bool { return len(p.Experts.Layers) > 0 }

// HasCPUExperts reports whether rank ep.HostRank has the role CPUExperts.
func (p *Plan) HasCPUExperts() bool { return p.Ranks[len(p.Ranks)-1].Role == CPUExperts }

// RoundTokens returns the tokens of all ranks in each round of a sparse layer's exchange, given each attention group's in a step.
// Compact rounds are taken to be those of even routing.
func (p *Plan) RoundTokens(groupTokens []int) []int {
	rounds, most := []int{0}, cmp.Or(p.Exchange.RoundTokens(), p.StepTokens)
	for _, tokens := range groupTokens {
		for member := range p.GroupSize {
			for round, left := 0, ops.Share(tokens, member, p.GroupSize); left > 0; round, left = round+1, left-most {
				if round == len(rounds) {
					rounds = append(rounds, 0)
				}
				rounds[round] += min(left, most)
			}
		}
	}
	return rounds
}

// Part returns what a rank holds of the model, experts aside.
func (p *Plan) Part(m *models.Model, rank int) (*models.Model, error) {
	if p.GroupSize == 1 {
		return m, nil
	}
	return m.Part(rank%p.GroupSize, p.GroupSize)
}
