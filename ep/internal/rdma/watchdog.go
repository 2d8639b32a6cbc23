package rdma

import (
	"cmp"
	"context"
	"errors"
	"time"
)

// Watchdog looks for faults that end a transport's traffic without a word.
//
// Ports and their counters belong to the whole host, and another job's errors show there too. So they are held
// against a group only while one of its waits runs long.
type Watchdog struct {
	// Stalled reports whether a wait has been running long. If nil, one always has.
	Stalled func() bool
	// Poll, unless nil, returns the library's own asynchronous error.
	Poll func() error
	// Abort is called once at most, with the first fault.
	Abort func(error)

	Root     string        // the default is Sysfs
	Interval time.Duration // the default is a quarter of a second
}

// Start notes the ports that are active and their counters, and watches them until stop is called. stop waits for a
// call of Abort, so Abort must not call it.
func (w Watchdog) Start() (stop func()) {
	ports := newMonitor(cmp.Or(w.Root, Sysfs))
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		ticker := time.NewTicker(cmp.Or(w.Interval, time.Second/4))
		defer ticker.Stop()
		for {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
			}
			if err := w.look(ports); err != nil {
				w.Abort(err)
				return
			}
		}
	}()
	return func() { cancel(); <-done }
}

func (w Watchdog) look(ports *monitor) error {
	if w.Poll != nil {
		if err := w.Poll(); err != nil {
			return errors.Join(err, ports.check())
		}
	}
	if w.Stalled == nil || w.Stalled() {
		return ports.check()
	}
	ports.advance()
	return nil
}
