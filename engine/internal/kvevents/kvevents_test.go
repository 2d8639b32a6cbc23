package kvevents

import (
	"io"
	"log/slog"
	"net"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/go-zeromq/zmq4"
	"github.com/go-zeromq/zmq4/security/null"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/ops"
)

func runOf(s kvcache.Seq, pages int) kvcache.Run {
	tokens := make([]int32, pages*ops.PageSize)
	for i := range tokens {
		tokens[i] = int32(i)
	}
	return kvcache.Run{Keys: s.Keys(tokens), Tokens: tokens, Salt: s.Salt}
}

func evicted(to kvcache.Depth, keys ...kvcache.Key) (all []kvcache.Eviction) {
	for _, key := range keys {
		all = append(all, kvcache.Eviction{Key: key, Depth: to})
	}
	return all
}

func TestSubscriberHearsOnlyNews(t *testing.T) {
	const gpu, host, gone = kvcache.OnDevice, kvcache.InHostMemory, kvcache.Nowhere
	hashesOf := func(run kvcache.Run) []uint64 {
		return newView().update([]kvcache.Changes{{Used: []kvcache.Run{run}}})[0][1].([]uint64)
	}
	whole, other, salted := runOf(kvcache.Seq{}, 4), runOf(kvcache.Seq{Tenant: "other"}, 2), runOf(kvcache.Seq{Salt: "salt"}, 2)
	last := kvcache.Run{Parent: &whole.Keys[2], Keys: whole.Keys[3:], Tokens: whole.Tokens[48:]}
	v, h := newView(), hashesOf(whole)
	for _, c := range []struct {
		name    string
		used    []kvcache.Run
		evicted []kvcache.Eviction
		want    []event
	}{
		{"unknown pages", []kvcache.Run{last}, evicted(gone, whole.Keys...), nil},
		{"pages named twice", []kvcache.Run{runOf(kvcache.Seq{}, 3), runOf(kvcache.Seq{}, 2)}, evicted(gone, whole.Keys[1], whole.Keys[1]),
			[]event{blockStored(h[:3], nil, whole.Tokens[:48], gpu, ""), blockRemoved(h[1:2], gpu)}},
		{"a gap", []kvcache.Run{whole, last}, nil,
			[]event{blockStored(h[1:2], &h[0], whole.Tokens[16:32], gpu, ""), blockStored(h[3:], &h[2], whole.Tokens[48:], gpu, "")}},
		{"another tenant's copy", []kvcache.Run{other}, nil, nil},
		{"a move down", nil, evicted(host, whole.Keys...), []event{blockStored(h, nil, []int32{}, host, ""), blockRemoved(h[2:], gpu)}},
		{"one tenant in the place of another", nil, append(evicted(gone, whole.Keys[0]), evicted(host, other.Keys[0])...), []event{blockRemoved(h[:1], gpu)}},
		{"a move up", []kvcache.Run{last}, nil, []event{blockStored(h[3:], &h[2], whole.Tokens[48:], gpu, ""), blockRemoved(h[3:], host)}},
		{"a salt", []kvcache.Run{salted}, nil,
			[]event{{"BlockStored", hashesOf(salted), (*uint64)(nil), salted.Tokens, 16, nil, "GPU", nil, [][]string{{"salt"}, nil}}}},
	} {
		if got := v.update([]kvcache.Changes{{Used: c.used, Evicted: c.evicted}}); !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s:\n got %v\nwant %v", c.name, got, c.want)
		}
	}
	v.update([]kvcache.Changes{{Evicted: evicted(gone, slices.Concat(whole.Keys, other.Keys, salted.Keys)...)}})
	if len(v.pages)+len(v.counts) > 0 {
		t.Errorf("%v and %v are left", v.pages, v.counts)
	}
}

// called returns a publisher's connection to the test.
func called(t *testing.T) (*Publisher, net.Conn) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	p := Connect(listener.Addr().String(), "kv@pod@m", slog.New(slog.DiscardHandler))
	t.Cleanup(p.Close)
	conn, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	return p, conn
}

func TestStalledSubscriberIsDisconnected(t *testing.T) {
	p, conn := called(t)
	sub, err := zmq4.Open(conn, null.Security(), zmq4.Sub, nil, true, nil)
	if err != nil {
		t.Fatal(err)
	} else if err := sub.SendMsg(zmq4.NewMsgString("\x01kv@")); err != nil {
		t.Fatal(err)
	} else if _, err := sub.RecvMsg(); err != nil {
		t.Fatal(err)
	}
	run := runOf(kvcache.Seq{}, 4096)
	connected := func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return len(p.backlogs) > 0
	}
	for began := time.Now(); connected(); time.Sleep(time.Millisecond) {
		if time.Since(began) > time.Minute {
			t.Fatal("it is still connected")
		}
		p.Publish(kvcache.Changes{Used: []kvcache.Run{run}, Evicted: evicted(kvcache.Nowhere, run.Keys...)})
	}
	if _, err := io.Copy(io.Discard, conn); err != nil {
		t.Errorf("the connection did not end: %v", err)
	}
}

func TestTheSeventeenthSubscriberIsTurnedAway(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer Accept(listener, "kv@pod@m", slog.New(slog.DiscardHandler)).Close()
	for i := range 17 {
		conn, err := net.Dial("tcp", listener.Addr().String())
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		if _, err := conn.Read(make([]byte, 1)); (err == nil) != (i < 16) {
			t.Errorf("subscriber %d waited for a greeting, and got %v", i+1, err)
		}
	}
}

func TestMalformedHandshakeEndsOnlyItsConnection(t *testing.T) {
	greeting := make([]byte, greetingBytes)
	copy(greeting, "\xff\x00\x00\x00\x00\x00\x00\x00\x00\x7f\x03\x00NULL")
	for _, frame := range []string{"\x06\x00\x00\x10\x00\x00\x00\x00\x00", "\x04\x0c\x05READY\x01a\x7f\xff\xff\xff", "\x04\x07\x05READY\xf0"} {
		_, conn := called(t)
		if _, err := conn.Write(slices.Concat(greeting, []byte(frame))); err != nil {
			t.Fatal(err)
		} else if _, err := io.Copy(io.Discard, conn); err != nil {
			t.Errorf("%q: %v", frame, err)
		}
	}
}
