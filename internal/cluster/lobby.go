package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"
)

// guest is a rank on another node.
type guest struct {
	hello
	*wire
	unwatched chan struct{} // closed when the lobby no longer reads from it
}

// lobby holds guests until they are admitted to a group. One that leaves frees its seat.
type lobby struct {
	Config
	tls               *tls.Config
	address           net.Addr
	changed, returned chan struct{}
	shut              func()
	greeters          sync.WaitGroup

	mu      sync.Mutex
	guests  []*guest
	members map[int]bool // the nodes of the last group; nil before the first
	closed  bool
}

func openLobby(c Config) (_ *lobby, err error) {
	l := &lobby{Config: c, changed: make(chan struct{}, 1), returned: make(chan struct{}, 1), shut: func() {}}
	if c.Nodes.Count <= 1 {
		return l, nil
	}
	if l.tls, err = credentials(c.Token); err != nil {
		return nil, err
	}
	listener, err := c.Nodes.listen()
	if err != nil {
		return nil, fmt.Errorf("%w; choose another port with --master-port", err)
	}
	open, shut := context.WithCancel(context.Background())
	l.address, l.shut = listener.Addr(), func() {
		shut()
		listener.Close()
	}
	l.greeters.Go(func() {
		for open.Err() == nil {
			if conn, err := listener.Accept(); err == nil {
				l.greeters.Go(func() { l.host(open, conn) })
			} else {
				sleep(open, pulse) // strangers may have used up the descriptors
			}
		}
	})
	return l, nil
}

func (l *lobby) close(cause error) {
	l.shut()
	l.mu.Lock()
	l.closed = true
	l.dismiss(func(*guest) bool { return true }, cause)
	l.mu.Unlock()
	l.greeters.Wait()
}

// admit returns the wanted ranks of the nodes that are complete, in order. The first group waits for every node, and a later one
// for each node until it is due. A node that is refused may be put right and come again.
func (l *lobby) admit(ctx context.Context, wanted func(place string) bool, due map[int]time.Time) ([]*guest, error) {
	first := l.members == nil // which only this goroutine changes
	for told := []int(nil); ; {
		guests, missing, wait := l.take(wanted, due)
		if wait == 0 {
			if missing != nil {
				l.Log.Warn("going on without some nodes, until they join again", "missing", missing)
			}
			for _, g := range guests {
				_ = g.SetReadDeadline(time.Now()) // a closed connection shows when it is read
				<-g.unwatched
				_ = g.SetReadDeadline(time.Time{})
			}
			return guests, nil
		} else if first && !slices.Equal(missing, told) {
			l.Log.Info("waiting for nodes", "missing", missing, "listening", l.address.String())
		}
		select {
		case <-l.changed:
			told = missing
		case <-time.After(wait):
			told = nil
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// take returns the nodes that are missing, and either the next group's guests or how long to wait before looking again.
func (l *lobby) take(wanted func(place string) bool, due map[int]time.Time) (guests []*guest, missing []int, wait time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for node := 1; node < l.Nodes.Count; node++ {
		switch {
		case l.complete(node):
		case l.members == nil:
			missing, wait = append(missing, node), reminder
		case l.members[node]:
			missing, wait = append(missing, node), max(wait, time.Until(due[node]))
		}
	}
	if wait > 0 {
		return nil, missing, wait
	}
	l.members = map[int]bool{}
	for _, g := range l.guests {
		if l.complete(g.Node) && wanted(place(g.Node, g.Local)) {
			guests, l.members[g.Node] = append(guests, g), true
		}
	}
	l.guests = slices.DeleteFunc(l.guests, func(g *guest) bool { return slices.Contains(guests, g) })
	select {
	case <-l.returned:
	default:
	}
	slices.SortFunc(guests, func(a, b *guest) int { return cmp.Or(a.Node-b.Node, a.Local-b.Local) })
	return guests, missing, 0
}

func (l *lobby) complete(node int) bool {
	present := 0
	for _, g := range l.guests {
		if g.Node == node {
			if present++; present == g.Locals {
				return true
			}
		}
	}
	return false
}

// host looks after a connection until it is admitted, sent away, or the other side leaves.
func (l *lobby) host(ctx context.Context, conn net.Conn) {
	g, err := l.greet(ctx, conn)
	if err != nil {
		if conn.Close(); ctx.Err() == nil {
			l.Log.Warn("dropped a connection that did not prove "+TokenVariable+" and say hello", "from", conn.RemoteAddr().String(), "why", err)
		}
		return
	}
	defer close(g.unwatched)
	if err := g.check(l.Config); err != nil {
		if g.Local == 0 {
			l.Log.Error("refused a node", "node", g.Node, "host", g.Host, "why", err)
		}
		g.end(fmt.Errorf("node %d on %s was refused: %w", g.Node, g.Host, err))
		g.Close()
		return
	}
	l.seat(g)
	_, _ = g.in.Peek(1) // a guest says nothing until it is admitted, so this ends when it leaves
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := slices.Index(l.guests, g); i >= 0 {
		l.guests = slices.Delete(l.guests, i, i+1)
		g.Close()
		notify(l.changed)
	}
}

func (l *lobby) greet(ctx context.Context, conn net.Conn) (*guest, error) {
	ctx, cancel := context.WithTimeout(ctx, greeting)
	defer cancel()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	secure := tls.Server(conn, l.tls)
	if err := secure.Handshake(); err != nil {
		return nil, err
	}
	g := &guest{wire: newWire(secure), unwatched: make(chan struct{})}
	k, body, err := g.read(maxHello)
	if err == nil && (k != kindHello || json.Unmarshal(body, &g.hello) != nil) {
		err = errors.New("a malformed hello came")
	}
	return g, err
}

// seat prefers the later of two claims, since the earlier may be that of a node which has died in silence.
func (l *lobby) seat(g *guest) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		g.Close()
		return
	}
	l.dismiss(func(other *guest) bool {
		return other.Node == g.Node && (other.Local == g.Local || other.Locals != g.Locals || other.Host != g.Host)
	}, fmt.Errorf("%s has joined with the same --node-rank, %d", g.Host, g.Node))
	l.guests = append(l.guests, g)
	if notify(l.changed); l.members != nil && !l.members[g.Node] && l.complete(g.Node) {
		notify(l.returned)
	}
}

// dismiss sends some of the waiting guests away.
func (l *lobby) dismiss(which func(*guest) bool, cause error) {
	l.guests = slices.DeleteFunc(l.guests, func(g *guest) bool {
		if !which(g) {
			return false
		}
		g.end(cause)
		g.Close()
		return true
	})
}

func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// ownAddress returns the one at which the guests reached the leader.
func ownAddress(guests []*guest) (address string) {
	for _, g := range guests {
		if ip := localIP(g); address == "" || !ip.IsLoopback() {
			address = ip.String()
		}
	}
	return address
}

func localIP(c net.Conn) net.IP { return c.LocalAddr().(*net.TCPAddr).IP }
