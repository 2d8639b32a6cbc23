package cuda

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/shunt/shunt/ops"
)

// This file and module.go are what a transport needs to add its own work to a program.

// extension is an operation that only this back end runs. It overlaps with neither neighbour.
type extension struct {
	ops.Op
	queue func(*Backend, launch) error
	args  []any
	once  bool
}

// Call returns an operation whose work is what queue puts on the back end's Stream. Record calls it once, while it
// captures that stream.
func Call(queue func() error) ops.Op {
	return extension{queue: func(*Backend, launch) error { return queue() }, once: true}
}

// Launch returns the operation that runs one of the module's kernels. An argument is a tensor, a value laid out as its
// C++ twin, or a []byte, for which the kernel gets the address of a constant copy. The rank's Health, of
// kernels/health.cuh, follows them.
func (m *Module) Launch(name string, grid [2]int, threads int, args ...any) ops.Op {
	return extension{args: args, queue: func(b *Backend, l launch) error {
		k := m.kernels[name]
		if k == nil {
			return fmt.Errorf("the module has no kernel %s", name)
		}
		l.blocks, l.blockRows, l.threads = grid[0], grid[1], threads
		if err := b.queue(k, l, false); err != nil {
			return fmt.Errorf("launching %s: %w", name, err)
		}
		return nil
	}}
}

func (p *planner) extend(op extension) {
	args := slices.Clone(op.args)
	for i, arg := range args {
		if table, ok := arg.([]byte); ok {
			args[i] = p.constant(table)
		}
	}
	p.launches = append(p.launches, launch{foreign: op.queue, needsGraph: op.once, args: append(args, p.health), exclusive: true})
}

// constant returns the address of a table, which all of a back end's programs share.
func (p *planner) constant(table []byte) uint64 {
	if p.arena.Backend == nil {
		return 0
	}
	name := "constant " + string(table)
	if !p.scratches[name].Present() {
		t := p.arena.New(ops.U8, len(table))
		p.arena.Fill(t, table)
		if p.arena.Err == nil {
			p.scratches[name] = t
		}
	}
	return p.scratches[name].Addr
}

// Stream returns the back end's CUstream.
func (b *Backend) Stream() uintptr { return b.stream.Handle() }

// MakeCurrent makes the card that of the calling thread, to which the goroutine must be locked.
func (b *Backend) MakeCurrent() error { return b.explain(b.card.MakeCurrent()) }

// Clear zeroes memory that another library has allocated, and waits until that is done.
func (b *Backend) Clear(t ops.Tensor) error {
	return b.explain(cmp.Or(b.stream.Clear(t.Addr, t.Size()), b.stream.Wait()))
}

// AllocHost returns zeroed host memory that kernels can address. It lives until the process ends, so that a watchdog may
// outlive the back end.
func (b *Backend) AllocHost(size int) (ops.Tensor, error) {
	pinned, err := b.card.AllocPinned(size)
	clear(pinned)
	return ops.Tensor{DType: ops.U8, Shape: []int{size}, Host: pinned, Addr: pinned.Addr()}, b.explain(err)
}

// Failed reports whether the rank has failed or been aborted. It waits for nothing, and any goroutine may call it.
func (b *Backend) Failed() bool {
	b.health.mu.Lock()
	defer b.health.mu.Unlock()
	return b.health.cause != nil || b.health.mailbox.cause.Load() != 0
}

// Waiting returns for how long a kernel has been waiting for a peer, or 0 if none has for more than a moment. Like
// Failed, it waits for nothing.
func (b *Backend) Waiting() time.Duration {
	b.health.mu.Lock()
	defer b.health.mu.Unlock()
	return time.Duration(b.health.mailbox.waiting.Load())
}

// Ordinal returns the card's number, as in Options.Device.
func (b *Backend) Ordinal() int { return b.card.ordinal }

// PCIAddress returns the card's, as sysfs writes it.
func (b *Backend) PCIAddress() string { return b.card.PCIAddress }
