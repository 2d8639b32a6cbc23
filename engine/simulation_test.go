package engine

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

const toyVocab = 7

// The toy model's state after some tokens is a hash of them all, and its cache holds each position's state. So a
// wrong page, position or token changes every later token.
func advance(state uint64, token int32) uint64 { return ops.Hash(state, uint64(token)) }
func score(state uint64, token int32) float32  { return -float32(advance(state, token) % 1000) }

// toySeat is what a draw depends on, besides the model's state and the key.
type toySeat struct {
	bias float32
	seen uint64 // the sum of the output's hashes
	mask uint32
}

func (s toySeat) draw(state uint64, d ops.Draw) int32 {
	if d.Biased {
		state += uint64(s.bias)
	}
	if d.Penalized {
		state += s.seen
	}
	token := int32(ops.Hash(state, d.Key) % toyVocab)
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
func naive(r Request, context int) (e Event) {
	var state uint64
	for i, token := range r.Prompt {
		if r.PromptLogprobs && i > 0 {
			e.Prompt = append(e.Prompt, Token{ID: token, Logprob: score(state, token)})
		}
		state = advance(state, token)
	}
	seat, constraint := toySeat{bias: r.Sampling.LogitBias[0]}, toyConstraint{}
	for position := len(r.Prompt) - 1; len(e.Tokens) < min(r.MaxTokens, context-len(r.Prompt)); position++ {
		seat.mask = 1<<toyVocab - 1
		if r.Constraint != nil {
			seat.mask &^= 1 << constraint.forbidden()
		}
		if len(e.Tokens) < r.MinTokens && r.StopTokens != nil {
			seat.mask &^= 1 << r.StopTokens[0]
		}
		token := seat.draw(state, ops.Draw{
			Key: ops.Hash(r.Sampling.Seed, uint64(position)), Biased: true, Masked: true, Penalized: r.Sampling.PresencePenalty != 0,
		})
		seat.seen, constraint.state = seat.seen+advance(0, token), advance(constraint.state, token)
		e.Tokens, state = append(e.Tokens, Token{ID: token, Logprob: score(state, token)}), advance(state, token)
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
	layout *layout
	input  *forwardInput
	cache  []uint64
	tables [][]int32
	last   []int32
	seats  []toySeat
	states []uint64 // after each token of the last forward pass

	// These must agree with the cache.
	windowCache []uint64
	seatStates  []uint64
}

func (r *toyRank) slot(seat int32, position int) *uint64 {
	return &r.cache[int(r.tables[seat][position/ops.PageSize])*ops.PageSize+position%ops.PageSize]
}

func (r *toyRank) forward(f forward) {
	r.states = nil
	decoded := map[*uint64]bool{}
	for i, c := range f.chunks {
		r.tables[c.seat] = append(r.tables[c.seat][:c.keepPages], c.newPages...)
		var state uint64
		for position := range c.start {
			if i < countDecodes(f.chunks) && decoded[r.slot(c.seat, position)] {
				panic("a decode reads what another writes")
			}
			state = advance(state, int32(*r.slot(c.seat, position)-state))
		}
		if r.layout.model.Recurrent && c.start > 0 && r.seatStates[c.seat] != state {
			panic("a seat's state is not that of the tokens before")
		}
		for j, token := range c.tokens {
			if token < 0 {
				token = r.last[^token]
			}
			*r.slot(c.seat, c.start+j) = state + uint64(token)
			decoded[r.slot(c.seat, c.start+j)] = i < countDecodes(f.chunks)
			state = advance(state, token)
			r.states = append(r.states, state)
		}
		r.seatStates[c.seat] = r.states[len(r.states)-1-c.drafts]
	}
	if r.layout.model.Window > 0 {
		r.attendInWindows(f.chunks)
	}
	if len(r.states) > f.groupTokens || f.groupTokens > r.layout.tokens {
		panic(fmt.Sprintf("%d tokens in a step of %d, with a budget of %d", len(r.states), f.groupTokens, r.layout.tokens))
	}
}

// attendInWindows writes all of a step's tokens before it reads any, and takes its tables as a back end gets them.
func (r *toyRank) attendInWindows(chunks []chunk) {
	in := r.input
	if err := in.write(deaf{}, chunks, r.tables); err != nil {
		panic(err)
	}
	for i, c := range chunks {
		for j := range c.tokens {
			r.windowCache[in.windowed.cacheSlots.values[int(in.starts.values[i])+j]] = *r.slot(c.seat, c.start+j)
		}
	}
	for i, c := range chunks {
		for position := max(0, c.start+1-r.layout.model.Window); position < c.start+len(c.tokens); position++ {
			page := in.windowed.pages.values[int(in.windowed.pageStarts.values[i])+position/ops.PageSize]
			if r.windowCache[int(page)*ops.PageSize+position%ops.PageSize] != *r.slot(c.seat, position) {
				panic(fmt.Sprintf("the window holds another token's keys at position %d", position))
			}
		}
	}
}

type deaf struct{ ops.Backend }

func (deaf) Write(ops.Tensor, []byte) error { return nil }

func (r *toyRank) sample(s sample) (out result) {
	if len(s.draws) > r.layout.logitRows() {
		panic(fmt.Sprintf("%d rows of logits", len(s.draws)))
	}
	for _, state := range s.seats {
		seat := &r.seats[state.seat]
		seat.bias, seat.seen = state.bias[0], 0
		for _, token := range state.output {
			seat.seen += advance(0, token)
		}
	}
	for _, m := range s.masks {
		r.seats[m.seat].mask = m.words[0]
	}
	taken := make([]bool, len(r.seats))
	for i, d := range s.draws {
		state, token := r.states[s.picks[i]], d.Given
		if token < 0 {
			if taken[d.Seat] {
				panic("two draws have one seat")
			}
			token = r.seats[d.Seat].draw(state, d)
			r.last[d.Seat], taken[d.Seat] = token, true
			r.seats[d.Seat].seen += advance(0, token)
		}
		out.drawn = append(out.drawn, Token{ID: token, Logprob: score(state, token)})
	}
	return out
}

// simulation drives a scheduler over toy ranks as the leader does.
type simulation struct {
	*scheduler
	ranks   []*toyRank
	last    *step
	results []result
	events  map[*sequence]Event // joined

	clock time.Time
	price float64 // of each extra token of a decode, in plain steps
}

func toyLayout(ranks, pages, seats, tokens int) *layout {
	return &layout{
		model:   &models.Model{Shape: models.Shape{Vocab: toyVocab}},
		context: pages * ops.PageSize, tokens: tokens, seats: seats, pages: slices.Repeat([]int{pages}, ranks),
	}
}

func newSimulation(l *layout, span int) *simulation {
	l.span = span
	s := &simulation{scheduler: newScheduler(l, len(l.pages)*l.seats), events: map[*sequence]Event{}}
	s.crowd = 2 // so that few sequences are enough for several goroutines
	for range l.pages {
		input := new(ops.Arena).New(ops.I32, forwardInputSize(l))
		s.ranks = append(s.ranks, &toyRank{
			layout: l, input: newForwardInput(block{input, make([]int32, input.Len())}, l, l.tokens),
			cache: make([]uint64, l.context), tables: make([][]int32, l.seats),
			last: make([]int32, l.seats+l.drafts), seats: make([]toySeat, l.seats+l.drafts),
			windowCache: make([]uint64, l.windowPages()*ops.PageSize), seatStates: make([]uint64, l.seats),
		})
	}
	return s
}

func (s *simulation) submit(r Request) *sequence {
	seq := newSequence(r, s.ranks[0].layout.context)
	s.add(seq)
	return seq
}

func (s *simulation) busy() bool { return s.last != nil || !s.idle() }

// turn is one turn of the leader's loop. It returns the step planned, and the outputs of the one before.
func (s *simulation) turn() (next *step, outputs []output) {
	if next = s.plan(); next != nil {
		for rank, b := range next.batches {
			s.ranks[rank].forward(b.forward)
		}
	} else if s.last == nil && !s.idle() {
		panic("the scheduler is stuck")
	}
	if s.last != nil {
		s.clock = s.clock.Add(time.Duration((1 + s.price*float64(s.last.extra)) * float64(time.Second)))
		s.arrived(s.last, s.clock)
		s.commit(s.last, s.results)
		for _, b := range s.last.batches {
			outputs = append(outputs, b.outputs...)
		}
	}
	for _, o := range outputs {
		e := s.events[o.seq]
		s.events[o.seq] = Event{Prompt: append(e.Prompt, o.event.Prompt...), Tokens: append(e.Tokens, o.event.Tokens...), Finish: o.event.Finish}
	}
	if s.last, s.results = next, nil; next != nil {
		s.sample(next)
		for rank, b := range next.batches {
			s.results = append(s.results, s.ranks[rank].sample(b.sample))
		}
	}
	return next, outputs
}
