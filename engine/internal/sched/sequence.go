package sched

import (
	"slices"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/engine/internal/protocol"
)

// Sequence is a request inside the scheduler. All that a rank knows of it can be rebuilt from its tokens.
type Sequence struct {
	Request
	sink    Sink
	arrival uint64
	place   uint64 // its arrival, or that of another of its tenant with which it has changed places

	tokens    []int32          // the prompt, then the output that has been committed
	pending   int              // tokens that planned steps will add
	scored    int              // prompt positions whose next token a planned step scores
	scores    []protocol.Token // those that have arrived
	cached    int              // the prompt tokens that its first admission found in the KV cache
	fromTiers TierHits         // of those
	started   bool
	ended     bool
	saturated bool // it holds a token that did not fit in an FP8 cache, and has ended

	residence // zero while it waits
	kv        kvcache.Seq
	routing   routing
	guess     guess
	masks     masks
}

// residence is a running sequence's place in an attention group.
type residence struct {
	group     *group
	slot      int32
	stateSent bool // the sampler has its biases and token counts in that slot
	computed  int  // positions in the KV cache once all planned steps have run, if those accept no draft
	proposed  int  // the tokens that the model's drafter has for its next step
}

// NewSequence takes a request whose prompt fits the context. It copies the prompt.
func NewSequence(r Request, context int, sink Sink) *Sequence {
	r.MaxTokens = min(r.MaxTokens, context-len(r.Prompt))
	s := &Sequence{Request: r, sink: sink, tokens: slices.Clone(r.Prompt)}
	s.kv = kvcache.Seq{
		Tenant: r.Tenant, Salt: r.CacheSalt, PromptTokens: len(r.Prompt), StableTokens: r.StableTokens, MostTokens: len(r.Prompt) + r.MaxTokens,
	}
	s.Prompt, s.routing.width = s.tokens[:len(r.Prompt):len(r.Prompt)], r.RoutedExperts
	if !r.PromptLogprobs {
		s.scored = len(r.Prompt) - 1
	}
	return s
}

func (s *Sequence) output() []int32 { return s.tokens[len(s.Prompt):] }

// length counts the tokens that are still being sampled, too.
func (s *Sequence) length() int { return len(s.tokens) + s.pending }

// backlog returns the tokens that have yet to go through the model. A sequence's last token never does.
func (s *Sequence) backlog() int {
	if s.pending > 0 && s.length() >= len(s.Prompt)+s.MaxTokens {
		return 0
	}
	return s.length() - s.computed
}

// scoring reports whether some of the prompt's logprobs have yet to be planned.
func (s *Sequence) scoring() bool { return s.scored < len(s.Prompt)-1 }

// reusable returns the tokens that the KV cache may supply: none whose logits are needed.
func (s *Sequence) reusable() []int32 {
	if s.scoring() {
		return s.tokens[:s.scored]
	}
	return s.tokens[:len(s.tokens)-1]
}

// publish offers the first n positions for reuse, as far as their tokens are known.
func (s *Sequence) publish(n int) { s.group.cache.Publish(&s.kv, s.tokens[:min(n, len(s.tokens))]) }

// end gives up the sequence's place in a group, if it has one.
func (s *Sequence) end() {
	if s.group != nil {
		s.group.evict(s)
	}
	s.ended = true
}

// forget takes a sequence back to its last commit, for a group that is lost. Its samples depend on the seed and the position,
// its penalties on its tokens, and its constraint is given only committed tokens, so it goes on as it would have.
func (s *Sequence) forget() {
	s.residence, s.pending = residence{}, 0
	s.kv.Forget()
	if s.PromptLogprobs && len(s.output()) == 0 {
		s.scored = len(s.scores)
	}
}

// extend adds one sampled token, and returns the event that reports it.
func (s *Sequence) extend(sampled []protocol.Token) Event {
	id, e := sampled[0].ID, Event{Prompt: s.scores, CachedTokens: s.cached, FromTiers: s.fromTiers, Experts: s.reportRouting()}
	s.scores = nil
	s.pending--
	if s.MaxTokens == 0 {
		e.Finish = FinishLength
		return e
	}
	s.guess.compare(id)
	s.tokens, e.Tokens = append(s.tokens, id), sampled
	switch {
	case slices.Contains(s.StopTokens, id):
		e.Finish = FinishStop
	case len(s.output()) == s.MaxTokens:
		e.Finish = FinishLength
	}
	return e
}
