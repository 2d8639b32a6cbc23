//go:build cgo && linux

package wire_test

import (
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/conformance"
	"github.com/shunt/shunt/internal/ranktest"
	"github.com/shunt/shunt/ops"
)

// pair is a rank of two that have exchanged once.
type pair struct {
	step    func() error // one more exchange
	close   func() error
	fault   <-chan error
	waiting func() time.Duration
}

func newPair(t *testing.T, p path, g ep.Group, timeout time.Duration) pair {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	b := openGPU(t)
	transport, err := p.open(t.Context(), b, g)
	must(err)
	c := conformance.StressConfig(transport.Domains()...)
	c.Timeout = timeout
	link, err := transport.Connect(t.Context(), c)
	must(err)

	a, rows := &ops.Arena{Backend: b}, c.LowLatencyRows
	tokens := ep.Tokens{
		Rows: ops.Count{Live: a.New(ops.I32, 1), Max: rows}, Hidden: a.New(ops.BF16, rows, c.Hidden),
		IDs: a.New(ops.I32, rows, c.TopK), Weights: a.New(ops.F32, rows, c.TopK),
	}
	last := int32(c.Placement.Experts() - 1)
	a.Fill(tokens.Rows.Live, ops.Bytes([]int32{int32(rows)}))
	a.Fill(tokens.IDs, ops.Bytes(slices.Repeat([]int32{0, 1, last - 1, last}, rows)))
	h, err := ep.NewExchange(a, link).LowLatency(0, tokens)
	sum := ep.Sum{Scale: 1, Out: a.New(ops.BF16, rows, c.Hidden)}
	must(cmp.Or(err, a.Err))
	program, err := b.Record(slices.Concat(h.SendDispatch(), h.ReceiveDispatch(), h.SendCombine(), h.ReceiveCombine(sum))...)
	must(g.Barrier(t.Context(), err))
	value := float32(0)
	step := func() error {
		value++
		a.Fill(tokens.Hidden, ops.Bytes(slices.Repeat([]ops.BFloat16{ops.ToBF16(value)}, tokens.Hidden.Len())))
		return cmp.Or(a.Err, program.Run(), ops.Wait(b))
	}
	must(g.Barrier(t.Context(), step()))
	return pair{step, func() error { return errors.Join(transport.Close(), b.Close()) }, link.Fault, b.Waiting}
}

// blames returns the error of the next step, which must name rank 1.
func (p pair) blames(t *testing.T) error {
	t.Helper()
	start, err := time.Now(), p.step()
	t.Logf("verdict after %v: %v", time.Since(start), err)
	if e, ok := errors.AsType[*ops.ExchangeError](err); !ok || e.Peer != 1 {
		t.Errorf("got %v, and should get a failure of rank 1", err)
	}
	return err
}

// overPipes is a group of two that outlives the loss of one, as ranktest's does not.
func overPipes(rank int, in, out *os.File) ep.Group {
	encoder, decoder := gob.NewEncoder(out), gob.NewDecoder(in)
	return ep.Group{Rank: rank, Ranks: 2, Gather: func(_ context.Context, mine []byte) ([][]byte, error) {
		all := [][]byte{mine, mine}
		all[1-rank] = nil
		return all, cmp.Or(encoder.Encode(mine), decoder.Decode(&all[1-rank]))
	}}
}

func TestKilledPeer(t *testing.T) {
	const victim, timeout = "SHUNT_TEST_VICTIM", 3 * time.Second
	for _, p := range paths {
		if p.domain == 2 || p.env != nil {
			continue
		}
		t.Run(p.name, func(t *testing.T) {
			if os.Getenv(victim) != "" {
				g := overPipes(1, os.Stdin, os.NewFile(3, "to the survivor"))
				newPair(t, p, g, timeout)
				t.Fatal(g.Barrier(t.Context(), nil)) // it waits here to be killed
			}
			ranktest.Run(t, p.options(t, 1), func(t *testing.T, _ ep.Group) {
				theirIn, out, err := os.Pipe()
				in, theirOut, other := os.Pipe()
				peer := exec.CommandContext(t.Context(), os.Args[0], os.Args[1:]...)
				peer.Env, peer.ExtraFiles = append(os.Environ(), victim+"=1", p.hostID(1)), []*os.File{theirOut}
				peer.Stdin, peer.Stdout, peer.Stderr = theirIn, os.Stderr, os.Stderr
				if err := errors.Join(err, other, peer.Start(), theirIn.Close(), theirOut.Close()); err != nil {
					t.Fatal(err)
				}
				survivor := newPair(t, p, overPipes(0, in, out), timeout)
				t.Log("the peer ended:", peer.Process.Kill(), peer.Wait())
				_ = survivor.blames(t) // the deadline or the library may be first
				if err := survivor.close(); err != nil {
					t.Error(err)
				}
			})
		})
	}
}

func TestFailedCompletion(t *testing.T) {
	gin := pathNamed("gin")
	// With a queue of 2, a kernel is left waiting for room in it, and must trap.
	for name, queue := range map[string]string{"awaiting": "256", "putting": "2"} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("NCCL_GIN_PROXY_QUEUE_SIZE", queue)
			ranktest.Run(t, gin.options(t, 2), func(t *testing.T, g ep.Group) {
				p := newPair(t, gin, g, time.Minute)
				if g.Rank == 0 {
					t.Setenv("LOOPBACK_FAIL", t.TempDir())
					start, told := time.Now(), make(chan string, 1)
					go func() {
						fault := <-p.fault
						told <- fmt.Sprintf("%v, after %v", fault, time.Since(start))
					}()
					if err := p.blames(t); errors.Is(err, ops.ErrTimeout) || err == nil || !strings.Contains(err.Error(), "NCCL's asynchronous error") {
						t.Errorf("got %v, and should get NCCL's error", err)
					} else if fault := <-told; !strings.Contains(fault, "NCCL's asynchronous error") {
						t.Errorf("the link's fault is %s", fault)
					} else {
						t.Log("the link's fault:", fault)
					}
				}
				if err := g.Barrier(t.Context(), nil); err != nil {
					t.Error(err)
				}
				if err := p.close(); err != nil && name != "putting" {
					t.Error(err)
				}
			})
		})
	}
}

func pathNamed(name string) path {
	return paths[slices.IndexFunc(paths, func(p path) bool { return p.name == name })]
}

// TestLostWrite has rank 1's NIC lose the put that holds its tokens, and deliver their flag.
func TestLostWrite(t *testing.T) {
	gin := pathNamed("gin")
	ranktest.Run(t, gin.options(t, 2), func(t *testing.T, g ep.Group) {
		p := newPair(t, gin, g, time.Minute)
		if g.Rank == 1 {
			t.Setenv("LOOPBACK_LOSE", "1")
			if err := p.step(); !errors.Is(err, ops.ErrPeerFailed) {
				t.Errorf("the sender got %v, and should hear that its peer has failed", err)
			}
		} else if err := p.blames(t); !errors.Is(err, ops.ErrLostWrite) {
			t.Errorf("got %v, and should get a lost write", err)
		}
		if err := errors.Join(g.Barrier(t.Context(), nil), p.close()); err != nil {
			t.Error(err)
		}
	})
}

// TestOpenWaitShows holds rank 1 back until the host of rank 0 has seen its kernel wait.
func TestOpenWaitShows(t *testing.T) {
	puts := pathNamed("nvshmem-puts")
	ranktest.Run(t, puts.options(t, 2), func(t *testing.T, g ep.Group) {
		p := newPair(t, puts, g, time.Minute)
		done := make(chan error, 1)
		if g.Rank == 0 {
			go func() { done <- p.step() }()
			for p.waiting() < 300*time.Millisecond && len(done) == 0 {
				time.Sleep(time.Millisecond)
			}
		}
		if err := g.Barrier(t.Context(), nil); err != nil {
			t.Fatal(err)
		}
		if g.Rank == 1 {
			done <- p.step()
		}
		if err := <-done; err != nil || p.waiting() != 0 {
			t.Errorf("after the exchange the error is %v, and a wait of %v is open", err, p.waiting())
		}
		if err := errors.Join(g.Barrier(t.Context(), nil), p.close()); err != nil {
			t.Error(err)
		}
	})
}
