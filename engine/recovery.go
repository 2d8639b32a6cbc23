package engine

import (
	"errors"
	"time"
)

// errReturned ends a crew that has not failed.
var errReturned = errors.New("a node has returned, and is taken back in")

// recover follows the end of a crew. It reports whether another has taken its place; if not, the engine has stopped.
func (l *leader) recover() bool {
	began := time.Now()
	for l.Err() == nil {
		cause := l.crew.err()
		if l.config.Cluster == nil { // a goroutine cannot be killed, and a GPU's fault poisons its whole process
			l.fail(cause)
			break
		}
		l.record(cause)
		pause, err := l.restarts.after(l.crew, cause, time.Now())
		if err != nil {
			l.fail(err)
			break
		}
		if err := l.crew.dismiss(); err != nil {
			l.config.Log.Warn("a worker did not end", "why", err)
		}
		select {
		case <-time.After(pause):
		case <-l.config.Cluster.Returned():
		case <-l.life.Done():
			return false
		}
		config := l.config // planning fills in its defaults
		if l.crew = l.muster(&config); !l.crew.ready.IsZero() {
			l.scheduler = l.scheduler.recompute(l.crew.layout, config.MaxNumSeqs)
			l.enroll(1)
			l.config.Log.Info("recovered", "ranks", len(l.crew.workers), "sequences", len(l.scheduler.waiting), "took", time.Since(began).Round(time.Millisecond))
			return true
		}
	}
	return false
}

// record tells the log and the roster why the crew has ended.
func (l *leader) record(cause error) {
	blamed := ""
	if f, ok := errors.AsType[*fault](cause); ok {
		l.config.Log.Error("a rank has failed", "rank", f.rank, "host", f.host, "phase", f.phase, "cause", f.cause)
		blamed = l.crew.members[f.rank].place
	} else if errors.Is(cause, errReturned) {
		l.config.Log.Info(cause.Error())
	} else {
		l.config.Log.Error("the group cannot be rebuilt", "cause", cause)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.roster.lose(blamed)
}

// enroll takes charge of a crew that is ready, and shows it.
func (l *leader) enroll(recoveries int64) {
	l.balancer, l.unmetered = newBalancer(l.crew.layout, l.config.RebalanceEvery, time.Now()), false
	l.mu.Lock()
	defer l.mu.Unlock()
	l.enrolled = l.roster.enroll(l.crew.members)
	l.recoveries += recoveries
	for rank := range l.crew.members {
		l.rankStatus(rank).Slots = l.crew.layout.slots(rank)
	}
	l.publishImbalance()
}
