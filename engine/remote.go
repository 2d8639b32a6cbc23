package engine

import (
	"errors"
	"io"
	"sync"
	"time"
)

// remote is a rank in a worker process.
type remote struct {
	mailbox
	Worker
	group    []*remote
	replies  chan any // while its crew starts
	aborted  chan struct{}
	orderly  bool          // it was aborted without a failure
	finished chan struct{} // closed when its last step has ended, or never will
	done     sync.WaitGroup
	closeErr error
}

func newRemote(w Worker) *remote {
	return &remote{mailbox: newMailbox(), Worker: w, replies: make(chan any, 1), aborted: make(chan struct{}), finished: make(chan struct{})}
}

func (r *remote) start(group []*remote, fail func(error)) {
	r.group = group
	finished := sync.OnceFunc(func() { close(r.finished) })
	report := func(err error) {
		fail(err)
		finished()
	}
	r.done.Go(func() {
		var err error
		for message := range r.inbox {
			if err != nil {
				continue
			} else if err = send(r, message); err != nil {
				report(err)
			}
		}
	})
	r.done.Go(func() {
		for {
			message, err := receive(r)
			if errors.Is(err, io.EOF) {
				err = errors.New("the worker has ended")
			}
			if err != nil {
				report(err)
				return
			}
			switch m := message.(type) {
			case failure:
				report(m)
			case finish:
				finished()
			case result:
				put(r.results, m, r.aborted)
			default:
				put(r.replies, message, r.aborted)
			}
		}
	})
}

func put[T any](to chan<- T, value T, unless <-chan struct{}) {
	select {
	case to <- value:
	case <-unless:
	}
}

func send(c Conn, message any) error {
	data, err := encode(message)
	if err != nil {
		return err
	}
	return c.Send(data)
}

func receive(c Conn) (any, error) {
	data, err := c.Receive()
	if err != nil {
		return nil, err
	}
	return decode(data)
}

// finishPatience is how long a step that nobody awaits may hold up an orderly end.
const finishPatience = 2 * time.Second

// abort lets all ranks finish their last step, if the engine ends in order. A transport that closes drops the mail
// which is on its way, and a peer would wait for that inside a library.
func (r *remote) abort(cause error) {
	r.orderly = orderly(cause)
	close(r.aborted)
	r.done.Go(func() {
		if r.orderly {
			cause = nil
			awaitFinish(r.group)
		}
		r.closeErr = r.Close(cause)
	})
}

func awaitFinish(group []*remote) {
	deadline := time.After(finishPatience)
	for _, r := range group {
		select {
		case <-r.finished:
		case <-deadline:
			return
		}
	}
}

// stop leaves the waiting to free, since a worker frees its own memory.
func (r *remote) stop() {
	if r.orderly {
		r.post(finish{})
	}
	close(r.inbox)
}

func (r *remote) free() error {
	r.done.Wait()
	return r.closeErr
}
