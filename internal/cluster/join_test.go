package cluster

import (
	"bufio"
	"bytes"
	"crypto/ed25519"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"log/slog"
	"net"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/shunt/shunt/internal/cluster/pinned"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// records is a log that a test waits on.
type records chan string

func (r records) Write(p []byte) (int, error) {
	r <- string(p)
	return len(p), nil
}

func (r records) await(text string) string {
	for {
		if line := <-r; strings.Contains(line, text) {
			return line
		}
	}
}

// tapped keeps what passes through a connection.
type tapped struct {
	net.Conn
	seen *bytes.Buffer
}

func (c tapped) Read(p []byte) (int, error)  { return io.TeeReader(c.Conn, c.seen).Read(p) }
func (c tapped) Write(p []byte) (int, error) { return io.MultiWriter(c.seen, c.Conn).Write(p) }

func TestRendezvousAdmitsOnlyItsNodes(t *testing.T) {
	const token = "the secret of this test"
	log, admitted := make(records, 99), make(chan []*joiner)
	c := Config{Nodes: Nodes{Count: 3, Address: "127.0.0.1"}, Token: token, Facts: map[string]string{"the model": "olmoe"}, Log: slog.New(slog.NewTextHandler(log, nil))}
	rendezvous := must(openRendezvous(c))
	defer rendezvous.close(nil)
	go func() { admitted <- must(rendezvous.admit(t.Context(), Everywhere, nil)) }()
	_, address, _ := strings.Cut(strings.TrimSpace(log.await(`missing="[1 2]"`)), "listening=")

	var seen bytes.Buffer
	secure := must(credentials(token + "\r\n"))
	dial := func(config *tls.Config) *wire {
		conn := must(net.Dial("tcp", address))
		t.Cleanup(func() { conn.Close() })
		if config == nil {
			return newWire(conn)
		}
		return newWire(tls.Client(tapped{conn, &seen}, config))
	}
	knock := func(config *tls.Config, node int, change func(*hello)) *wire {
		w, h := dial(config), hello{Protocol: protocol, Nodes: 3, Node: node, Locals: 1, Host: "there", Facts: c.Facts}
		change(&h)
		must(0, w.writeJSON(kindHello, h))
		return w
	}
	same := func(*hello) {}

	dial(nil) // says nothing, and holds nobody up
	plain, huge, garbled := dial(nil), dial(secure), dial(secure)
	must(io.WriteString(plain, "GET / HTTP/1.0\r\n\r\n"))
	must(huge.Write(binary.LittleEndian.AppendUint32([]byte{byte(kindHello)}, maxHello+1)))
	must(0, garbled.write(kindHello, []byte("{")))
	leaders := secure.Certificates[0].PrivateKey.(ed25519.PrivateKey).Public().(ed25519.PublicKey)
	otherKey := knock(must(pinned.Config(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)), leaders)), 1, same)
	for i, w := range []*wire{plain, huge, garbled, otherKey} {
		if k, body, err := w.read(maxHello); err == nil {
			t.Errorf("stranger %d got frame %d: %s", i, k, body)
		}
		log.await("dropped a connection")
	}

	stale := knock(secure, 1, same)
	log.await("missing=[2]")
	leaving := knock(secure, 1, same)
	if _, body, err := stale.read(maxHello); !strings.Contains(string(body), "the same --node-rank") {
		t.Errorf("the earlier of two claims got %q and %v", body, err)
	}
	for want, change := range map[string]func(*hello){
		"protocol 0":                 func(h *hello) { h.Protocol = 0 },
		"--nnodes is 2 there":        func(h *hello) { h.Nodes = 2 },
		"no rank 1 of 1":             func(h *hello) { h.Local = 1 },
		"the model is mixtral there": func(h *hello) { h.Facts = map[string]string{"the model": "mixtral"} },
	} {
		if k, body, err := knock(secure, 1, change).read(maxHello); k != kindEnd || !strings.Contains(string(body), want) {
			t.Errorf("got frame %d: %s (%v), want %q", k, body, err, want)
		}
	}
	leaving.Close()
	log.await(`missing="[1 2]"`)

	knock(secure, 2, same)
	knock(secure, 1, same)
	joiners := <-admitted
	if len(joiners) != 2 || joiners[0].Node != 1 || joiners[1].Node != 2 {
		t.Errorf("admitted %+v", joiners)
	}
	for _, g := range joiners {
		g.Close()
	}

	knock(secure, 2, same)
	joiners = must(rendezvous.admit(t.Context(), Everywhere, map[int]time.Time{2: time.Now().Add(time.Hour)}))
	if len(joiners) != 1 || joiners[0].Node != 2 || len(rendezvous.returned) > 0 {
		t.Errorf("with node 1 away, admitted %+v", joiners)
	}
	joiners[0].Close()
	knock(secure, 1, same)
	<-rendezvous.returned

	if seen.Len() == 0 || strings.Contains(seen.String(), token) || strings.Contains(seen.String(), "olmoe") {
		t.Errorf("this travelled: %q", &seen)
	}
}

func TestNoDamagedFrameIsRead(t *testing.T) {
	var sent bytes.Buffer
	must(0, (&wire{out: bufio.NewWriter(&sent)}).write(kindMessage, []byte("token 7")))
	read := func(data []byte) (kind, []byte, error) {
		return (&wire{in: bufio.NewReader(bytes.NewReader(data))}).read(maxHello)
	}
	if k, body, err := read(sent.Bytes()); k != kindMessage || string(body) != "token 7" {
		t.Errorf("got frame %d: %s (%v)", k, body, err)
	}
	for bit := range 8 * sent.Len() {
		damaged := bytes.Clone(sent.Bytes())
		damaged[bit/8] ^= 1 << (bit % 8)
		if k, body, err := read(damaged); err == nil {
			t.Errorf("with bit %d flipped, got frame %d: %q", bit, k, body)
		}
	}
}

// The limits are those of docs/cluster.md. A frame is refused by its header, before memory is taken for it.
func TestFramesOverTheLimitTakeNoMemory(t *testing.T) {
	for limit, stated := range map[int]uint32{maxHello: 1 << 20, maxFrame: 1 << 30} {
		header := binary.LittleEndian.AppendUint32([]byte{byte(kindMessage)}, stated+1)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, _, err := (&wire{in: bufio.NewReader(bytes.NewReader(header))}).read(limit)
		runtime.ReadMemStats(&after)
		if err == nil || !strings.HasSuffix(err.Error(), fmt.Sprint("the limit is ", stated)) || after.TotalAlloc-before.TotalAlloc >= uint64(stated) {
			t.Errorf("a frame of %d bytes gave %v, and took %d bytes", stated+1, err, after.TotalAlloc-before.TotalAlloc)
		}
	}
	if err := (&wire{out: bufio.NewWriter(io.Discard)}).write(kindMessage, make([]byte, 1<<30+1)); err == nil {
		t.Error("a frame over the limit was sent")
	}
}

func TestARefusalStaysShort(t *testing.T) {
	c := Config{Nodes: Nodes{Count: 2}, Facts: map[string]string{}}
	for shard := range 100 {
		c.Facts[fmt.Sprint("shard ", shard)] = "here"
	}
	text := hello{Protocol: protocol, Nodes: 2, Node: 1, Locals: 1}.check(c).Error()
	if strings.Count(text, "shard") != 8 || !strings.HasSuffix(text, "and 92 more") {
		t.Errorf("got %s", text)
	}
}
