// Package engine runs requests through a model on one or more ranks, with continuous batching, a paged cache,
// chunked prefill, prefix reuse and preemption.
//
// One goroutine, the leader, owns the scheduler and decides every step. Ranks only compute. The leader stays
// one step ahead of them: it queues a forward pass before it has seen the tokens of the last, so a GPU does
// not wait for the host.
package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/shunt/shunt/ops"
)

// The errors of Submit, besides a *RequestError.
var (
	ErrClosed    = errors.New("the engine has stopped")
	ErrQueueFull = errors.New("too many requests are waiting")
)

// Engine serves one model. It is safe for concurrent use.
type Engine struct {
	limits   Limits
	capacity int // running and waiting requests together
	workers  []worker
	wake     chan struct{}
	stopping chan struct{} // closed when cause is set
	done     chan struct{}
	closeErr error

	mu            sync.Mutex
	cause         error
	failure       error // what cause wraps besides ErrClosed
	echo          *time.Timer
	arrived, left []*sequence // since the leader last looked
	requests      int
	stats         Stats
}

// Stats is a snapshot of an engine's load, and its totals since it started.
type Stats struct {
	Waiting, Running int
	CacheUsage       float64 // the share of pages that running sequences hold

	PromptTokens int64
	CachedTokens int64 // those of the prompt tokens that were found in the cache
	OutputTokens int64
	Preemptions  int64
}

// Submit queues a request. When ctx ends, the request gives up its place within a step.
func (e *Engine) Submit(ctx context.Context, r Request) (Stream, error) {
	if err := e.limits.Check(r); err != nil {
		return nil, err
	}
	r.StopTokens, r.Sampling.LogitBias = slices.Clone(r.StopTokens), maps.Clone(r.Sampling.LogitBias)
	seq := newSequence(r, e.limits.MaxModelLen)
	seq.stream = &stream{ctx: ctx, ready: make(chan struct{}, 1)}

	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.cause != nil:
		return nil, e.cause
	case e.requests >= e.capacity:
		return nil, ErrQueueFull
	}
	e.requests++
	e.post(&e.arrived, seq)
	seq.stream.unwatch = context.AfterFunc(ctx, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.post(&e.left, seq)
	})
	return seq.stream, nil
}

func (e *Engine) post(list *[]*sequence, seq *sequence) {
	*list = append(*list, seq)
	select {
	case e.wake <- struct{}{}:
	default:
	}
}

// Limits returns what the engine accepts.
func (e *Engine) Limits() Limits { return e.limits }

// Stats returns the engine's state after its last step.
func (e *Engine) Stats() Stats {
	e.mu.Lock()
	defer e.mu.Unlock()
	stats := e.stats
	stats.Waiting = max(0, e.requests-stats.Running)
	return stats
}

// Done is closed when the engine has stopped, through Close or a failure, and has freed its back ends or ended its workers.
func (e *Engine) Done() <-chan struct{} { return e.done }

// Err returns nil while the engine runs. Then it returns ErrClosed, wrapped together with the failure if
// there was one. Unfinished streams end with the same error.
func (e *Engine) Err() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.cause
}

// Close stops the engine without finishing its requests, and closes the back ends or the workers.
func (e *Engine) Close() error {
	e.stop(nil)
	<-e.done
	return e.closeErr
}

// echoPatience is how long a peer's failure may take to be reported, once its echo has been.
const echoPatience = 2 * time.Second

// fail takes a rank's error. One that only echoes a peer's failure stands in for the cause if that never comes.
func (e *Engine) fail(err error) {
	if !errors.Is(err, ops.ErrPeerFailed) {
		e.stop(err)
		return
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.cause == nil && e.echo == nil {
		e.echo = time.AfterFunc(echoPatience, func() { e.stop(err) })
	}
}

// stop ends the engine, after a failure or none. The first stands: the ranks that it aborts fail too, which explains nothing.
func (e *Engine) stop(failure error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.cause != nil {
		return
	}
	if e.cause, e.failure = ErrClosed, failure; failure != nil {
		e.cause = fmt.Errorf("%w: %w", ErrClosed, failure)
	}
	if e.echo != nil {
		e.echo.Stop()
	}
	close(e.stopping)
	for _, w := range e.workers {
		w.abort(cmp.Or(failure, ErrClosed))
	}
}

// dismiss follows stop, and frees the ranks.
func (e *Engine) dismiss() (err error) {
	for _, w := range e.workers {
		w.stop()
	}
	for _, w := range e.workers {
		err = errors.Join(err, w.free())
	}
	return err
}
