package sched

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/engine/internal/protocol"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

const toyVocab = 7

// The toy model's state after some tokens is a hash of them all, and its cache holds each position's state. So a
// wrong page, position or token changes every later token.
func advance(state uint64, token int32) uint64 { return ops.Hash(state, uint64(token)) }
func score(state uint64, token int32) float32  { return -float32(advance(state, token) % 1000) }

// asPrompt is added to a token that comes in one of a batch's Prompts. It stands for their other rounding.
const asPrompt = 1 << 20

// toySlot is what a sampled token depends on, besides the model's state and the key.
type toySlot struct {
	bias float32
	seen uint64 // the sum of the output's hashes
	mask uint32
}

func (s toySlot) sample(state uint64, d ops.SamplingParams) int32 {
	if d.Biased {
		state += uint64(s.bias)
	}
	if d.Penalized {
		state += s.seen
	}
	token := int32(ops.Hash(state, d.Key) % toyVocab)
	if d.Masked && s.mask == 0 {
		return ops.Broken
	}
	for d.Masked && s.mask>>token&1 == 0 {
		token = (token + 1) % toyVocab
	}
	return token
}

// toyConstraint forbids one token, which depends on all that it has accepted.
type toyConstraint struct{ state uint64 }

func (c *toyConstraint) forbidden() int32   { return int32(c.state % toyVocab) }
func (c *toyConstraint) Mask(mask []uint32) { mask[0] = 1<<toyVocab - 1 - 1<<c.forbidden() }

func (c *toyConstraint) Accept(token int32) error {
	if token == c.forbidden() {
		return errors.New("forbidden")
	}
	c.state = advance(c.state, token)
	return nil
}

func (c *toyConstraint) Mark() func() {
	marked := *c
	return func() { *c = marked }
}

// naive runs a request through the toy model with no cache and no batch.
func naive(r Request, context int) Event { return naiveWithForms(r, context, false) }

func naiveWithForms(r Request, context int, promptForms bool) (e Event) {
	var state uint64
	for i, token := range r.Prompt {
		if r.PromptLogprobs && i > 0 {
			e.Prompt = append(e.Prompt, protocol.Token{ID: token, Logprob: score(state, token)})
		}
		if promptForms {
			token += asPrompt
		}
		state = advance(state, token)
	}
	slot, constraint := toySlot{bias: r.Sampling.LogitBias[0]}, toyConstraint{}
	for position := len(r.Prompt) - 1; len(e.Tokens) < min(r.MaxTokens, context-len(r.Prompt)); position++ {
		slot.mask = 1<<toyVocab - 1
		if r.Constraint != nil {
			slot.mask &^= 1 << constraint.forbidden()
		}
		if len(e.Tokens) < r.MinTokens && r.StopTokens != nil {
			slot.mask &^= 1 << r.StopTokens[0]
		}
		token := slot.sample(state, ops.SamplingParams{
			Key: ops.Hash(r.Sampling.Seed, uint64(position)), Biased: true, Masked: true, Penalized: r.Sampling.PresencePenalty != 0,
		})
		slot.seen, constraint.state = slot.seen+advance(0, token), advance(constraint.state, token)
		e.Tokens, state = append(e.Tokens, protocol.Token{ID: token, Logprob: score(state, token)}), advance(state, token)
		if slices.Contains(r.StopTokens, token) {
			e.Finish = FinishStop
			return e
		}
	}
	e.Finish = FinishLength
	return e
}

// toyRank runs the toy model as the messages say, and panics if they ask for more than a real rank has room for.
type toyRank struct {
	plan   *plan.Plan
	cache  []uint64
	tables [][]int32
	last   []int32
	slots  []toySlot
	states []uint64 // after each token of the last forward pass
	toyDrafter

	// These are nil unless the plan has their kind of cache, and must agree with the paged one.
	window      kvcache.Spec
	windowCache []uint64
	recurrent   []uint64
}

func newToyRank(p *plan.Plan) *toyRank {
	slots := p.SequenceSlots + p.DraftSlots
	r := &toyRank{plan: p, cache: make([]uint64, p.Context), tables: make([][]int32, p.SequenceSlots), slots: make([]toySlot, slots)}
	r.last, r.accepted = make([]int32, slots+p.SequenceSlots*p.DraftTokens), make([]int, p.SequenceSlots)
	for _, spec := range p.Caches {
		switch entries := spec.Entries(p.CacheCapacity(0)); spec.Kind {
		case models.Window:
			r.window, r.windowCache = spec, make([]uint64, entries*ops.PageSize)
		case models.State:
			r.recurrent = make([]uint64, entries)
		}
	}
	return r
}

func (r *toyRank) entry(slot int32, position int) *uint64 {
	return &r.cache[int(r.tables[slot][position/ops.PageSize])*ops.PageSize+position%ops.PageSize]
}

func (r *toyRank) forward(f protocol.Forward) {
	f = r.resolve(f)
	r.states = nil
	for _, c := range f.Copies {
		r.recurrent[c.To] = r.recurrent[c.From]
	}
	decoded, decoding := map[*uint64]bool{}, !f.Verifies
	r.markPrompts(f.Chunks[len(f.Chunks)-f.Prompts:])
	for i, c := range f.Chunks {
		decoding = decoding && len(c.Tokens) == 1 && i < len(f.Chunks)-f.Prompts
		r.tables[c.Slot] = append(r.tables[c.Slot][:c.KeepPages], c.NewPages...)
		var state uint64
		for position := range c.Start {
			if decoding && decoded[r.entry(c.Slot, position)] {
				panic("a decode reads what another writes")
			}
			state = advance(state, int32(*r.entry(c.Slot, position)-state))
		}
		if r.recurrent != nil && c.Start > 0 && r.recurrent[c.StateSlot] != state {
			panic("a slot's state is not that of the tokens before")
		}
		for j, token := range c.Tokens {
			*r.entry(c.Slot, c.Start+j) = state + uint64(token)
			decoded[r.entry(c.Slot, c.Start+j)] = decoding
			state = advance(state, token)
			r.states = append(r.states, state)
			if c.Start+j+1 == int(c.Snapshot.Position) {
				r.recurrent[c.Snapshot.Slot] = state
			}
		}
		if r.recurrent != nil && !f.Verifies {
			r.recurrent[c.StateSlot] = state
		}
	}
	if r.windowCache != nil {
		r.attendInWindows(f.Chunks)
	}
	if len(r.states) > f.GroupTokens || f.GroupTokens > r.plan.StepTokens {
		panic(fmt.Sprintf("%d tokens in a step of %d, with a budget of %d", len(r.states), f.GroupTokens, r.plan.StepTokens))
	}
}

func (r *toyRank) markPrompts(prompts []protocol.Chunk) {
	contexts := 0
	for _, c := range prompts {
		contexts += (c.Start + len(c.Tokens) + ops.ContextTile - 1) / ops.ContextTile * ops.ContextTile
		if c.Start%r.plan.PromptTile != 0 || contexts > r.plan.PromptContexts() || r.pass.Verifies {
			panic(fmt.Sprintf("a prompt goes on at %d, with contexts of %d in all", c.Start, contexts))
		}
		for j := range c.Tokens {
			c.Tokens[j] += asPrompt
		}
	}
}

// attendInWindows writes all of a step's tokens before it reads any.
func (r *toyRank) attendInWindows(chunks []protocol.Chunk) {
	entry := func(c protocol.Chunk, position int) *uint64 {
		page := c.WindowPages[position/ops.PageSize-r.window.FirstPage(c.Start)]
		return &r.windowCache[int(page)*ops.PageSize+position%ops.PageSize]
	}
	for _, c := range chunks {
		for j := range c.Tokens {
			*entry(c, c.Start+j) = *r.entry(c.Slot, c.Start+j)
		}
	}
	for _, c := range chunks {
		for position := max(0, c.Start+1-r.window.Window); position < c.Start+len(c.Tokens); position++ {
			if *entry(c, position) != *r.entry(c.Slot, position) {
				panic(fmt.Sprintf("the window holds another token's keys at position %d", position))
			}
		}
	}
}

func (r *toyRank) sample(s protocol.Sample) (out protocol.Result) {
	if len(s.Params) > r.plan.LogitRows() {
		panic(fmt.Sprintf("%d rows of logits", len(s.Params)))
	}
	for _, state := range s.States {
		slot := &r.slots[state.Slot]
		slot.bias, slot.seen = state.Bias[0], 0
		for _, token := range state.Output {
			slot.seen += advance(0, token)
		}
	}
	for _, m := range s.Masks {
		r.slots[m.Slot].mask = m.Words[0]
	}
	r.fork(s)
	taken := make([]bool, len(r.slots))
	for i, d := range s.Params {
		state, token := r.states[s.Rows[i]], d.Forced
		if token < 0 {
			if taken[d.SequenceSlot] {
				panic("two rows sample in one slot")
			}
			token = r.slots[d.SequenceSlot].sample(state, d)
			r.last[d.SequenceSlot], taken[d.SequenceSlot] = token, true
			r.slots[d.SequenceSlot].seen += advance(0, token)
		}
		out.Tokens = append(out.Tokens, protocol.Token{ID: token, Logprob: score(state, token)})
	}
	r.accept(s, out.Tokens)
	return out
}

// simulation is the Ranks of a scheduler, made of toy ranks and a clock of its own.
type simulation struct {
	*Scheduler
	ranks   []*toyRank
	results []protocol.Result
	tiers   *toyTiers // nil for none
	seer    seer      // stands for the model's drafter

	saturateEvery uint64 // unless 0, one in so many tokens does not fit in the cache

	planned, committed *Step // in the last turn

	isLate func(*MaskJob) bool // nil if none is
	late   []*MaskJob

	clock      time.Time
	price      float64 // of each extra token of a decode, in plain steps
	draftPrice float64 // of each pass of the model's drafter
}

func toyPlan(ranks, pages, slots, tokens int) *plan.Plan {
	return &plan.Plan{
		Ranks: slices.Repeat([]plan.Rank{{Pages: pages}}, ranks), GroupSize: 1, Context: pages * ops.PageSize, MaxNumSeqs: ranks * slots,
		StepTokens: tokens, SequenceSlots: slots, Caches: []kvcache.Spec{{Kind: models.Paged}}, AttentionSpan: 1 << 20,
	}
}

func newSimulation(p *plan.Plan, drafter Drafter) *simulation {
	s := &simulation{Scheduler: New(p, Config{Vocab: toyVocab, TextVocab: toyVocab, Drafter: drafter}, nil)}
	s.perGoroutine = 2 // so that few sequences are enough for several goroutines
	for range p.Ranks {
		s.ranks = append(s.ranks, newToyRank(p))
	}
	return s
}

func (s *simulation) Forward(next *Step) {
	s.planned = next
	for group, r := range s.ranks {
		r.forward(next.Forward(group))
	}
}

func (s *simulation) Await(last *Step) ([]protocol.Result, time.Time) {
	s.clock = s.clock.Add(time.Duration((1 + s.price*float64(last.extra) + s.draftPrice*float64(last.length)) * float64(time.Second)))
	return s.results, s.clock
}

func (s *simulation) Committed(last *Step) { s.committed = last }

func (s *simulation) Mask(jobs []*MaskJob) {
	for _, j := range jobs {
		if s.isLate != nil && s.isLate(j) {
			s.late = append(s.late, j)
		} else {
			j.Run()
		}
	}
}

// catchUp runs one of the late jobs.
func (s *simulation) catchUp(i int) {
	s.late[i].Run()
	s.late = slices.Delete(s.late, i, i+1)
}

func (s *simulation) Sample(next *Step) {
	s.results = nil
	for group, r := range s.ranks {
		s.results = append(s.results, r.sample(next.Sample(group)))
		s.results[group].Drafts = r.propose(next.Sample(group).Drafting, s.seer)
		for i, state := range r.states {
			if s.saturates(state) {
				s.results[group].Saturated = append(s.results[group].Saturated, int32(i))
			}
		}
	}
}

// saturates reports whether the token that leads to a state does not fit in the cache.
func (s *simulation) saturates(state uint64) bool {
	return s.saturateEvery > 0 && ops.Hash(state, 0)%s.saturateEvery == 0
}

// wantOutcome holds a sequence to the naive twin. It must fail if, and only if, a token that the twin computes saturates.
func (s *simulation) wantOutcome(seq *Sequence, r Request) error {
	got, want := seq.sink.(*joined), naiveWithForms(r, s.plan.Context, s.plan.PromptTile > 0)
	state, saturated := uint64(0), false
	for _, token := range r.Prompt {
		state = advance(state, token+asPrompt*int32(min(s.plan.PromptTile, 1)))
		saturated = saturated || s.saturates(state)
	}
	sound := 0 // the tokens that come of no saturated one
	for ; !saturated && sound < len(want.Tokens); sound++ {
		state = advance(state, want.Tokens[sound].ID)
		saturated = sound+1 < len(want.Tokens) && s.saturates(state)
	}
	if errors.Is(got.err, ErrSaturated) != saturated || saturated && len(got.Tokens) > sound || !saturated && !reflect.DeepEqual(got.Event, want) {
		return fmt.Errorf("saturated %t after %d tokens:\n got %v\nwant %v", saturated, sound, *got, want)
	}
	return nil
}

func (s *simulation) turn() {
	s.planned, s.committed = nil, nil
	s.Turn(s)
	if s.stalled && !s.Idle() {
		panic("the scheduler is stuck")
	}
}

func (s *simulation) submit(r Request) *Sequence {
	seq := NewSequence(r, s.plan.Context, &joined{})
	s.Add(seq)
	return seq
}

// joined is a Sink that makes one event of all.
type joined struct {
	Event
	err error
}

func (*joined) Begin() {}

func (j *joined) Put(e Event, err error) {
	j.err = err
	j.Prompt, j.Tokens, j.Finish = append(j.Prompt, e.Prompt...), append(j.Tokens, e.Tokens...), e.Finish
}
