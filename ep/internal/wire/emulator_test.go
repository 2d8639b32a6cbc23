//go:build cgo && linux

package wire

import (
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"github.com/shunt/shunt/cpu"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/conformance"
	"github.com/shunt/shunt/internal/dl"
	"github.com/shunt/shunt/ops"
)

// buildEmulator compiles the kernels for the host. See testdata/emulator.cu.
func buildEmulator(t *testing.T) dl.Func {
	t.Helper()
	if _, err := exec.LookPath("c++"); err != nil {
		t.Skip(err)
	}
	folder := t.TempDir()
	health, err := os.ReadFile("../../../cuda/kernels/health.cuh")
	if err == nil {
		err = os.WriteFile(filepath.Join(folder, "health.cuh"), health, 0o600) // away from the real base.cuh
	}
	if err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(folder, "emulator.so")
	build := exec.CommandContext(t.Context(), "c++", "-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC",
		"-Ikernels", "-Itestdata", "-I"+folder, "-o", path, "-xc++", "testdata/emulator.cu")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	var api struct {
		Emulate dl.Func `c:"emulate"`
	}
	library, err := dl.Open(path)
	if err == nil {
		err = library.Bind(&api)
	}
	if err != nil {
		t.Fatal(err)
	}
	return api.Emulate
}

// emulated is a CPU rank whose tensors have addresses, and which runs a wire's kernels.
type emulated struct {
	ops.Backend
	t       *testing.T
	emulate dl.Func
	health  ops.Tensor // Health's state, and then its mailbox: abort, cause, peer, phase and waiting
	nic     ops.Tensor // as in testdata/emulator.cu
	pulse   Pulse
}

func newEmulated(t *testing.T, emulate dl.Func) *emulated {
	e := &emulated{Backend: cpu.New(cpu.Options{Threads: 1}), t: t, emulate: emulate}
	t.Cleanup(func() { e.Close() })
	e.health, e.nic, e.pulse.args.device, e.pulse.args.host = e.bytes(32), e.bytes(int(unsafe.Sizeof(emulatedNIC{}))), e.bytes(4).Addr, e.bytes(4).Addr
	return e
}

// The causes of kernels/health.cuh that these tests meet.
const causeAborted, causeLostWrite = 3, 5

func (e *emulated) mailbox() []int32 { return ops.Elems[int32](e.health.Host)[2:6] }

func (e *emulated) Alloc(dtype ops.DType, shape ...int) (ops.Tensor, error) {
	t, err := e.Backend.Alloc(dtype, shape...)
	t.Addr = uint64(uintptr(unsafe.Pointer(unsafe.SliceData(t.Host))))
	return t, err
}

func (e *emulated) bytes(size int) ops.Tensor {
	t, err := e.Alloc(ops.U8, size)
	if err != nil {
		e.t.Fatal(err)
	}
	return t
}

func (e *emulated) Launch(name string, grid [2]int, threads int, args ...any) ops.Op {
	return ops.Call{Do: func() {
		var pinner runtime.Pinner
		defer pinner.Unpin()
		var addresses []unsafe.Pointer
		for _, arg := range append(slices.Clone(args), [2]uint64{e.health.Addr, e.health.Addr + 8}) {
			if table, ok := arg.([]byte); ok {
				pinner.Pin(&table[0])
				arg = uintptr(unsafe.Pointer(&table[0]))
			} else if tensor, ok := arg.(ops.Tensor); ok {
				arg = tensor.Addr
			}
			value := reflect.New(reflect.TypeOf(arg))
			value.Elem().Set(reflect.ValueOf(arg))
			addresses = append(addresses, value.UnsafePointer())
		}
		e.emulate.Call(uintptr(unsafe.Pointer(dl.CString(name))), uintptr(grid[0]), uintptr(grid[1]), uintptr(threads), uintptr(unsafe.Pointer(&addresses[0])))
	}}
}

func (e *emulated) slabs(c ep.Config, batches []ep.Batch, window ops.Tensor, swap func(sends, receives []Transfer) error) *Slabs {
	s := &Slabs{config: c, module: e, pulse: &e.pulse, window: window, swap: swap, call: func(queue func() error) ops.Op {
		return ops.Call{Do: func() {
			if err := queue(); err != nil {
				e.t.Error(err)
			}
		}}
	}}
	if err := s.allocate(e, batches); err != nil {
		e.t.Fatal(err)
	}
	return s
}

// kind is a wire that can be emulated.
type kind string

const slabs, signalledPuts, fencedPuts kind = "slabs", "puts", "fenced puts"

// emulatedNIC is the twin of Nic in testdata/emulator.cu.
type emulatedNIC struct{ loss, fences, puts, queuesUsed, portsUsed int32 }

func nicOf(w Puts) *emulatedNIC { return &ops.Elems[emulatedNIC](w.Module.(*emulated).nic.Host)[0] }

// emulateGroup connects ranks that map only the windows of their own domains.
func emulateGroup(t *testing.T, emulate dl.Func, c ep.Config, k kind) ([]ops.Backend, []ep.Link) {
	ranks := c.Placement.Ranks()
	backends, links, memories := make([]ops.Backend, ranks), make([]ep.Link, ranks), make([]ops.Tensor, ranks)
	queues := make([]chan []byte, ranks*ranks) // by sender, then receiver
	for i := range queues {
		queues[i] = make(chan []byte) // as in NCCL, a send may wait for its receive
	}
	addresses := newEmulated(t, emulate).bytes(8 * ranks)
	for rank := range ranks {
		traffic, err := Survey(c, rank, c.DomainOf(rank))
		if err != nil {
			t.Fatal(err)
		}
		e, outbox := newEmulated(t, emulate), NewOutbox(c, traffic)
		backends[rank], memories[rank] = e, e.bytes(outbox.End)
		ops.Elems[uint64](addresses.Host)[rank] = memories[rank].Addr
		links[rank] = ep.Link{Config: c, Rank: rank, Windows: make([]ops.Tensor, ranks)}
		if k != slabs {
			puts := Puts{
				Config: c, Rank: rank, Module: e, Outbox: outbox, Pulse: &e.pulse, Memory: memories[rank],
				Handles: [2]uint64{addresses.Addr, e.nic.Addr}, Fences: k == fencedPuts,
			}
			if puts.Attach(&links[rank]); puts.Fences {
				nicOf(puts).fences = 1
			}
			continue
		}
		links[rank].Wire = e.slabs(c, traffic.Batches, memories[rank], func(sends, receives []Transfer) error {
			sent := make(chan bool)
			for _, m := range sends {
				go func() { queues[rank*ranks+m.Peer] <- slices.Clone(m.Slab.Host); sent <- true }()
			}
			for _, m := range receives {
				if slab := <-queues[m.Peer*ranks+rank]; copy(m.Slab.Host, slab) != max(len(slab), m.Slab.Size()) {
					t.Errorf("rank %d sent %d bytes, and rank %d receives %d", m.Peer, len(slab), rank, m.Slab.Size())
				}
			}
			for range sends {
				<-sent
			}
			return nil
		})
	}
	for rank := range ranks {
		for _, peer := range c.DomainOf(rank).Ranks() {
			links[rank].Windows[peer] = memories[peer].Slice(0, c.WindowSize())
		}
	}
	return backends, links
}

func TestKernelsOnTheHost(t *testing.T) {
	emulate, cases := buildEmulator(t), conformance.Cases()
	for seed := range uint64(10) {
		cases = append(cases, conformance.Random(seed))
	}
	for _, k := range []kind{slabs, signalledPuts, fencedPuts} {
		name := string(k)
		run := func(t *testing.T, c ep.Config, check func(ops.Backend, ep.Link, conformance.Barrier) error) {
			backends, links := emulateGroup(t, emulate, c, k)
			if err := conformance.Together(backends, links, check); err != nil {
				t.Fatal(err)
			}
		}
		for _, c := range cases {
			if len(c.Config.Domains) > 1 {
				t.Run(name+"/"+c.Name, func(t *testing.T) { run(t, c.Config, c.Check) })
			}
		}
		for stress, config := range conformance.StressConfigs(1, 2, 1) {
			t.Run(name+"/"+stress, func(t *testing.T) {
				run(t, config, func(b ops.Backend, link ep.Link, ready conformance.Barrier) error {
					return conformance.Stress(b, link, ready, conformance.Exchanges(60))
				})
			})
		}
	}

	t.Run("an aborted slab is not delivered", func(t *testing.T) {
		e := newEmulated(t, emulate)
		window, mailbox := e.bytes(64), e.mailbox()
		flag := e.bytes(8)
		flag.Host[0] = 1
		m := ep.Batch{Phase: ops.PhaseCombine, MaxRows: 1, RowParts: 1, From: []int{3, 5}, Messages: []ep.Message{{Peer: 3, Count: e.bytes(4), Flag: flag}}}
		s := e.slabs(ep.Config{}, []ep.Batch{m}, window, func(sends, receives []Transfer) error {
			copy(receives[0].Slab.Host, sends[0].Slab.Host)
			mailbox[0] = 1
			return nil
		})
		if err := ops.Run(e, s.Send(m)...); err != nil {
			t.Fatal(err)
		}
		if want := []int32{1, causeAborted, 5, int32(ops.PhaseCombine)}; !slices.Equal(mailbox, want) || slices.Max(window.Host) != 0 {
			t.Errorf("the mailbox is %v and should be %v; the window is %v", mailbox, want, window.Host)
		}
	})

	// The wait has ended well, so its counts stand, and the experts will read the window.
	t.Run("a slab whose flag has come is unpacked despite an abort", func(t *testing.T) {
		e := newEmulated(t, emulate)
		rows, count := e.bytes(16), e.bytes(4)
		copy(rows.Host, "a row of sixteen")
		count.Host[0] = 1
		m := ep.Batch{MaxRows: 1, RowParts: 1, RowBytes: 16, From: []int{1}, Messages: []ep.Message{
			{Peer: 1, Count: count, Flag: e.bytes(8), Segments: []ep.Segment{{Data: rows}}},
		}}
		slab := []Transfer{{1, e.bytes(m.PackedSize())}}
		batch := &proxiedBatch{Batch: m, sends: slab, receives: slab, doorbells: e.bytes(int(unsafe.Sizeof(doorbell{})))}
		used := e.bytes(8*(ep.MaxRanks+1)).View(0, ops.U64, ep.MaxRanks+1)
		p := &Proxied{Window: e.bytes(16), module: e, used: used, batches: map[batchKey]*proxiedBatch{{}: batch}}
		e.mailbox()[0] = 1
		if err := ops.Run(e, slices.Concat(p.Send(m), p.Verify(m, ops.Await{}))...); err != nil {
			t.Fatal(err)
		}
		if !slices.Equal(p.Window.Host, rows.Host) {
			t.Errorf("the window holds %q, and should hold %q", p.Window.Host, rows.Host)
		}
	})
}
