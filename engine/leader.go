package engine

import (
	"fmt"
	"slices"
)

// leader is the goroutine that joins the scheduler to the requests and the ranks.
type leader struct {
	*Engine
	scheduler *scheduler
	onStep    func(StepInfo)
}

func (l *leader) run() {
	defer l.shutDown()
	var last *step // sampled, and not yet committed
	for l.receive(last == nil) {
		next := l.scheduler.plan()
		if next != nil {
			for rank, f := range next.forwards {
				l.workers[rank].post(f)
			}
		}
		if last != nil && !l.collect(last) {
			return
		}
		if next != nil {
			for rank, s := range l.scheduler.sample(next) {
				l.workers[rank].post(s)
			}
		}
		last = next
	}
}

// receive gives the scheduler the requests that came and left. If mayWait is set, it waits until there is work.
// It reports whether the engine still runs.
func (l *leader) receive(mayWait bool) bool {
	for l.readMail() == nil {
		if !mayWait || !l.scheduler.idle() {
			return true
		}
		select {
		case <-l.wake:
		case <-l.stopping:
		}
	}
	return false
}

// readMail returns the cause of the engine's end, once there is one. No request arrives after that.
func (l *leader) readMail() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, seq := range l.arrived {
		l.scheduler.add(seq)
	}
	for _, seq := range l.left {
		l.scheduler.remove(seq)
	}
	l.arrived, l.left = nil, nil
	l.publishStats()
	return l.cause
}

func (l *leader) publishStats() {
	l.stats = l.scheduler.stats()
	l.requests = l.stats.Waiting + l.stats.Running + len(l.arrived)
}

// collect waits for a step's results and delivers them. It reports whether the engine still runs.
func (l *leader) collect(st *step) bool {
	results := make([]result, len(l.workers))
	for rank, w := range l.workers {
		select {
		case results[rank] = <-w.answers():
		case <-l.stopping:
			return false
		}
		if got, want := len(results[rank].drawn), len(st.rows[rank]); got != want {
			l.fail(fmt.Errorf("rank %d answered %d rows of %d", rank, got, want))
			return false
		}
	}
	outputs := l.scheduler.commit(st, results)
	// Whoever has seen a request end finds its place free, and its step counted.
	l.mu.Lock()
	l.publishStats()
	l.mu.Unlock()
	if l.onStep != nil {
		l.onStep(st.info)
	}
	for _, o := range outputs {
		l.deliver(o)
	}
	return true
}

func (l *leader) deliver(o output) {
	if o.seq.ended {
		o.seq.stream.unwatch()
	}
	o.seq.stream.push(o.event, o.err)
}

func (l *leader) shutDown() {
	cause := l.readMail()
	unfinished := slices.Clone(l.scheduler.waiting)
	for _, g := range l.scheduler.groups {
		unfinished = append(unfinished, g.running...)
	}
	for _, seq := range unfinished {
		l.scheduler.remove(seq)
		l.deliver(output{seq: seq, err: cause})
	}
	l.closeErr = l.dismiss()
	close(l.done)
}
