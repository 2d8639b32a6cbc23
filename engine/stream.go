package engine

import (
	"context"
	"io"
	"sync"
)

// stream is a Stream that the leader fills without ever blocking.
type stream struct {
	ctx     context.Context //nolint:containedctx // a stream lives as long as its request
	unwatch func() bool     // ends the watch on ctx
	ready   chan struct{}

	mu      sync.Mutex
	pending Event
	unread  bool  // pending holds output
	err     error // what follows the last event
}

func (s *stream) push(e Event, err error) {
	s.mu.Lock()
	woken := s.unread // the push that left that output has woken the reader, who will find this too
	switch {
	case err != nil:
		s.err = err
	case !s.unread:
		s.pending, s.unread = e, true
	default:
		s.pending.Tokens, s.pending.Finish = append(s.pending.Tokens, e.Tokens...), e.Finish
		s.pending.Experts = append(s.pending.Experts, e.Experts...)
	}
	if e.Finish != "" {
		s.err = io.EOF
	}
	s.mu.Unlock()
	if woken {
		return
	}
	select {
	case s.ready <- struct{}{}:
	default:
	}
}

func (s *stream) Next() (Event, error) {
	for {
		s.mu.Lock()
		e, unread, err := s.pending, s.unread, s.err
		s.pending, s.unread = Event{}, false
		s.mu.Unlock()
		switch {
		case unread:
			return e, nil
		case err != nil:
			return Event{}, err
		}
		select {
		case <-s.ready:
		case <-s.ctx.Done():
			return Event{}, s.ctx.Err()
		}
	}
}
