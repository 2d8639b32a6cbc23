package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
)

// Conn carries messages between the leader and a worker, whole and in order. Any goroutine may send.
type Conn interface {
	Send(message []byte) error
	// Receive returns io.EOF once the other side has ended and all was well.
	Receive() ([]byte, error)
}

// Worker is a process that runs Work. Its Receive must fail soon after the process has died or frozen.
type Worker interface {
	Conn
	Host() string
	// Close ends the process, and any Send or Receive. The cause is nil unless the engine has failed.
	Close(cause error) error
}

// remote is a rank in a worker process.
type remote struct {
	mailbox
	Worker
	replies  chan any // while the engine starts
	aborted  chan struct{}
	done     sync.WaitGroup
	closeErr error
}

func newRemote(w Worker) *remote {
	return &remote{mailbox: newMailbox(), Worker: w, replies: make(chan any, 1), aborted: make(chan struct{})}
}

func (r *remote) start(index int, fail func(error)) {
	report := func(err error) { fail(fmt.Errorf("rank %d on %s: %w", index, r.Host(), err)) }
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

func (r *remote) abort(cause error) {
	if cause == ErrClosed { //nolint:errorlint // a failure wraps it
		cause = nil
	}
	close(r.aborted)
	r.done.Go(func() { r.closeErr = r.Close(cause) })
}

func (r *remote) stop() {
	close(r.inbox)
	r.done.Wait()
}

func (r *remote) free() error { return r.closeErr }

func (f failure) Error() string { return f.Text }

func (f failure) Is(target error) bool { return f.Echo && target == ops.ErrPeerFailed }

// startRemotes returns when every worker is ready. It plans again whenever they give up a transport and offer another,
// since the windows depend on that.
func (e *Engine) startRemotes(ctx context.Context, c *Config, remotes []*remote, model *models.Model) (l *layout, err error) {
	for {
		var sites []site
		for _, r := range remotes {
			select {
			case reply := <-r.replies:
				if o, ok := reply.(offer); ok {
					sites = append(sites, site{o, r.Host()})
				}
			case <-e.stopping:
				return nil, e.failure
			case <-ctx.Done():
				return nil, context.Cause(ctx)
			}
		}
		if len(sites) == 0 && l != nil {
			return l, nil
		} else if len(sites) < len(remotes) {
			return nil, errors.New("the workers disagree on whether their transport works")
		}
		if l, err = planLayout(c, model, sites); err != nil {
			return nil, err
		}
		for _, r := range remotes {
			r.inbox <- assignment{l.exchange, l.context, l.tokens, l.seats, l.pages, c.RandomWeights}
		}
	}
}
