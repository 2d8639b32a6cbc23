package paced

import (
	"bytes"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/conformance"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops"
)

func membersOf(t *testing.T, open backendtest.Open, c ep.Config) (backends []ops.Backend, members []ep.Member) {
	for rank := range c.Placement.Ranks() {
		backends = append(backends, open(t))
		members = append(members, ep.Member{Backend: backends[rank], Config: c})
	}
	return backends, members
}

func connect(t *testing.T, open backendtest.Open, c ep.Config, n *Network) ([]ops.Backend, []ep.Link) {
	backends, members := membersOf(t, open, c)
	t.Cleanup(func() {
		if err := n.Close(); err != nil {
			t.Error(err)
		}
	})
	links, err := n.Connect(members)
	if err != nil {
		t.Fatal(err)
	}
	return backends, links
}

func TestConformance(t *testing.T) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		for _, c := range conformance.Cases() {
			if len(c.Config.Domains) < 2 {
				continue
			}
			t.Run(c.Name, func(t *testing.T) {
				backends, links := connect(t, open, c.Config, New(1e9))
				if err := conformance.Together(backends, links, c.Check); err != nil {
					t.Error(err)
				}
			})
		}
	})
}

func TestBackToBack(t *testing.T) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		for name, config := range conformance.StressConfigs(1, 2, 1) {
			backends, links := connect(t, open, config, New(1e9))
			if err := conformance.Together(backends, links, func(b ops.Backend, link ep.Link, ready conformance.Barrier) error {
				return conformance.Stress(b, link, ready, conformance.Exchanges(120))
			}); err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
	})
}

// At a byte a second no row arrives, though every rank has sent its own and reached its wait.
func TestRowsTakeTheWiresTime(t *testing.T) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		c := conformance.Case{Config: conformance.StressConfig(1, 1), Rows: 6}
		c.Config.Timeout = 200 * time.Millisecond
		backends, links := connect(t, open, c.Config, New(1))
		if err := conformance.Together(backends, links, c.Check); !errors.Is(err, ops.ErrTimeout) {
			t.Errorf("got %v, want a timeout", err)
		}
	})
}

func TestTransfersQueueBehindEachOther(t *testing.T) {
	n, start := newNIC(1000, nil), time.Now()
	for _, posted := range []time.Duration{0, time.Second, 10 * time.Second} {
		n.post(start.Add(posted), transfer{bytes: 2000})
	}
	var got []float64
	for _, queued := range n.queued {
		got = append(got, queued.due.Sub(start).Seconds())
	}
	if want := []float64{2, 4, 12}; !slices.Equal(got, want) {
		t.Errorf("they are due after %v s, want %v", got, want)
	}
}

func TestRefusals(t *testing.T) {
	for _, c := range []struct {
		rate    float64
		domains []int
		want    string
	}{{0, []int{1, 1}, "rate is 0"}, {math.NaN(), []int{1, 1}, "rate is NaN"}, {1e9, []int{2}, "between domains"}} {
		_, members := membersOf(t, backendtest.CPU, conformance.StressConfig(c.domains...))
		if _, err := New(c.rate).Connect(members); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func TestLockstepHoldsAnEarlyRankBack(t *testing.T) {
	c, n := conformance.StressConfig(1, 1), New(1e9)
	n.Lockstep = true
	backends, links := connect(t, backendtest.GPU(t, cuda.Options{}), c, n)
	var sends []ops.Program
	for rank, b := range backends {
		a := &ops.Arena{Backend: b}
		h, err := ep.NewExchange(a, links[rank]).LowLatency(0, ep.Tokens{
			Rows: ops.Count{Live: a.New(ops.I32, 1), Max: 1}, Hidden: a.New(ops.BF16, 1, c.Hidden),
			IDs: a.New(ops.I32, 1, c.TopK), Weights: a.New(ops.F32, 1, c.TopK),
		})
		if err := errors.Join(err, a.Err); err != nil {
			t.Fatal(err)
		}
		send, err := b.Record(h.SendDispatch()...)
		if err != nil {
			t.Fatal(err)
		}
		sends = append(sends, send)
	}
	// flagsAfter counts the flags in rank 1's window, which holds nothing else, some time after a rank has sent no tokens.
	flagsAfter := func(rank int) int {
		err := errors.Join(sends[rank].Run(), ops.Wait(backends[rank]))
		time.Sleep(300 * time.Millisecond)
		window, other := ops.Download[byte](backends[1], links[1].Windows[1])
		if err := errors.Join(err, other); err != nil {
			t.Fatal(err)
		}
		return len(window) - bytes.Count(window, []byte{0})
	}
	if early, both := flagsAfter(0), flagsAfter(1); early != 0 || both != 2 {
		t.Errorf("rank 1 had %d flags before it had sent and %d after, and should have 0 and 2", early, both)
	}
}
