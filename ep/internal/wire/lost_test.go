//go:build cgo && linux

package wire

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/conformance"
	"github.com/shunt/shunt/ops"
)

// The values of Nic::Loss in testdata/emulator.cu.
const loseWholePuts, loseLastWords, loseManifests, loseQueue = 1, 2, 3, 4

// faultyNIC is a wire whose NIC loses writes in one phase, once the windows hold an earlier exchange's rows.
type faultyNIC struct {
	Puts
	phase ops.Phase
	loss  int32
	sent  *int // batches of that phase
}

func (w faultyNIC) Send(m ep.Batch) []ops.Op {
	const healthyBatches = 3
	setLoss := ops.Call{Do: func() {
		loss := &nicOf(w.Puts).loss
		*loss = 0
		if m.Phase != w.phase || len(m.Messages) == 0 {
			return
		}
		if *w.sent++; *w.sent > healthyBatches {
			*loss = w.loss
		}
	}}
	return append([]ops.Op{setLoss}, w.Puts.Send(m)...)
}

// trusting is a wire that takes a flag's word for its rows.
type trusting struct{ ep.Wire }

func (trusting) Verify(ep.Batch, ops.Await) []ops.Op { return nil }

// verifying is a wire that reports its lost writes. An emulated kernel cannot fail a CPU rank, so it tells the test.
type verifying struct {
	ep.Wire
	puts Puts
	lost func(mailbox, counts []int32)
}

func (w verifying) Verify(m ep.Batch, wait ops.Await) []ops.Op {
	return append(w.puts.Verify(m, wait), ops.Call{Do: func() {
		if mailbox := w.puts.Module.(*emulated).mailbox(); mailbox[1] == causeLostWrite {
			w.lost(slices.Clone(mailbox), slices.Clone(ops.Elems[int32](wait.Counts.Host)))
		}
	}})
}

// TestLostWritesYieldNoRow has one queue of a rank lose its puts, while the other still delivers puts and flags.
func TestLostWritesYieldNoRow(t *testing.T) {
	const culprit = 1
	emulate := buildEmulator(t)
	for _, throughput := range []bool{false, true} {
		c := conformance.Case{Config: conformance.StressConfig(1, 2, 1), Seed: 7}
		c.Rows = c.Config.LowLatencyRows
		if throughput {
			c.Config.LowLatencyRows, c.Config.RoundRows, c.Config.RoundBuffers = 0, c.Rows, 1
		}
		group := func(t *testing.T, phase ops.Phase, loss int32) ([]ops.Backend, []ep.Link, []Puts) {
			backends, links := emulateGroup(t, emulate, c.Config, fencedPuts)
			var puts []Puts
			for _, link := range links {
				puts = append(puts, link.Wire.(Puts))
			}
			links[culprit].Wire = faultyNIC{puts[culprit], phase, loss, new(int)}
			return backends, links, puts
		}
		for _, phase := range []ops.Phase{ops.PhaseDispatch, ops.PhaseCombine} {
			name := fmt.Sprintf("throughput=%t/%v", throughput, phase)
			t.Run(name+"/unverified, it gives wrong rows", func(t *testing.T) {
				backends, links, _ := group(t, phase, loseWholePuts)
				for rank := range links {
					links[rank].Wire = trusting{links[rank].Wire}
				}
				err := conformance.Together(backends, links, c.Check)
				if _, noticed := errors.AsType[*ops.ExchangeError](err); err == nil || noticed {
					t.Errorf("got %v, and should get a wrong result", err)
				}
			})
			for lossName, loss := range map[string]int32{"whole puts": loseWholePuts, "last words": loseLastWords, "manifests": loseManifests} {
				t.Run(name+"/"+lossName, func(t *testing.T) {
					backends, links, puts := group(t, phase, loss)
					type report struct{ mailbox, counts []int32 }
					reports := make(chan report, 64)
					for rank := range links {
						links[rank].Wire = verifying{links[rank].Wire, puts[rank], func(mailbox, counts []int32) {
							reports <- report{mailbox, counts}
							for _, b := range backends {
								b.Abort(ops.ErrLostWrite)
							}
						}}
					}
					_ = conformance.Together(backends, links, c.Check) // which rank ends first, and on what, is a race
					if len(reports) == 0 {
						t.Fatal("no rank noticed the loss")
					}
					first := <-reports
					if want := []int32{0, causeLostWrite, culprit, int32(phase)}; !slices.Equal(first.mailbox, want) || slices.Max(first.counts) != 0 {
						t.Errorf("the mailbox is %v and should be %v; the counts are %v and should be zero", first.mailbox, want, first.counts)
					}
				})
			}
		}
	}
}

// wideCase has two ranks whose messages are large enough for several queues. All tokens go to both.
func wideCase(t *testing.T) conformance.Case {
	placement, err := ep.Spread(2, 2)
	if err != nil {
		t.Fatal(err)
	}
	return conformance.Case{Rows: 40, Config: ep.Config{Placement: placement, Hidden: 4096, TopK: 2, Domains: []int{1, 1}, RoundRows: 40, Timeout: time.Minute}}
}

// afterFirstDispatch runs a case, and returns each rank's NIC as its first batch left it.
func afterFirstDispatch(t *testing.T, c conformance.Case) []emulatedNIC {
	backends, links := emulateGroup(t, buildEmulator(t), c.Config, signalledPuts)
	firsts := make([]emulatedNIC, len(links))
	for rank, link := range links {
		links[rank].Wire = observed{link.Wire, sync.OnceFunc(func() { firsts[rank] = *nicOf(link.Wire.(Puts)) })}
	}
	if err := conformance.Together(backends, links, c.Check); err != nil {
		t.Fatal(err)
	}
	return firsts
}

func TestPutsJoinRowsAndTakeEveryQueue(t *testing.T) {
	// A put holds 16 of the 40 rows. The ids and the weights take one each.
	if nic := afterFirstDispatch(t, wideCase(t))[0]; nic.puts != 3+2 || nic.queuesUsed != 0b111 {
		t.Errorf("the first dispatch made %d puts on the queues %b, and should make 5 on 111", nic.puts, nic.queuesUsed)
	}
}

// Between domains of an even size, all of a rank's gateways are even ranks, or all are odd.
func TestOneBatchTakesBothPortsAtBothEnds(t *testing.T) {
	for _, lowLatency := range []bool{false, true} {
		c := conformance.Case{Config: conformance.StressConfig(2, 2, 2), Rows: 6}
		if !lowLatency {
			c.Config.LowLatencyRows = 0
		}
		var sentOn, receivedOn [6]int32
		for rank, nic := range afterFirstDispatch(t, c) {
			for peer := range receivedOn {
				ports := nic.portsUsed >> (2 * peer) & 0b11
				sentOn[rank], receivedOn[peer] = sentOn[rank]|ports, receivedOn[peer]|ports
			}
		}
		if slices.Min(sentOn[:]) != 0b11 || slices.Min(receivedOn[:]) != 0b11 {
			t.Errorf("low latency: %t; the ranks sent on the ports %02b, and received on %02b", lowLatency, sentOn, receivedOn)
		}
	}
}

// observed is a wire that calls a function after each batch.
type observed struct {
	ep.Wire
	sent func()
}

func (w observed) Send(m ep.Batch) []ops.Op { return append(w.Wire.Send(m), ops.Call{Do: w.sent}) }

// Even a receiver that verifies nothing takes no row, since the flag lacks the dead queue's share.
func TestDeadQueueHoldsBackTheFlag(t *testing.T) {
	c := wideCase(t)
	c.Config.Timeout = time.Second
	backends, links := emulateGroup(t, buildEmulator(t), c.Config, signalledPuts)
	nicOf(links[1].Wire.(Puts)).loss, links[0].Wire = loseQueue, trusting{links[0].Wire}
	err := conformance.Together(backends, links, c.Check)
	if e, ok := errors.AsType[*ops.ExchangeError](err); !ok || !errors.Is(e, ops.ErrTimeout) {
		t.Errorf("got %v, and should get a timeout", err)
	}
}
