package tcp

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/conformance"
	peerwindows "github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/internal/cluster/pinned"
	"github.com/shunt/shunt/internal/ranktest"
	"github.com/shunt/shunt/ops"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestConformance(t *testing.T) {
	ranktest.Conformance(t, ranktest.Options{Ranks: 8}, ranktest.Suite{Backend: backendtest.CPU, Open: Open})
}

func TestAcrossNamespaces(t *testing.T) {
	network := ranktest.NewNetwork(t, 4)
	ranktest.Conformance(t, ranktest.Options{Ranks: 4, Prefix: network.Prefix, Address: network.Address},
		ranktest.Suite{Backend: backendtest.CPU, Open: Open, Select: ranktest.Named("replicas", "FP8/")})
}

// mixed has the layout of a cluster of GPUs: windows are mapped within a case's domains, and tcp joins those.
type mixed struct {
	ops.Backend
	near, far ep.Transport
	window    ops.Tensor
}

func (m *mixed) Alloc(ops.DType, ...int) (ops.Tensor, error) { return m.window, nil }
func (m *mixed) Domains() []int                              { return nil }
func (m *mixed) Close() error                                { return errors.Join(m.far.Close(), m.near.Close()) }

func (m *mixed) Connect(ctx context.Context, c ep.Config) (ep.Link, error) {
	near := must(m.near.Connect(ctx, c))
	m.window = near.Windows[near.Rank]
	link := must(m.far.Connect(ctx, c))
	for _, rank := range c.DomainOf(link.Rank).Ranks() {
		link.Windows[rank] = near.Windows[rank]
	}
	return link, nil
}

func TestWireBetweenMappedDomains(t *testing.T) {
	ranktest.Conformance(t, ranktest.Options{Ranks: 6}, ranktest.Suite{
		Backend: backendtest.CPU, Select: ranktest.Named("domains", "replicas", "nothing"),
		Open: func(ctx context.Context, b ops.Backend, g ep.Group) (ep.Transport, error) {
			m := &mixed{Backend: b, near: must(peerwindows.Open(ctx, b, g))}
			m.far = must(Open(ctx, m, g))
			return m, nil
		},
	})
}

func TestBrokenConnectionEndsTheWaitAtOnce(t *testing.T) {
	ranktest.Run(t, ranktest.Options{Ranks: 2}, func(t *testing.T, g ep.Group) {
		b := backendtest.CPU(t)
		tr := must(Open(t.Context(), b, g))
		defer tr.Close()
		link := must(tr.Connect(t.Context(), conformance.StressConfig(1, 1)))
		if g.Rank == 1 {
			tr.(*transport).conns[0].Close()
			return
		}
		err := conformance.Stress(b, link, func() error { return nil }, 1)
		if !errors.Is(err, ops.ErrPeerFailed) || !strings.Contains(err.Error(), "the connection to rank 1 broke") {
			t.Errorf("got %v", err)
		}
	})
}

// Rank 1 is told that rank 0 listens where nobody answers.
func TestSilentLinkFailsOpenWithinTheGroupsPatience(t *testing.T) {
	ranktest.Run(t, ranktest.Options{Ranks: 2}, func(t *testing.T, g ep.Group) {
		silent, gather := must(net.Listen("tcp", "127.0.0.1:0")), g.Gather
		defer silent.Close()
		g.Gather = func(ctx context.Context, mine []byte) ([][]byte, error) {
			return gather(ctx, regexp.MustCompile(`"Address":"[^"]*"`).ReplaceAll(mine, fmt.Appendf(nil, `"Address":%q`, silent.Addr())))
		}
		g.Patience = 10 * time.Millisecond
		ctx, cancel := context.WithTimeoutCause(t.Context(), connecting/2, errors.New("the patience was ignored"))
		defer cancel()
		if _, err := Open(ctx, backendtest.CPU(t), g); !strings.Contains(fmt.Sprint(err), "rank 1: calling rank 0 at ") {
			t.Errorf("got %v", err)
		}
	})
}

// Before rank 1 calls rank 0, three others do: one says nothing, one speaks HTTP, and one has another key.
func TestOnlyRanksAreAnswered(t *testing.T) {
	ranktest.Run(t, ranktest.Options{Ranks: 2}, func(t *testing.T, g ep.Group) {
		gather, called := g.Gather, g.Rank == 0
		g.Gather = func(ctx context.Context, mine []byte) ([][]byte, error) {
			all, err := gather(ctx, mine)
			if called || err != nil {
				return all, err
			}
			called = true
			var first struct {
				Value struct {
					Address string
					Key     ed25519.PublicKey
				}
			}
			must(0, json.Unmarshal(all[0], &first))
			silent, plain := must(net.Dial("tcp", first.Value.Address)), must(net.Dial("tcp", first.Value.Address))
			t.Cleanup(func() { silent.Close() })
			must(io.WriteString(plain, "GET / HTTP/1.0\r\n\r\n"))
			other := must(tls.Dial("tcp", first.Value.Address, must(pinned.Config(ed25519.NewKeyFromSeed(make([]byte, 32)), first.Value.Key))))
			for _, conn := range []net.Conn{plain, other} {
				if n, err := conn.Read(make([]byte, 1)); err == nil {
					t.Errorf("a stranger got %d bytes", n)
				}
				conn.Close()
			}
			return all, nil
		}
		b := backendtest.CPU(t)
		tr := must(Open(t.Context(), b, g))
		defer tr.Close()
		must(0, conformance.Stress(b, must(tr.Connect(t.Context(), conformance.StressConfig(1, 1))), func() error { return nil }, 1))
	})
}

func TestMalformedFramesWriteNothing(t *testing.T) {
	for _, frame := range [][]byte{
		appendHeader(nil, verbPut, 60, 5), appendHeader(nil, verbPut, 8, math.MaxUint64), appendHeader(nil, verbPut, -1, 2),
		appendHeader(nil, verbSignal, 64, 1), appendHeader(nil, verbSignal, 4, 1), appendHeader(nil, 9, 0, 1),
	} {
		window := make([]byte, 64)
		err := deliver(window, bytes.NewReader(append(frame, "payload"...)))
		if err == nil || !strings.Contains(err.Error(), "malformed") || !bytes.Equal(window, make([]byte, 64)) {
			t.Errorf("%x gave %v, and left %x", frame, err, window)
		}
	}
}
