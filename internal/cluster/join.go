package cluster

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/pbkdf2"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/shunt/shunt/internal/cluster/pinned"
)

// TokenVariable holds the secret of a cluster.
const TokenVariable = "SHUNT_CLUSTER_TOKEN"

const (
	// protocol changes with the frames, and with the messages that they carry.
	protocol = 1
	// greeting is the time in which a connection must prove the token and say hello.
	greeting = 10 * time.Second
	// reminder is how often a node that waits says what for.
	reminder = 10 * time.Second

	leastToken, mostLocals = 16, 256
)

// credentials derives a key from the token, which itself never travels. Anyone can ask the leader for the public half and
// test guesses against it, so the token must be long, and each guess is made costly.
func credentials(token string) (*tls.Config, error) {
	if token = strings.TrimSpace(token); len(token) < leastToken {
		return nil, fmt.Errorf("several nodes need the same secret of %d characters or more in %s; `openssl rand -hex 16` makes one", leastToken, TokenVariable)
	}
	seed, err := pbkdf2.Key(sha256.New, token, []byte("shunt cluster"), 1<<17, ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	key := ed25519.NewKeyFromSeed(seed)
	return pinned.Config(key, key.Public().(ed25519.PublicKey))
}

// hello asks for the seat of one rank.
type hello struct {
	Protocol      int
	Nodes, Node   int
	Local, Locals int
	Host, Address string
	Facts         map[string]string
}

// check names all that keeps a guest out.
func (h hello) check(c Config) error {
	switch {
	case h.Protocol != protocol:
		return fmt.Errorf("it speaks protocol %d, and the leader %d: run the same release of shunt on all nodes", h.Protocol, protocol)
	case h.Nodes != c.Nodes.Count:
		return fmt.Errorf("--nnodes is %d there, and %d on the leader", h.Nodes, c.Nodes.Count)
	case h.Node < 1 || h.Node >= h.Nodes || h.Local < 0 || h.Local >= h.Locals || h.Locals > mostLocals:
		return fmt.Errorf("there is no rank %d of %d on a node %d", h.Local, h.Locals, h.Node)
	}
	names := slices.AppendSeq(slices.Collect(maps.Keys(c.Facts)), maps.Keys(h.Facts))
	slices.Sort(names)
	var differences []string
	for _, name := range slices.Compact(names) {
		if theirs, ours := h.Facts[name], c.Facts[name]; theirs != ours {
			differences = append(differences, fmt.Sprintf("%s is %s there, and %s on the leader", name, cmp.Or(theirs, "absent"), cmp.Or(ours, "absent")))
		}
	}
	if differences != nil {
		return errors.New(strings.Join(differences, "; "))
	}
	return nil
}

// guest is a rank on another node.
type guest struct {
	hello
	*wire
}

// lobby holds the guests until all have come. One that leaves frees its seat.
type lobby struct {
	Config
	tls     *tls.Config
	changed chan struct{}

	mu     sync.Mutex
	guests []*guest
	closed bool
}

// admit returns the ranks of all other nodes, in order. A node that is refused may be put right and come again.
func admit(ctx context.Context, c Config) ([]*guest, error) {
	secure, err := credentials(c.Token)
	if err != nil {
		return nil, err
	}
	listener, err := c.Nodes.listen()
	if err != nil {
		return nil, fmt.Errorf("%w; choose another port with --master-port", err)
	}
	l := &lobby{Config: c, tls: secure, changed: make(chan struct{}, 1)}
	open, shut := context.WithCancel(ctx)
	var greeters sync.WaitGroup
	greeters.Go(func() {
		for open.Err() == nil {
			if conn, err := listener.Accept(); err == nil {
				greeters.Go(func() { l.host(open, conn) })
			} else {
				sleep(open, pulse) // strangers may have used up the descriptors
			}
		}
	})
	err = l.await(ctx, listener.Addr())
	shut()
	listener.Close()
	greeters.Wait()
	for _, g := range l.guests {
		if err != nil {
			g.end(err)
			g.Close()
		}
		_ = g.SetDeadline(time.Time{}) // a closed connection shows when it is read
	}
	slices.SortFunc(l.guests, func(a, b *guest) int { return cmp.Or(a.Node-b.Node, a.Local-b.Local) })
	return l.guests, err
}

func (l *lobby) await(ctx context.Context, address net.Addr) error {
	var told []int
	for {
		missing := l.missing()
		if missing == nil {
			return nil
		} else if !slices.Equal(missing, told) {
			l.Log.Info("waiting for nodes", "missing", missing, "listening", address.String())
		}
		select {
		case <-l.changed:
			told = missing
		case <-time.After(reminder):
			told = nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// missing returns the nodes that lack a rank. If none does, the lobby closes.
func (l *lobby) missing() (nodes []int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	present, complete := map[int]int{}, map[int]bool{}
	for _, g := range l.guests {
		present[g.Node]++
		complete[g.Node] = present[g.Node] == g.Locals
	}
	for node := 1; node < l.Nodes.Count; node++ {
		if !complete[node] {
			nodes = append(nodes, node)
		}
	}
	l.closed = nodes == nil
	return nodes
}

// host looks after a connection until ctx ends, or the other side leaves.
func (l *lobby) host(ctx context.Context, conn net.Conn) {
	g, err := l.greet(ctx, conn)
	if err != nil {
		if conn.Close(); ctx.Err() == nil {
			l.Log.Warn("dropped a connection that did not prove "+TokenVariable+" and say hello", "from", conn.RemoteAddr().String(), "why", err)
		}
		return
	}
	if err = g.check(l.Config); err == nil {
		err = l.seat(g)
	}
	if err != nil {
		if g.Local == 0 {
			l.Log.Error("refused a node", "node", g.Node, "host", g.Host, "why", err)
		}
		g.end(fmt.Errorf("node %d on %s was refused: %w", g.Node, g.Host, err))
		g.Close()
		return
	}
	// A guest says nothing until it has its seat, so a read ends when it leaves.
	left := make(chan struct{})
	go func() {
		defer close(left)
		_, _ = g.in.Peek(1)
	}()
	select {
	case <-ctx.Done():
		_ = g.SetReadDeadline(time.Now())
		<-left
	case <-left:
		l.leave(g)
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
	g := &guest{wire: newWire(secure)}
	k, body, err := g.read(maxHello)
	if err == nil && (k != kindHello || json.Unmarshal(body, &g.hello) != nil) {
		err = errors.New("a malformed hello came")
	}
	return g, err
}

func (l *lobby) seat(g *guest) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return errors.New("the group is complete")
	}
	for _, other := range l.guests {
		if other.Node == g.Node && (other.Local == g.Local || other.Locals != g.Locals || other.Host != g.Host) {
			return fmt.Errorf("%s has joined with that --node-rank already", other.Host)
		}
	}
	l.guests = append(l.guests, g)
	l.notify()
	return nil
}

func (l *lobby) leave(g *guest) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed {
		l.guests = slices.DeleteFunc(l.guests, func(other *guest) bool { return other == g })
		g.Close()
		l.notify()
	}
}

func (l *lobby) notify() {
	select {
	case l.changed <- struct{}{}:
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
