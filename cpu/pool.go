package cpu

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shunt/shunt/cpu/internal/kernel"
)

const (
	// spinTime is how long an idle thread polls before it sleeps: longer than the gaps within a step.
	spinTime = 50 * time.Microsecond
	// yieldTime is how often a polling thread offers its core to other goroutines, such as a peer rank's.
	yieldTime = 20 * time.Microsecond
)

// A job is work in units that may run in any order, on any worker.
type job interface {
	run(w *worker, lo, hi int)
}

type jobFunc func(w *worker, lo, hi int)

func (f jobFunc) run(w *worker, lo, hi int) { f(w, lo, hi) }

// pool runs one job at a time on its caller and its helpers. Threads claim units as they go, and a job ends
// when its units have, so a helper that is asleep or has no core holds nobody up.
type pool struct {
	workers []*worker // the first is the caller's
	helpers sync.WaitGroup
	closed  atomic.Bool

	// Whoever holds a claim may read these.
	job   job
	units int

	_          cacheLine
	unclaimed  atomic.Int64
	claimLimit atomic.Int64
	_          cacheLine
	unfinished atomic.Int64
	_          cacheLine

	posted, finished event
}

// cacheLine keeps apart fields that different cores write.
type cacheLine [64]byte

func newPool(threads int, kernels *kernel.Set) *pool {
	p := &pool{workers: make([]*worker, threads)}
	p.posted.cond.L, p.finished.cond.L = new(sync.Mutex), new(sync.Mutex)
	for i := range p.workers {
		p.workers[i] = &worker{Set: kernels}
	}
	for _, w := range p.workers[1:] {
		p.helpers.Go(func() {
			for !p.closed.Load() {
				p.work(w)
				p.posted.await(func() bool { return p.unclaimed.Load() > 0 || p.closed.Load() })
			}
		})
	}
	return p
}

// share runs units of about equal cost. Claims start long, for unbroken streams of memory, and shrink so that
// all threads finish together.
func (p *pool) share(j job, units int) { p.run(j, units, units) }

// deal runs units of unequal cost one by one.
func (p *pool) deal(j job, units int) { p.run(j, units, 1) }

// rows runs rows that touch width elements each, alone if that is quicker than calling for help.
func (p *pool) rows(j job, rows, width int) {
	const worthSharing = 1 << 14
	if rows*width < worthSharing {
		j.run(p.workers[0], 0, rows)
		return
	}
	p.share(j, rows)
}

func (p *pool) run(j job, units, claimLimit int) {
	if units <= 1 || len(p.workers) == 1 {
		j.run(p.workers[0], 0, units)
		return
	}
	p.job, p.units = j, units
	p.claimLimit.Store(int64(claimLimit))
	p.unfinished.Store(int64(units))
	p.unclaimed.Store(int64(units))
	p.posted.notify()
	p.work(p.workers[0])
	p.finished.await(func() bool { return p.unfinished.Load() == 0 })
}

// work claims and runs units until none is left.
func (p *pool) work(w *worker) {
	for left := p.unclaimed.Load(); left > 0; left = p.unclaimed.Load() {
		n := max(1, min(left/int64(2*len(p.workers)), p.claimLimit.Load()))
		if !p.unclaimed.CompareAndSwap(left, left-n) {
			continue
		}
		lo := p.units - int(left)
		p.job.run(w, lo, lo+int(n))
		if p.unfinished.Add(-n) == 0 {
			p.finished.notify()
		}
	}
}

func (p *pool) close() {
	p.closed.Store(true)
	p.posted.notify()
	p.helpers.Wait()
}

// event lets threads wait for a condition on atomic variables, and costs its notifier nothing while none sleeps.
type event struct {
	sleepers atomic.Int32
	cond     sync.Cond
}

func (e *event) await(ready func() bool) {
	if poll(ready) {
		return
	}
	e.cond.L.Lock()
	defer e.cond.L.Unlock()
	e.sleepers.Add(1)
	defer e.sleepers.Add(-1)
	for !ready() {
		e.cond.Wait()
	}
}

// notify must follow every change that may make a waiter ready.
func (e *event) notify() {
	if e.sleepers.Load() > 0 {
		e.cond.L.Lock()
		defer e.cond.L.Unlock()
		e.cond.Broadcast()
	}
}

// poll reports whether ready came true within spinTime.
func poll(ready func() bool) bool {
	if ready() {
		return true
	}
	start := time.Now()
	for nextYield := yieldTime; !ready(); {
		switch waited := time.Since(start); {
		case waited > spinTime:
			return false
		case waited > nextYield:
			runtime.Gosched()
			nextYield = waited + yieldTime
		}
	}
	return true
}
