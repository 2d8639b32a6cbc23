// Package engine runs requests through a model on one or more ranks, with continuous batching, a paged KV cache,
// chunked prefill, prefix caching and preemption. It takes tokens and gives tokens.
//
// One goroutine, the leader, decides every step. Ranks only compute. The leader stays one step ahead of them: it queues a
// forward pass before it has seen the tokens of the last, so a GPU does not wait for the CPU. If ranks are processes, the
// leader replaces them all when one fails, and computes its sequences again from their tokens.
//
// This package has the API and the leader. The rest is in its internal packages:
//
//	sched       what runs in a step
//	kvcache     which pages and states belong to which sequence
//	tier        the cache's bytes in host memory and on disk
//	transfer    the cache's way to and from other servers
//	keeper      the leader's orders to each node's tiers
//	kvevents    what routers are told of the cache
//	plan        how the model and its KV cache fit the memory
//	runner      one rank: its inputs, programs and results
//	protocol    what the leader and the ranks say to each other
//	supervisor  starting ranks, their failures, and recovery
//	eplb        when experts move
//	overlap     which steps run in two halves
package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/shunt/shunt/engine/internal/sched"
	"github.com/shunt/shunt/engine/internal/supervisor"
	"github.com/shunt/shunt/engine/internal/transfer"
)

// The errors of Submit, besides a *RequestError.
var (
	ErrClosed    = supervisor.ErrClosed
	ErrQueueFull = errors.New("too many requests are waiting")
)

// ErrNoTokenLeft ends a stream whose AllowedTokens, BadWords and Constraint together allow nothing.
var ErrNoTokenLeft = sched.ErrNoTokenLeft

// ErrSaturated ends a stream that has a token whose key or value did not fit in an FP8 KV cache.
var ErrSaturated = sched.ErrSaturated

// Engine serves one model. It is safe for concurrent use.
type Engine struct {
	limits   Limits
	peer     *transfer.Peer // nil without Config.KVTransfer
	log      *slog.Logger
	wake     chan struct{}
	life     context.Context //nolint:containedctx // its cause is Err
	end      context.CancelCauseFunc
	freed    chan struct{}
	closeErr error

	mu            sync.Mutex
	arrived, left []*sched.Sequence // since the leader last looked
	errands       []func(*leader)   // likewise
	requests      int
	status        Status
}

// Stats is a snapshot of an engine's load, and its totals since it started.
type Stats struct {
	Waiting, Running int
	CacheUsage       float64 // the share of pages that running sequences hold

	PromptTokens     int64
	CachedTokens     int64 // those of the prompt tokens that were found in the cache, in any tier
	HostCachedTokens int64 // those of them that only host memory had
	DiskCachedTokens int64 // and those that only the disk had
	OutputTokens     int64
	Preemptions      int64
	Drafts           int64 // that a step has verified
	DraftedTokens    int64 // their tokens
	AcceptedTokens   int64 // those of them that were right
}

// Submit queues a request. When ctx ends, the request gives up its place within a step.
func (e *Engine) Submit(ctx context.Context, r Request) (Stream, error) {
	if err := e.limits.Check(r); err != nil {
		return nil, err
	}
	s := &stream{ctx: ctx, ready: make(chan struct{}, 1), submitted: time.Now()}
	seq := sched.NewSequence(e.forScheduler(r), e.limits.MaxModelLen, s)

	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.Err() != nil:
		return nil, e.Err()
	case e.requests >= e.limits.MaxRequests:
		return nil, ErrQueueFull
	}
	e.requests++
	e.post(&e.arrived, seq)
	s.unwatch = context.AfterFunc(ctx, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.post(&e.left, seq)
	})
	return s, nil
}

// forScheduler copies what the caller might change later, but for the prompt, which the sequence copies.
func (e *Engine) forScheduler(r Request) sched.Request {
	own := sched.Request{
		Prompt: r.Prompt, Sampling: sched.Sampling(r.Sampling), MaxTokens: r.MaxTokens, MinTokens: r.MinTokens,
		StopTokens: slices.Clone(r.StopTokens), Constraint: r.Constraint, Priority: r.Priority, Tenant: r.Tenant, CacheSalt: r.CacheSalt,
		Logprobs: r.Logprobs, PromptLogprobs: r.PromptLogprobs, TopLogprobs: r.TopLogprobs,
		StableTokens: min(max(r.StableTokens, 0), len(r.Prompt)-1),
	}
	own.Bans = sched.NewBans(r.AllowedTokens, r.BadWords, e.limits.Vocab, cmp.Or(e.limits.TextVocab, e.limits.Vocab))
	own.Sampling.LogitBias = maps.Clone(r.Sampling.LogitBias)
	if r.RoutedExperts {
		own.RoutedExperts = e.limits.SparseLayers * e.limits.TopK
	}
	return own
}

// post adds a sequence to one of the leader's lists, and wakes it. It needs the lock.
func (e *Engine) post(list *[]*sched.Sequence, seq *sched.Sequence) {
	*list = append(*list, seq)
	e.wakeLeader()
}

func (e *Engine) wakeLeader() {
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
	stats := e.status.Stats
	stats.Waiting = max(0, e.requests-stats.Running)
	return stats
}

// Done is closed when the engine has stopped, through Close or a failure from which it cannot recover.
func (e *Engine) Done() <-chan struct{} { return e.life.Done() }

// Err returns nil while the engine runs. Then it returns ErrClosed, wrapped together with the failure if
// there was one. Unfinished streams end with the same error.
func (e *Engine) Err() error { return context.Cause(e.life) }

// Close stops the engine without finishing its requests, and closes the back ends or the workers.
func (e *Engine) Close() error {
	e.end(ErrClosed)
	<-e.freed
	return e.closeErr
}

// fail stops the engine, unless it has stopped.
func (e *Engine) fail(cause error) { e.end(fmt.Errorf("%w: %w", ErrClosed, cause)) }
