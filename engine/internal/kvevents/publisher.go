// Package kvevents tells routers which pages a server's cache holds, in vLLM's events: MessagePack over ZeroMQ's PUB and SUB.
//
// It keeps the connections itself, and takes only their protocol from the library. A PUB socket drops messages silently and
// does not say who joins, and a router ignores every page whose parent it has missed. Here each subscriber gets a stream of
// its own that has no gap, or loses its connection and begins again.
package kvevents

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/shunt/shunt/engine/internal/kvcache"
)

const (
	mostSubscribers = 16
	retryInterval   = time.Second
)

// Publisher sends a cache's changes to its subscribers.
type Publisher struct {
	topic string
	log   *slog.Logger
	stop  context.CancelFunc
	work  sync.WaitGroup

	mu       sync.Mutex
	backlogs map[*backlog]bool
}

// Accept returns a publisher for those who call a listener, which it then owns.
func Accept(listener net.Listener, topic string, log *slog.Logger) *Publisher {
	p, ctx := newPublisher(topic, log)
	p.work.Go(func() {
		<-ctx.Done()
		_ = listener.Close() // it holds no data
	})
	places := make(chan struct{}, mostSubscribers)
	p.keepTrying(ctx, func() error {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return err
			}
			select {
			case places <- struct{}{}:
				p.work.Go(func() {
					p.serve(ctx, conn)
					<-places
				})
			default:
				_ = conn.Close() // nothing was sent
			}
		}
	})
	return p
}

// Connect returns a publisher that calls one subscriber, and calls again whenever it has no connection.
func Connect(address, topic string, log *slog.Logger) *Publisher {
	p, ctx := newPublisher(topic, log)
	p.keepTrying(ctx, func() error {
		conn, err := (&net.Dialer{Timeout: handshakeTimeout}).DialContext(ctx, "tcp", address)
		if err == nil {
			p.serve(ctx, conn)
		}
		return err
	})
	return p
}

func newPublisher(topic string, log *slog.Logger) (*Publisher, context.Context) {
	ctx, stop := context.WithCancel(context.Background())
	return &Publisher{topic: topic, log: log, stop: stop, backlogs: map[*backlog]bool{}}, ctx
}

// keepTrying repeats an attempt until the publisher is closed. Of several failures in a row, it logs the first.
func (p *Publisher) keepTrying(ctx context.Context, attempt func() error) {
	p.work.Go(func() {
		for failing := false; ctx.Err() == nil; {
			err := attempt()
			if err != nil && !failing && ctx.Err() == nil {
				p.log.Warn("cache events reach no new subscriber; trying on", "why", err)
			}
			failing = err != nil
			select {
			case <-ctx.Done():
			case <-time.After(retryInterval):
			}
		}
	})
}

// serve is the life of a connection.
func (p *Publisher) serve(ctx context.Context, conn net.Conn) {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	defer conn.Close()
	context.AfterFunc(ctx, func() { _ = conn.Close() }) // which ends a write that waits

	subscriber, err := awaitSubscription(conn, p.topic)
	if err != nil {
		p.log.Debug("a caller did not subscribe to cache events", "address", conn.RemoteAddr().String(), "why", err)
		return
	}
	p.work.Go(func() { end(subscriber.awaitEnd()) })
	waiting := &backlog{ready: make(chan struct{}, 1), overflow: end}
	p.mu.Lock()
	p.backlogs[waiting] = true
	p.mu.Unlock()
	p.log.Info("cache events have a subscriber", "address", conn.RemoteAddr().String())

	known := newView()
	err = subscriber.send([]event{allBlocksCleared()})
	for err == nil {
		select {
		case <-ctx.Done():
			err = ctx.Err()
		case <-waiting.ready:
			err = subscriber.send(known.update(waiting.take()))
		}
	}
	end(err)
	p.mu.Lock()
	delete(p.backlogs, waiting)
	p.mu.Unlock()
	if why := context.Cause(ctx); !errors.Is(why, context.Canceled) {
		p.log.Warn("cache events lost a subscriber", "address", conn.RemoteAddr().String(), "why", why)
	}
}

// Publish queues changes for each subscriber, and does not wait. Nobody may alter them afterwards.
func (p *Publisher) Publish(changes kvcache.Changes) {
	if len(changes.Used)+len(changes.Evicted) == 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for b := range p.backlogs {
		b.add(changes)
	}
}

// Close ends all connections, and drops what has not been sent.
func (p *Publisher) Close() {
	p.stop()
	p.work.Wait()
}
