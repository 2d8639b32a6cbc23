package sched

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/engine/internal/protocol"
	"github.com/shunt/shunt/ops"
)

// toyDrafter is what a toy rank has for verifying and proposing drafts.
type toyDrafter struct {
	pass     protocol.Forward // the last, with its true positions and tokens
	accepted []int            // for each slot
}

func (r *toyRank) resolve(f protocol.Forward) protocol.Forward {
	f.Chunks = slices.Clone(f.Chunks)
	for i := range f.Chunks {
		c := &f.Chunks[i]
		if moved := c.Start + r.accepted[c.Slot]; c.Slack > 0 {
			if r.windowCache != nil {
				c.WindowPages = c.WindowPages[r.window.FirstPage(moved)-r.window.FirstPage(c.Start):]
			}
			if moved > c.Start+c.Slack {
				panic("a chunk moves beyond its slack")
			}
			c.Start = moved
		}
		c.Tokens = slices.Clone(c.Tokens)
		for j, token := range c.Tokens {
			if token < 0 {
				c.Tokens[j] = r.last[^token]
			}
		}
	}
	r.pass = f
	return f
}

// eachVerified calls a function with each chunk of a pass that verifies, its first token's index, and its rows.
func (r *toyRank) eachVerified(s protocol.Sample, f func(c protocol.Chunk, first, lo, hi int)) {
	first := 0
	for i := 0; r.pass.Verifies && i < len(r.pass.Chunks); i++ {
		c := r.pass.Chunks[i]
		lo, _ := slices.BinarySearch(s.Rows, int32(first))
		hi, _ := slices.BinarySearch(s.Rows, int32(first+len(c.Tokens)))
		if hi > lo && int(s.Rows[hi-1]) != first+hi-lo-1 {
			panic("a chunk's rows do not follow its first tokens")
		}
		f(c, first, lo, hi)
		first += len(c.Tokens)
	}
}

func (r *toyRank) fork(s protocol.Sample) {
	r.eachVerified(s, func(c protocol.Chunk, _, lo, hi int) {
		seen := r.slots[c.Slot].seen
		for row := lo + 1; row < hi; row++ {
			seen += advance(0, c.Tokens[row-lo])
			own := &r.slots[s.Params[row].SequenceSlot]
			own.bias, own.seen = r.slots[c.Slot].bias, seen
		}
	})
}

func (r *toyRank) accept(s protocol.Sample, sampled []protocol.Token) {
	r.eachVerified(s, func(c protocol.Chunk, first, lo, hi int) {
		n := 0
		for ; lo+n+1 < hi && sampled[lo+n].ID == c.Tokens[n+1] && sampled[lo+n+1].ID != ops.Broken; n++ {
			r.slots[c.Slot].seen += advance(0, sampled[lo+n+1].ID)
		}
		if hi > lo {
			r.accepted[c.Slot], r.last[c.Slot] = n, max(sampled[lo+n].ID, 0)
		}
		if r.recurrent != nil {
			r.recurrent[c.StateSlot] = r.states[first+n]
		}
	})
}

// propose overwrites the positions that a real drafter would pass, so they must be the sequence's own.
func (r *toyRank) propose(d protocol.Drafting, seer seer) (drafts []int32) {
	for _, p := range d.Proposals {
		c := r.pass.Chunks[p.Chunk]
		end := c.Start + 1
		if p.Rows > 1 {
			end += r.accepted[c.Slot]
		}
		if int(p.Position) != c.Start || d.Next[p.Chunk] != ^c.Slot {
			panic("a proposal does not follow its chunk")
		}
		var text []int32
		var state uint64
		for position := range end {
			token := int32(*r.entry(c.Slot, position) - state)
			text, state = append(text, token%asPrompt), advance(state, token)
		}
		for position := end; position < end+max(d.Length-1, r.plan.DraftBlock); position++ {
			*r.entry(c.Slot, position) = 0
			if r.windowCache != nil {
				page := c.WindowPages[position/ops.PageSize-r.window.FirstPage(c.Start)]
				r.windowCache[int(page)*ops.PageSize+position%ops.PageSize] = 0
			}
		}
		draft := append(seer.Draft(append(text, r.last[c.Slot]), d.Length), make([]int32, d.Length)...)[:d.Length]
		for depth, token := range draft {
			r.last[r.plan.ProposalSlot(c.Slot, depth)] = max(token, 0)
			drafts = append(drafts, max(token, 0))
		}
	}
	return drafts
}

// drafting returns a simulation in which the model drafts up to four tokens, and has one long request.
func drafting(length int, errs float64) *simulation {
	r := Request{Prompt: []int32{1, 2}, MaxTokens: length}
	texts := [][]int32{slices.Clone(r.Prompt)}
	for _, token := range naive(r, 2*length).Tokens {
		texts[0] = append(texts[0], token.ID)
	}
	p := toyPlan(1, 100, 1, 64)
	p.DraftSlots, p.DraftTokens = plan.MaxDraftSlots, 4
	s := newSimulation(p, nil)
	s.seer = seer{&texts, rand.New(rand.NewPCG(1, 1)), errs}
	s.submit(r)
	return s
}

func TestProposalsFollowAcceptanceAndCost(t *testing.T) {
	const length = 1500
	for name, c := range map[string]struct{ errs, price, leastSpeed float64 }{
		"right and cheap": {0, 0.05, 2.9},  // 5 tokens in 1.6 steps at best
		"right and dear":  {0, 1.3, 0.97},  // every length loses
		"mixed":           {0.4, 0.3, 1.1}, // 1.19 at best, and the longest draft would lose
		"wrong":           {1, 0.3, 0.97},
	} {
		s := drafting(length, c.errs)
		began := s.clock
		for s.price, s.draftPrice = c.price, 0.1; !s.Idle(); {
			s.turn()
		}
		if speed := length / s.clock.Sub(began).Seconds(); speed < c.leastSpeed {
			t.Errorf("%s: %.2f times as fast, with %d of %d tokens accepted", name, speed, s.totals.AcceptedTokens, s.totals.DraftedTokens)
		}
	}
}

func TestDraftingResumesWhenItPaysAgain(t *testing.T) {
	s := drafting(1500, 1)
	for s.price, s.draftPrice = 0.2, 0.1; s.totals.OutputTokens < 500; {
		s.turn()
	}
	before := s.totals
	for s.seer.errs = 0; !s.Idle(); {
		s.turn()
	}
	if accepted := s.totals.AcceptedTokens - before.AcceptedTokens; before.DraftedTokens > 50 || accepted < 600 {
		t.Errorf("%d wrong tokens were verified in 500 steps, and then %d right ones among 1000", before.DraftedTokens, accepted)
	}
}

func TestTheLeaderStaysAStepAheadOfProposals(t *testing.T) {
	s := drafting(300, 0.3)
	s.config.FixedLength = true
	for s.turn(); s.totals.OutputTokens < 280; {
		if s.turn(); s.planned == nil || s.committed == nil {
			t.Fatalf("after %d tokens, a turn did not both begin a step and end one", s.totals.OutputTokens)
		}
	}
	if s.totals.AcceptedTokens < 100 {
		t.Errorf("only %d tokens were accepted", s.totals.AcceptedTokens)
	}
}

func TestForcedAcceptanceHasItsRate(t *testing.T) {
	s, rate := drafting(1500, 1), 0.8
	for s.config.FixedLength, s.config.ForcedAcceptance = true, &rate; !s.Idle(); {
		s.turn()
	}
	want := rate * (1 - math.Pow(rate, 4)) / (1 - rate)
	if got := float64(s.totals.AcceptedTokens) / float64(s.totals.Drafts); math.Abs(got-want) > 0.3 { // four deviations
		t.Errorf("%.2f tokens of a draft were accepted, want %.2f", got, want)
	}
}

// Short drafts are presumed to be the best here, so the longest is found only by what those turn out to cost.
func TestLongerDraftsAreTriedWhereShortOnesAreCheap(t *testing.T) {
	s := drafting(1500, 0.35)
	for s.price, s.draftPrice = 0.02, 0.01; !s.Idle(); {
		s.turn()
	}
	if length := float64(s.totals.DraftedTokens) / float64(s.totals.Drafts); length < 3.5 {
		t.Errorf("the drafts had %.2f tokens, where 4 are best", length)
	}
}

func TestSlowFirstStepsDoNotMakeDraftsLookCheap(t *testing.T) {
	drafts := func(delay time.Duration) int64 {
		s := drafting(120, 0)
		for s.price, s.draftPrice = 1.3, 0.1; !s.Idle(); s.turn() { // every length loses
			if s.totals.OutputTokens < 3 {
				s.clock = s.clock.Add(delay)
			}
		}
		return s.totals.Drafts
	}
	const inFlight = 3 // the drafts that are under way before the first is timed
	if got, usual := drafts(20*time.Second), drafts(0); got > usual+inFlight {
		t.Errorf("%d drafts were verified, and %d without the delay", got, usual)
	}
}
