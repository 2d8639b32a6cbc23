package protocol

import (
	"maps"
	"slices"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// Forward asks a rank to run tokens through the model.
type Forward struct {
	GroupTokens int            // the most that any attention group has in this step
	Chunks      []Chunk        // those of one token first
	Prompts     int            // as in ops.Batch: the last so many are of prompts, if the plan has a PromptTile
	Verifies    bool           // each chunk is a sequence's last token and a draft, which may be empty
	Copies      []kvcache.Copy // come first, in order
	Order       Order

	Overlap bool // all groups run this step in two halves
	Cut     int  // the tokens in this group's first
}

// Chunk is a run of one sequence's tokens.
type Chunk struct {
	Slot   int32   // the sequence's, on its rank
	Start  int     // the first token's position
	Tokens []int32 // as in ops.Embed: ^slot stands for the token that was last sampled in a slot
	// Slack, unless 0, is the most tokens by which the rank moves the chunk on: those that the last step accepted in its slot.
	Slack int
	kvcache.Tables
}

// Order is what a Forward says of the experts' placement. The zero value changes nothing.
type Order struct {
	Stage  *Move // load these experts in the background
	Commit bool  // use the staged ones, from this pass on
}

// Move is a sparse layer's next placement. Its serial counts from 1.
type Move struct {
	Serial, Layer int
	Placement     ep.Placement
}

// Sample asks a rank to sample, or to score a prompt, after some tokens of its last forward pass.
type Sample struct {
	Rows   []int32 // for each row of logits, the token's index in the pass
	Params []ops.SamplingParams
	States []SlotState
	Masks  []SlotMask

	Drafting Drafting // zero unless the model drafts

	Traces []Span // the tokens whose routing is wanted
	Meter  bool   // a Reading is wanted
}

// SlotState sets up the sampler for a sequence that has not yet sampled in its slot.
type SlotState struct {
	Slot           int32
	Bias           map[int32]float32
	Prompt, Output []int32 // empty without penalties
}

// SlotMask is the tokens that may be sampled next in a slot: bit id%32 of word id/32.
type SlotMask struct {
	Slot  int32
	Words []uint32
}

// Span is a run of a forward pass's tokens.
type Span struct{ First, Count int }

// Owned returns the rows in which one member of an attention group has its share of the tokens, which are dealt out in turn.
func (s Span) Owned(member, groupSize int) Span {
	first := ops.Share(s.First, member, groupSize)
	return Span{first, ops.Share(s.First+s.Count, member, groupSize) - first}
}

// Result answers a Sample.
type Result struct {
	Tokens         []Token // one for each row
	Drafts         []int32 // [proposals, length]
	ExpertsTouched int     // summed over layers and rounds
	Saturated      []int32 // the indexes in the forward pass of the tokens that did not fit in an FP8 cache

	Routing []int16 // of the traces: [tokens, sparse layers, topK]
	Reading *Reading
	Staging Staging
}

// Token is the outcome of one row of logits.
type Token struct {
	ID      int32 // or ops.Broken
	Logprob float32
	Top     []Candidate // best first
}

// Candidate is a token that the model found likely.
type Candidate struct {
	ID      int32
	Logprob float32
}

// Reading is what a rank has counted since its last.
type Reading struct {
	Tokens  int
	Load    []int64 // [sparse layers, experts]
	Traffic ep.Traffic
}

// Staging names the last Move whose loading has ended, and says why if that failed.
type Staging struct {
	Serial  int
	Failure []byte
}

func (f *Forward) code(c *codec) {
	number(c, &f.GroupTokens)
	each(c, &f.Chunks, func(c *codec, k *Chunk) {
		number(c, &k.Slot)
		number(c, &k.Start)
		each(c, &k.Tokens, number)
		number(c, &k.Slack)
		number(c, &k.KeepPages)
		each(c, &k.NewPages, number)
		each(c, &k.WindowPages, number)
		number(c, &k.StateSlot)
		number(c, &k.Snapshot.Position)
		number(c, &k.Snapshot.Slot)
	})
	number(c, &f.Prompts)
	boolean(c, &f.Verifies)
	array(c, &f.Copies)
	boolean(c, &f.Overlap)
	number(c, &f.Cut)
	boolean(c, &f.Order.Commit)
	optional(c, &f.Order.Stage, (*Move).code)
}

func codeSwap(s *kvcache.Swap, c *codec) {
	boolean(c, &s.Out)
	array(c, &s.Moves)
}

func (m *Move) code(c *codec) {
	experts, held := m.Placement.Experts(), plan.HeldBy(m.Placement)
	number(c, &m.Serial)
	number(c, &m.Layer)
	number(c, &experts)
	each(c, &held, func(c *codec, list *[]int) { each(c, list, number) })
	if c.reading && c.err == nil {
		m.Placement, c.err = ep.NewPlacement(experts, held)
	}
}

func (s *Sample) code(c *codec) {
	each(c, &s.Rows, number)
	array(c, &s.Params)
	each(c, &s.States, func(c *codec, s *SlotState) {
		number(c, &s.Slot)
		each(c, &s.Prompt, number)
		each(c, &s.Output, number)
		codeBias(c, &s.Bias)
	})
	each(c, &s.Masks, func(c *codec, m *SlotMask) {
		number(c, &m.Slot)
		array(c, &m.Words)
	})
	each(c, &s.Traces, func(c *codec, s *Span) {
		number(c, &s.First)
		number(c, &s.Count)
	})
	boolean(c, &s.Meter)
	s.Drafting.code(c)
}

func codeBias(c *codec, bias *map[int32]float32) {
	type entry struct {
		id    int32
		value float32
	}
	var entries []entry
	for _, id := range slices.Sorted(maps.Keys(*bias)) {
		entries = append(entries, entry{id, (*bias)[id]})
	}
	array(c, &entries)
	if c.reading && len(entries) > 0 {
		*bias = map[int32]float32{}
		for _, e := range entries {
			(*bias)[e.id] = e.value
		}
	}
}

func (r *Result) code(c *codec) {
	number(c, &r.ExpertsTouched)
	array(c, &r.Saturated)
	array(c, &r.Routing)
	array(c, &r.Drafts)
	optional(c, &r.Reading, (*Reading).code)
	number(c, &r.Staging.Serial)
	array(c, &r.Staging.Failure)
	each(c, &r.Tokens, func(c *codec, t *Token) {
		number(c, &t.ID)
		float(c, &t.Logprob)
		array(c, &t.Top)
	})
}

func (r *Reading) code(c *codec) {
	number(c, &r.Tokens)
	each(c, &r.Load, number)
	each(c, &r.Traffic.Choices, number)
	each(c, &r.Traffic.Bytes, number)
	number(c, &r.Traffic.Waited)
	number(c, &r.Traffic.Borrowed)
}
