package sched

import (
	"slices"

	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/engine/internal/protocol"
	"github.com/shunt/shunt/ops"
)

// The model's own drafter proposes at the end of a step, on the ranks, and the next step takes the draft from there. So the leader
// plans that step knowing neither the draft, nor how much of the last one was right:
//
//	Forward n+1   starts a chunk where no accepted token would put it, with pages for all of them. The rank moves it on
//	commit n      brings the accepted tokens, and the draft that step n+1 has
//	Sample n+1    has the true positions, and masks and penalties for that draft

const (
	// probeEvery is the steps between two drafts of one token that no step verifies, while drafts do not pay.
	probeEvery = 16
	// retimeEvery is the steps after which a plain one is timed again, while they do.
	retimeEvery = 128
)

// proposer chooses one length of draft for all sequences.
type proposer struct {
	tally       tally
	steps       int  // that read no prompt
	probing     bool // the last draft is not to be verified
	timedLength int  // of the draft that the last committed step made
}

// tally counts, for each depth in a draft, the tokens that came to be compared with the true ones, and those that were right.
type tally [ops.MaxDraft]struct{ tried, right float64 }

// absorb adds a step's counts. Older ones fade, so that a length which once lost is tried again.
func (t *tally) absorb(batches []batch) {
	const memory = 128 // in steps
	for depth := range t {
		sum := &t[depth]
		sum.tried, sum.right = sum.tried*(1-1.0/memory), sum.right*(1-1.0/memory)
		for i := range batches {
			sum.tried, sum.right = sum.tried+batches[i].tally[depth].tried, sum.right+batches[i].tally[depth].right
		}
	}
}

// bestLength returns the length that promises the most tokens a second, or 0 if none beats a plain step.
func (sp *speculator) bestLength(decodes, most int) (best int) {
	const presumed = 0.7 // the odds of a first token, until some are known. A later one has those of the one before
	odds, chance, tokens, bestGain := presumed, 1.0, 1.0, leastGain
	for depth, t := range sp.tally[:most] {
		odds = (t.right + odds) / (t.tried + 1)
		chance *= odds
		tokens += chance
		if gain := tokens / sp.costs.estimate(decodes, (depth+1)*decodes); gain > bestGain {
			best, bestGain = depth+1, gain
		}
	}
	return best
}

// chooseLength returns how many tokens a step drafts for each sequence.
func (s *Scheduler) chooseLength(st *Step) (length int) {
	sp, p, decodes, most := s.speculator, s.plan, 0, s.plan.DraftTokens
	for i := range st.batches {
		b := &st.batches[i]
		if n := len(b.chunks); n > 0 {
			decodes, most = decodes+n, min(most, min(p.DraftSlots, b.budget)/n)
			if n*p.DraftBlock > p.StepTokens {
				most = 0
			}
		}
		for j := 0; sp.probing && j < len(b.chunks); j++ {
			b.chunks[j].proposed = 0
		}
	}
	sp.steps, sp.probing = sp.steps+1, false
	switch {
	case decodes == 0 || most <= 0:
		return 0
	case s.config.FixedLength:
		return most
	case !sp.costs.knows(decodes) || sp.steps%retimeEvery < 2: // the first of the two still verifies
		return 0
	}
	length = sp.bestLength(decodes, most)
	if sp.probing = length == 0 && sp.steps%probeEvery == probeEvery/2; sp.probing {
		return 1
	}
	return length
}

// reserveProposals gets pages for the positions that the drafter passes on its way. A sequence that lacks them gets no draft.
func (b *batch) reserveProposals(p *plan.Plan, length int) {
	ahead := max(length-1, p.DraftBlock)
	for i := 0; length > 0 && i < len(b.chunks); i++ {
		c := &b.chunks[i]
		if seq := c.seq; seq.takesDrafts() && seq.computed+seq.kv.Drafts+ahead <= p.Context && seq.reserve(ahead) == ahead {
			c.proposes, c.ahead = true, ahead
		}
	}
}

// planDrafting completes a batch's second message, whose rows are final.
func (b *batch) planDrafting(length, vocab int) {
	d, rows := &b.sample.Drafting, b.rows
	d.Length = length
	for i, c := range b.chunks {
		seq, next := c.seq, ^b.forward.Chunks[i].Slot
		if !c.samples {
			next = seq.tokens[b.forward.Chunks[i].Start+len(b.forward.Chunks[i].Tokens)]
		}
		d.Next = append(d.Next, next)

		own := 0
		for own < len(rows) && rows[own].seq == seq {
			own++
		}
		if c.proposes && own > 0 {
			params := seq.samplingParams(vocab)
			params.Key, params.Penalized, params.Biased = seq.Sampling.Seed, false, false
			d.Proposals = append(d.Proposals, protocol.Proposal{Chunk: int32(i), Position: int32(rows[0].position), Rows: int32(own), Params: params})
			seq.proposed = length
		}
		rows = rows[own:]
	}
}

// tallyGuess compares a sequence's draft with the tokens that came, whether the step verified it or not.
func (b *batch) tallyGuess(seq *Sequence, sampled []protocol.Token, forcedRate *float64) {
	for depth, token := range seq.guess.tokens[:min(len(seq.guess.tokens), len(sampled))] {
		right := token == sampled[depth].ID
		if forcedRate != nil {
			right = seq.forcesRight(len(seq.tokens)+depth, *forcedRate)
		}
		b.tally[depth].tried++
		if right {
			b.tally[depth].right++
		}
	}
}

// takeProposals gives the sequences of a committed batch their new drafts.
func (b *batch) takeProposals(drafts []int32, vocab int) {
	d := &b.sample.Drafting
	for _, r := range b.rows {
		r.seq.guess.tokens = nil
	}
	for i, p := range d.Proposals {
		seq := b.chunks[p.Chunk].seq
		seq.guess.tokens = slices.Clip(seq.plausible(drafts[i*d.Length:][:d.Length], vocab))
	}
}
