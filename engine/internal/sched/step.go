package sched

import (
	"errors"
	"fmt"
	"slices"

	"github.com/shunt/shunt/engine/internal/protocol"
)

// Step is one forward pass of all attention groups, and the sampling after it.
type Step struct {
	Info    StepInfo
	batches []batch // one for each group

	extra  int  // as in batch
	length int  // of the drafts that it proposes
	admits bool // it begins a sequence
}

// StepInfo has the fields of engine.StepInfo that the scheduler knows. The commit sets the second line.
type StepInfo struct {
	Decodes, PrefillTokens, ContextTokens         int
	ExpertsTouched, DraftedTokens, AcceptedTokens int
}

// Forward returns an attention group's first message.
func (st *Step) Forward(group int) protocol.Forward { return st.batches[group].forward }

// Sample returns an attention group's second message. It is ready when Ranks.Sample is called.
func (st *Step) Sample(group int) protocol.Sample { return st.batches[group].sample }

// Tokens returns how many each attention group takes through the model.
func (st *Step) Tokens() []int {
	tokens := make([]int, len(st.batches))
	for i := range st.batches {
		tokens[i] = st.batches[i].tokens
	}
	return tokens
}

// HasOutput reports whether a committed step gave any sequence an event.
func (st *Step) HasOutput() bool {
	return slices.ContainsFunc(st.batches, func(b batch) bool { return len(b.outputs) > 0 })
}

// finish adds up the batches, and tells each group the largest token count. It returns nil if the ranks would have nothing to do.
func (st *Step) finish() *Step {
	most := 0
	for i := range st.batches {
		b := &st.batches[i]
		b.forward.Copies = b.group.cache.EndStep()
		most, st.extra = max(most, b.tokens, min(1, len(b.forward.Copies))), st.extra+b.extra
		st.Info.Decodes += b.info.Decodes
		st.Info.PrefillTokens += b.info.PrefillTokens
		st.Info.ContextTokens += b.info.ContextTokens
	}
	if most == 0 {
		return nil
	}
	for i := range st.batches {
		b := &st.batches[i]
		b.forward.GroupTokens, b.swaps = most, b.group.cache.Swaps()
	}
	return st
}

// Merge checks every rank's result of the step, and makes one of each attention group's. With an error it returns the rank at fault.
func (st *Step) Merge(results []protocol.Result) (merged []protocol.Result, rank int, err error) {
	size := len(results) / len(st.batches)
	for group := range st.batches {
		b, members := &st.batches[group], results[group*size:][:size]
		sum := protocol.Result{Tokens: members[0].Tokens, Drafts: members[0].Drafts}
		for member, r := range members {
			if err := b.checkResult(r, sum, countRouted(b.traces, member, size)); err != nil {
				return nil, group*size + member, err
			}
			sum.ExpertsTouched += r.ExpertsTouched
			sum.Saturated = append(sum.Saturated, r.Saturated...)
		}
		sum.Routing = interleave(b.traces, members)
		merged = append(merged, sum)
	}
	return merged, 0, nil
}

// checkResult checks a result's sizes and tokens. Every rank of an attention group samples from the same logits, and goes on
// from its own tokens, so each must get the first rank's.
func (b *batch) checkResult(r, first protocol.Result, routed int) error {
	if drafted := len(b.sample.Drafting.Proposals) * b.sample.Drafting.Length; len(r.Drafts) != drafted {
		return fmt.Errorf("it answered %d drafted tokens of %d", len(r.Drafts), drafted)
	} else if !slices.Equal(r.Drafts, first.Drafts) {
		return errors.New("it drafted other tokens than the first rank of its attention group, from the same logits")
	} else if rows := len(b.rows); len(r.Tokens) != rows {
		return fmt.Errorf("it answered %d rows of %d", len(r.Tokens), rows)
	} else if len(r.Routing) != routed {
		return fmt.Errorf("it answered %d routed experts of %d", len(r.Routing), routed)
	}
	for i := range first.Tokens {
		if ours, theirs := r.Tokens[i].ID, first.Tokens[i].ID; ours != theirs {
			return fmt.Errorf("it sampled token %d, and the first rank of its attention group %d from the same logits", ours, theirs)
		}
	}
	return nil
}
