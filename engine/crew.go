package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// crew is the ranks of one group, from their start until one fails. Nothing of it is used again: the next has new
// processes, windows and caches.
type crew struct {
	layout  *layout
	shape   string // its places and domains
	onGPUs  bool
	workers []worker
	members []member // by rank; the leader's goroutine fills in the device and the transport

	// The first cause stands. The ranks that it aborts fail too, which explains nothing.
	life  context.Context //nolint:containedctx // it ends with the engine's, or sooner
	end   context.CancelCauseFunc
	echo  sync.Once
	phase atomic.Value // what the leader has asked of the ranks

	ready  time.Time // zero unless all ranks were
	proven bool      // it has given a token, or answered a probe

	timeout time.Duration
	tick    <-chan time.Time
}

// The phases, besides those of an exchange.
const (
	phaseJoining = "joining"
	phaseLoading = "loading"
	phaseIdle    = "idle"
	phasePrefill = "prefill"
	phaseDecode  = "decode"
)

func newCrew(ctx context.Context) *crew {
	c := &crew{}
	c.life, c.end = context.WithCancelCause(ctx)
	c.phase.Store(phaseJoining)
	return c
}

func (c *crew) err() error { return context.Cause(c.life) }

// fault is a rank's failure.
type fault struct {
	rank        int
	host, phase string
	cause       error
}

func (f *fault) Error() string {
	if f.host == "" {
		return fmt.Sprintf("rank %d (%s): %v", f.rank, f.phase, f.cause)
	}
	return fmt.Sprintf("rank %d on %s (%s): %v", f.rank, f.host, f.phase, f.cause)
}

func (f *fault) Unwrap() error { return f.cause }

// echoPatience is how long a peer's failure may take to be reported, once its echo has been.
const echoPatience = 400 * time.Millisecond

// fail takes a rank's error, from any goroutine. One that only echoes a peer's failure stands in for the cause if that never comes.
func (c *crew) fail(rank int, err error) {
	report := describe(err)
	if report.Late && uint(report.Peer) < uint(len(c.members)) {
		rank, err = report.Peer, fmt.Errorf("rank %d waited for %w", rank, err)
	}
	phase, _ := c.phase.Load().(string)
	f := &fault{rank, c.members[rank].Host, cmp.Or(report.Phase, phase), err}
	if !report.Echo {
		c.end(f)
		return
	}
	c.echo.Do(func() { time.AfterFunc(echoPatience, func() { c.end(f) }) })
}

// post gives a message to every rank of a team.
func (c *crew) post(team int, message any) {
	size := c.layout.teamSize()
	for _, w := range c.workers[team*size:][:size] {
		w.post(message)
	}
}

// ticks is how many make up the timeout. They are counted, so that a job which was suspended as a whole carries on.
const ticks = 8

// begin takes a crew whose ranks are all ready.
func (c *crew) begin(timeout time.Duration) {
	c.ready, c.timeout, c.tick = time.Now(), timeout, time.Tick(timeout/ticks+1)
	c.phase.Store(phaseIdle)
}

// longestStep returns how many timeouts a step may last. GPUs that wait for nobody have one. A CPU may be merely slow, and
// ranks that exchange have a deadline for each wait, which names the rank at fault.
func (c *crew) longestStep() int {
	if c.onGPUs && !c.layout.exchanges() {
		return 1
	}
	return max(10, int(10*time.Minute/c.timeout))
}

// await returns each rank's result of a step, or nil if the crew has ended. Ranks that exchange end a step together, so
// one that is late with its result has frozen after the last exchange, where no peer waits for it.
func (c *crew) await() []result {
	results := make([]result, len(c.workers))
	for rank, waited, behind := 0, 0, 0; rank < len(results); {
		select {
		case results[rank] = <-c.workers[rank].answers():
			rank++
		case <-c.life.Done():
			return nil
		case <-c.tick:
			together := c.layout.spreads() || c.layout.exchanges() && c.layout.teams() == 1
			if together && (rank > 0 || slices.ContainsFunc(c.workers[1:], func(w worker) bool { return len(w.answers()) > 0 })) {
				behind++
			}
			if waited++; behind > ticks {
				c.fail(rank, failure{Text: fmt.Sprintf("no tokens %v after another rank's", c.timeout), Phase: "sampling"})
			} else if n := c.longestStep(); waited > n*ticks {
				c.fail(rank, fmt.Errorf("its step has not ended in %v; if steps can take so long, raise --ep-timeout", time.Duration(n)*c.timeout))
			}
		}
	}
	return results
}

// probe runs a step without tokens, so that a broken link or a frozen GPU is found while no request waits.
func (c *crew) probe() {
	for _, w := range c.workers {
		w.post(forward{groupTokens: 1})
		w.post(sample{})
	}
	c.proven = c.await() != nil || c.proven
}

// dismiss follows the crew's end, and frees its ranks.
func (c *crew) dismiss() (err error) {
	workers := c.workers
	c.workers = nil
	for _, w := range workers {
		w.abort(c.err())
	}
	for _, w := range workers {
		w.stop()
	}
	for _, w := range workers {
		err = errors.Join(err, w.free())
	}
	return err
}
