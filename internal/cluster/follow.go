package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/internal/cluster/pinned"
)

// Follow joins the leader, and runs this node's workers until the leader ends them. It returns nil if all was well.
// The context bounds only the joining, so that a signal to all nodes lets the leader finish its requests.
func Follow(ctx context.Context, c Config) error {
	secure, err := credentials(c.Token)
	if err != nil {
		return err
	}
	tasks, ctx := errgroup.WithContext(ctx)
	for i := range c.Ranks {
		tasks.Go(func() error {
			leader, seat, err := join(ctx, c, secure, i)
			if err != nil {
				return err
			}
			defer leader.Close()
			if i == 0 {
				c.Log.Info("joined", "leader", c.Nodes.leader(), "first_rank", seat.Rank, "ranks", seat.Locals)
			}
			return relay(leader, seat, c)
		})
	}
	return tasks.Wait()
}

// join tries until the leader answers.
func join(ctx context.Context, c Config, secure *tls.Config, local int) (*wire, Seat, error) {
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: greeting}, Config: secure}
	for told := (time.Time{}); ; {
		conn, err := dialer.DialContext(ctx, "tcp", c.Nodes.leader())
		if errors.Is(err, pinned.ErrStranger) {
			return nil, Seat{}, fmt.Errorf("what listens at %s does not have this node's %s", c.Nodes.leader(), TokenVariable)
		} else if err == nil {
			leader := newWire(conn)
			var k kind
			var body []byte
			if k, body, err = ask(ctx, leader, c, local); err == nil {
				var seat Seat
				if k == kindSeat && json.Unmarshal(body, &seat) == nil {
					return leader, seat, nil
				}
				conn.Close()
				return nil, seat, fmt.Errorf("the leader at %s: %s", c.Nodes.leader(), body)
			}
			conn.Close()
		}
		if local == 0 && time.Since(told) > reminder && ctx.Err() == nil {
			c.Log.Info("waiting for the leader", "address", c.Nodes.leader(), "why", err)
			told = time.Now()
		}
		if !sleep(ctx, pulse) {
			return nil, Seat{}, context.Cause(ctx)
		}
	}
}

// ask says hello. The answer comes when all nodes have.
func ask(ctx context.Context, leader *wire, c Config, local int) (kind, []byte, error) {
	defer context.AfterFunc(ctx, func() { leader.Close() })()
	if err := leader.writeJSON(kindHello, hello{
		Protocol: protocol, Nodes: c.Nodes.Count, Node: c.Nodes.Rank, Local: local, Locals: c.Ranks,
		Host: hostname(), Address: localIP(leader).String(), Facts: c.Facts,
	}); err != nil {
		return 0, nil, err
	}
	return leader.read(maxHello)
}

// relay starts a worker, and passes frames between it and the leader until the leader has ended or gone.
func relay(leader *wire, seat Seat, c Config) error {
	p, err := spawn(c.Command(seat.Local), func(line string) {
		c.Output(seat.Rank, line)
		_ = leader.write(kindOutput, []byte(line)) // reading finds out why not
	})
	if err != nil {
		leader.end(err)
		return err
	}
	_ = p.writeJSON(kindSeat, seat) // reading finds out why not

	ctx, finish := context.WithCancelCause(context.Background())
	var tasks sync.WaitGroup
	tasks.Go(func() {
		if _, err := pass(p.wire, leader); err != nil {
			leader.end(p.explain(err))
		}
	})
	tasks.Go(func() {
		switch body, err := pass(leader, p.wire); {
		case err != nil:
			finish(fmt.Errorf("the connection to the leader broke: %v", err)) //nolint:errorlint // io.EOF would mean that all is well
		case len(body) > 0:
			finish(fmt.Errorf("the leader has failed: %s", body))
		default:
			finish(io.EOF)
		}
	})
	if err := leader.watch(ctx, c.Patience); err != nil {
		finish(fmt.Errorf("the leader gave %w", err))
	}
	if err = context.Cause(ctx); errors.Is(err, io.EOF) {
		err = nil
	}
	p.end(err)
	_ = leader.SetWriteDeadline(time.Now().Add(grace))
	err = cmp.Or(err, p.reap())
	leader.Close()
	tasks.Wait()
	return err
}

// pass copies frames up to the last, whose body it returns.
func pass(from, to *wire) ([]byte, error) {
	for {
		k, body, err := from.read(maxFrame)
		if err != nil {
			return nil, err
		}
		if _ = to.write(k, body); k == kindEnd { // reading from that side finds out why not
			return body, nil
		}
	}
}
