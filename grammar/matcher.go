package grammar

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
)

// Grammar is an expression compiled for a vocabulary, with the masks that its matchers have needed so far.
// It is safe for concurrent use.
type Grammar struct {
	vocabulary *Vocabulary
	start      *stack
	size       int          // of the expression, in bytes
	memory     atomic.Int64 // the automaton's, for the vocabulary to read without waiting

	// hopeless is where a mask last took too much work. The other choices of a request often stand there too.
	hopeless atomic.Pointer[stack]

	mu        sync.Mutex
	automaton *automaton
	found     []int32 // scratch for walks
}

// use calls f with the index of a stack's state, under the lock and the limits on work and memory.
func (g *Grammar) use(s *stack, f func(a *automaton, index int32)) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	a := g.automaton
	a.work = 0
	if index := a.index(s); index != dead {
		f(a, index)
	}
	if a.exhausted() || a.memory > maxGrammarMemory {
		a.reset()
	}
	g.memory.Store(int64(a.memory + 4*cap(g.found)))
	if a.exhausted() {
		return errTooComplex
	}
	return nil
}

// Matcher returns a matcher at the start of an output.
//
// The stop tokens are those that end the request. They are allowed where the output is complete and nowhere else,
// whatever text they have; one that is special is also allowed where the expression ends with it. With no stop
// token, nothing is allowed once the output can go no further, so pass the model's even under ignore_eos.
func (g *Grammar) Matcher(stopTokens []int32) *Matcher {
	return &Matcher{grammar: g, stack: g.start, stops: slices.Clone(stopTokens)}
}

// Matcher follows one output through a grammar, and meets engine.Constraint. One goroutine at a time may use it.
type Matcher struct {
	grammar *Grammar
	stack   *stack
	stops   []int32
	err     error
}

// Mask overwrites mask with the tokens that may come next: bit id%32 of word id/32. It may have any length; ids
// that the tokenizer lacks are never allowed.
//
// If an expression is so ambiguous that one mask would hold up other requests, Mask allows nothing, and Err says why.
func (m *Matcher) Mask(mask []uint32) {
	if m.grammar.hopeless.Load() == m.stack {
		m.err = errTooComplex
	}
	if m.err == nil {
		m.err = m.grammar.use(m.stack, func(a *automaton, index int32) {
			st := a.states[index]
			if st.mask == nil {
				st.mask = m.grammar.allowed(index)
			}
			st.mask.write(mask)
			for _, id := range m.stops {
				if m.mayStop(a, index, id) {
					setBit(mask, id)
				} else {
					clearBit(mask, id)
				}
			}
		})
	}
	if m.err != nil {
		m.grammar.hopeless.Store(m.stack)
		clear(mask)
	}
}

func (m *Matcher) mayStop(a *automaton, index, token int32) bool {
	if !a.states[index].final && m.grammar.vocabulary.special(token) {
		index = a.stepToken(index, token)
	}
	return index != dead && a.states[index].final
}

// Accept moves past a token. If Mask would not allow it, Accept returns an error and stays where it was.
// After a stop token, only stop tokens are allowed.
func (m *Matcher) Accept(token int32) error {
	if m.err != nil {
		return m.err
	}
	var next *stack
	v := m.grammar.vocabulary
	m.err = m.grammar.use(m.stack, func(a *automaton, index int32) {
		switch {
		case slices.Contains(m.stops, token):
			if m.mayStop(a, index, token) {
				next = a.end
			}
			return
		case v.special(token):
			index = a.stepToken(index, token)
		case token < 0 || int(token) >= len(v.spellings) || len(v.spellings[token]) == 0:
			return
		default:
			for _, b := range v.spellings[token] {
				if index = a.step(index, b); index == dead {
					return
				}
			}
		}
		if index != dead {
			next = a.states[index].stack
		}
	})
	if m.err != nil {
		return m.err
	}
	if next == nil {
		return fmt.Errorf("token %d is %w", token, errNotAllowed)
	}
	m.stack = next
	return nil
}

var errNotAllowed = errors.New("not allowed here by the constraint")

// Err returns why the matcher has given up and allows nothing, or nil.
func (m *Matcher) Err() error { return m.err }
