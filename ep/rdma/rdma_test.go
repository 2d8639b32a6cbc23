package rdma

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/conformance"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/internal/ranktest"
	sysfs "github.com/shunt/shunt/internal/rdma"
	"github.com/shunt/shunt/ops"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// needPort skips a test whose ranks would talk through a port of this host, if there is none.
func needPort(t *testing.T) {
	if _, err := sysfs.ChooseRoute(sysfs.Ports(sysfs.Sysfs), "", ""); err != nil {
		t.Skipf("%v; scripts/soft_roce.sh runs this test in a guest that has one", err)
	}
}

func TestConformance(t *testing.T) {
	needPort(t)
	t.Setenv("SHUNT_EXCHANGES", "") // that is for TestLongStress
	options, suite := ranktest.Options{Ranks: 8}, ranktest.Suite{Backend: backendtest.CPU, Open: Open}
	if testing.Short() {
		options.Ranks, suite.Select, suite.Exchanges = 3, ranktest.Named("top 1/", "powers of two"), -1
	}
	ranktest.Conformance(t, options, suite)
}

func TestLongStress(t *testing.T) {
	needPort(t)
	if os.Getenv("SHUNT_EXCHANGES") == "" {
		t.Skip("SHUNT_EXCHANGES does not say how many exchanges to run")
	}
	ranktest.Conformance(t, ranktest.Options{Ranks: 2}, ranktest.Suite{Backend: backendtest.CPU, Open: Open, Select: ranktest.Named()})
}

// pair connects two ranks, and returns a message with which each can write some rows to the end of the other's window.
// The even rows are chosen.
func pair(t *testing.T, g ep.Group, rows, width int) (ops.Backend, *transport, ep.Link, ep.Message) {
	// Opened twice, a port stands for two, each with keys and completions of its own.
	route := must(sysfs.ChooseRoute(sysfs.Ports(sysfs.Sysfs), "", ""))
	t.Setenv(DeviceVariable, route.Device+","+route.Device)
	b := backendtest.CPU(t)
	tr := must(Open(t.Context(), b, g)).(*transport)
	t.Cleanup(func() { must(0, tr.Close()) })
	c := conformance.StressConfig(1, 1)
	c.LowLatencyRows = 512
	link, a := must(tr.Connect(t.Context(), c)), &ops.Arena{Backend: b}
	segment := ep.Segment{Data: a.New(ops.U8, rows, width), Offset: len(tr.window) - rows*width, Pick: ep.ChosenRows, Choices: a.New(ops.I32, rows, 1)}
	m := ep.Message{Peer: 1 - g.Rank, Count: a.New(ops.I32, 1), Flag: a.New(ops.U64, 1), Segments: []ep.Segment{segment}}
	for row := range rows {
		ops.Elems[int32](segment.Choices.Host)[row] = -int32(row % 2)
	}
	for i := range segment.Data.Host {
		segment.Data.Host[i] = byte(1 + i%251)
	}
	ops.Elems[int32](m.Count.Host)[0], ops.Elems[uint64](m.Flag.Host)[0] = int32(rows), 1
	return b, tr, link, m
}

func (c *connection) signalsReceived() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.received
}

func TestFlagAwaitsTheSignalOfEachConnection(t *testing.T) {
	flags := make([]uint64, 2)
	p := &peer{window: ops.Bytes(flags), arrived: map[uint64]uint64{}}
	for i, step := range []struct {
		signal
		want [2]uint64
	}{
		{signal{0, 7, 2}, [2]uint64{0, 0}},
		{signal{8, 5, 1}, [2]uint64{0, 5}},
		{signal{0, 7, 2}, [2]uint64{7, 5}},
		{signal{0, 9, 3}, [2]uint64{7, 5}},
		{signal{0, ops.Poison, 1}, [2]uint64{ops.Poison, 5}},
		{signal{0, 9, 1}, [2]uint64{ops.Poison, 5}},
	} {
		if err := p.receive(step.signal); err != nil || [2]uint64(flags) != step.want {
			t.Errorf("after signal %d the flags are %v, want %v; the error is %v", i, flags, step.want, err)
		}
	}
}

func firstFlag(tr *transport) uint64 { return ops.Elems[atomic.Uint64](tr.window)[0].Load() }

func TestLargeMessagesAreWholeWhenTheirFlagComes(t *testing.T) {
	needPort(t)
	for name, shape := range map[string][2]int{"more writes than the queue holds": {6 * sendDepth, 16}, "a run of several writes": {1, 6*largestWrite + 8}} {
		t.Run(name, func(t *testing.T) {
			ranktest.Run(t, ranktest.Options{Ranks: 2}, func(t *testing.T, g ep.Group) {
				b, tr, link, m := pair(t, g, shape[0], shape[1])
				must(0, ops.Run(b, tr.Send(ep.Batch{Messages: []ep.Message{m}})...))
				for firstFlag(tr) == 0 {
					select {
					case err := <-link.Fault:
						t.Fatal(err)
					case <-time.After(100 * time.Microsecond):
					}
				}
				got, want := slices.Clone(tr.window[m.Segments[0].Offset:]), slices.Clone(m.Segments[0].Data.Host)
				for row := 1; row < shape[0]; row += 2 {
					clear(want[row*shape[1]:][:shape[1]])
				}
				if !slices.Equal(got, want) {
					t.Error("the window differs from the chosen rows")
				}
				must(0, g.Barrier(t.Context(), nil))
			})
		})
	}
}

// The second of rank 0's writes lies past rank 1's window. The first goes on another connection, whose signal arrives.
func TestNoFlagFollowsAFailedWrite(t *testing.T) {
	needPort(t)
	ranktest.Run(t, ranktest.Options{Ranks: 2}, func(t *testing.T, g ep.Group) {
		b, tr, link, m := pair(t, g, 3, largestWrite)
		m.Segments[0].Offset += 64
		if g.Rank == 0 {
			must(0, ops.Run(b, tr.Send(ep.Batch{Messages: []ep.Message{m}})...))
			if err := <-link.Fault; !strings.Contains(err.Error(), "remote access error") {
				t.Errorf("got %v", err)
			}
		}
		must(0, g.Barrier(t.Context(), nil))
		if g.Rank == 1 {
			for healthy := tr.peers[0].connections[0]; healthy.signalsReceived() == 0; {
				time.Sleep(time.Millisecond)
			}
			tr.stopReading() // every completion has been read
			if first := tr.window[m.Segments[0].Offset]; first != 1 || firstFlag(tr) != 0 {
				t.Errorf("the first row starts with %d, and the flag is %d", first, firstFlag(tr))
			}
		}
	})
}

// Rank 1 takes its window away, so that its NIC refuses the first row.
func TestFailedCompletionEndsTheWaitAtOnce(t *testing.T) {
	needPort(t)
	ranktest.Run(t, ranktest.Options{Ranks: 2}, func(t *testing.T, g ep.Group) {
		b := backendtest.CPU(t)
		tr := must(Open(t.Context(), b, g)).(*transport)
		defer tr.Close()
		link := must(tr.Connect(t.Context(), conformance.StressConfig(1, 1)))
		if g.Rank == 1 {
			must(0, tr.ports[0].Deregister(tr.ports[0].window))
		}
		must(0, g.Barrier(t.Context(), nil))
		if g.Rank == 0 {
			err := conformance.Stress(b, link, func() error { return nil }, 1)
			want := fmt.Sprintf("the RDMA connection to rank 1 through %v failed: remote access error (status 10", tr.ports[0])
			if _, failed := errors.AsType[*ops.ExchangeError](err); !failed || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v", err)
			}
		}
		must(0, g.Barrier(t.Context(), nil))
	})
}

func TestOpenFailsOnAllRanksIfOneHasNoPort(t *testing.T) {
	absent := func(rank int) []string { return [][]string{{DeviceVariable + "=absent0"}, nil}[rank] }
	ranktest.Run(t, ranktest.Options{Ranks: 2, Env: absent}, func(t *testing.T, g ep.Group) {
		if _, err := Open(t.Context(), backendtest.CPU(t), g); fmt.Sprint(err) != "rank 0: SHUNT_RDMA_DEVICE: this host has no RDMA port absent0" {
			t.Errorf("got %v", err)
		}
	})
}
