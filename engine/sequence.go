package engine

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/shunt/shunt/ops"
)

// sequence is a request inside the scheduler. All that a rank knows of it can be rebuilt from its tokens.
type sequence struct {
	Request
	stream  *stream
	arrival uint64

	tokens  []int32     // the prompt, then the output that has arrived
	drawing int         // tokens that planned steps will add
	keys    []prefixKey // of its first full pages
	scored  int         // prompt positions whose next token a planned step scores
	scores  []Token     // those that have arrived
	cached  int         // the prompt tokens that its first admission found in the cache
	started bool
	ended   bool
	guess   guess
	routing routing

	residence // zero while it waits
}

// residence is a running sequence's place on a rank.
type residence struct {
	group  *group
	seat   int32
	pages  []int32
	recent recent

	computed    int  // positions in the cache once all planned steps have run
	sentPages   int  // pages that the rank knows of
	published   int  // pages offered to the pool for reuse
	routedPages int  // pages that have been given their routing
	seated      bool // the rank has its biases and token counts
}

func newSequence(r Request, context int) *sequence {
	r.MaxTokens = min(r.MaxTokens, context-len(r.Prompt))
	s := &sequence{Request: r, tokens: slices.Clone(r.Prompt)}
	s.Prompt = s.tokens[:len(r.Prompt):len(r.Prompt)]
	if !r.PromptLogprobs {
		s.scored = len(r.Prompt) - 1
	}
	return s
}

func byPrecedence(a, b *sequence) int {
	return cmp.Or(cmp.Compare(a.Priority, b.Priority), cmp.Compare(a.arrival, b.arrival))
}

func (s *sequence) output() []int32 { return s.tokens[len(s.Prompt):] }

// length counts the tokens that are still being drawn, too.
func (s *sequence) length() int { return len(s.tokens) + s.drawing }

// backlog returns the tokens that have yet to go through the model. A sequence's last token never does.
func (s *sequence) backlog() int {
	if s.drawing > 0 && s.length() >= len(s.Prompt)+s.MaxTokens {
		return 0
	}
	return s.length() - s.computed
}

func (s *sequence) scoring() bool { return s.scored < len(s.Prompt)-1 }

// prefix returns the keys of the full pages among the first n tokens.
func (s *sequence) prefix(n int) []prefixKey {
	for i := len(s.keys); i < n/ops.PageSize; i++ {
		var parent prefixKey
		if i > 0 {
			parent = s.keys[i-1]
		} else {
			parent = sha256.Sum256([]byte("salt:" + s.CacheSalt))
		}
		s.keys = append(s.keys, sha256.Sum256(append(parent[:], ops.Bytes(s.tokens[i*ops.PageSize:][:ops.PageSize])...)))
	}
	return s.keys[:n/ops.PageSize]
}

// reusable returns the keys of the pages that the cache may supply: none with a position whose logits are needed.
func (s *sequence) reusable() []prefixKey {
	if s.scoring() {
		return s.prefix(s.scored)
	}
	return s.prefix(len(s.tokens) - 1)
}

// publish offers the full pages among the first n positions for reuse. A page counts once a step that fills it is
// planned, since steps run in order, and attention writes a chunk's keys before it reads any.
func (s *sequence) publish(n int) {
	g := s.group
	if g.recurrent {
		return // pages are of no use without the state that followed them
	}
	keys := s.prefix(min(n, len(s.tokens)))
	for ; s.published < len(keys); s.published++ {
		g.pool.publish(s.pages[s.published], keys[s.published])
		if i := s.published - s.recent.first; g.window > 0 && i >= 0 {
			g.windowPool.publish(s.recent.pages[i], keys[s.published])
		}
	}
}

// accept reports whether the sequence has come to a drafted row's token, and then readies it for that row's draw.
func (s *sequence) accept(r row) bool {
	if len(s.tokens) != r.position+1 || s.tokens[r.position] != r.draft[len(r.draft)-1] {
		return false
	}
	if !s.group.recurrent { // a draft leaves no trace in a state, so it must go through the model again
		s.computed++
	}
	s.drawing, s.seated = 1, false // the draw was counted in a borrowed seat
	return true
}

// end gives up the sequence's place on a rank, if it has one.
func (s *sequence) end() {
	if s.group != nil {
		s.group.evict(s)
	}
	s.ended = true
}

// extend adds one drawn token, and returns the event that reports it.
func (s *sequence) extend(drawn []Token) (Event, error) {
	t, e := drawn[0], Event{Prompt: s.scores, CachedTokens: s.cached, Experts: s.report()}
	s.scores = nil
	s.drawing--
	if s.MaxTokens == 0 {
		e.Finish = FinishLength
		return e, nil
	}
	s.guess.compare(t.ID)
	s.tokens, e.Tokens = append(s.tokens, t.ID), drawn
	switch {
	case slices.Contains(s.StopTokens, t.ID):
		e.Finish = FinishStop
	case len(s.output()) == s.MaxTokens:
		e.Finish = FinishLength
	case s.Constraint != nil:
		if err := s.Constraint.Accept(t.ID); err != nil {
			return Event{}, fmt.Errorf("constraining the output: %w", err)
		}
	}
	return e, nil
}
