package wire

import (
	"context"
	"io/fs"
	"slices"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

var slabSource = cuda.Source{Name: "slabs", Files: []fs.FS{Kernels}, Kernels: []string{"pack", "seal", "announce", "unpack", "publish"}}

// Transfer is a slab, and the rank that it goes to or comes from.
type Transfer struct {
	Peer int
	Slab ops.Tensor
}

// Slabs is the wire for a library that sends and receives buffers whose sizes the host knows. A slab describes
// itself, and is unpacked as soon as it is there, so all batches share the same memory.
type Slabs struct {
	config  ep.Config
	module  Module
	pulse   *Pulse
	window  ops.Tensor
	out, in ops.Tensor
	used    ops.Tensor // as in kernels/slabs.cu
	swap    func(sends, receives []Transfer) error
	call    func(func() error) ops.Op
}

// NewSlabs makes room for the batches of a survey. swap queues sends and receives, as one group, on the back end's stream.
// They may end early only after the back end's Abort.
func NewSlabs(ctx context.Context, b *cuda.Backend, c ep.Config, batches []ep.Batch, window ops.Tensor, pulse *Pulse,
	swap func(sends, receives []Transfer) error,
) (*Slabs, error) {
	module, err := b.Load(ctx, slabSource)
	if err != nil {
		return nil, err
	}
	s := &Slabs{config: c, module: module, pulse: pulse, window: window, swap: swap, call: cuda.Call}
	return s, s.allocate(b, batches)
}

func (s *Slabs) allocate(b ops.Backend, batches []ep.Batch) error {
	out, in := slabRoom(batches)
	a := ops.Arena{Backend: b}
	s.out, s.in, s.used = a.New(ops.U8, out), a.New(ops.U8, in), a.New(ops.U64, ep.MaxRanks)
	return a.Err
}

// slabRoom returns the most bytes that a batch sends, and the most that one receives.
func slabRoom(batches []ep.Batch) (out, in int) {
	for _, batch := range batches {
		out, in = max(out, len(batch.Messages)*batch.PackedSize()), max(in, len(batch.From)*batch.PackedSize())
	}
	return out, in
}

// slabHeader is the size of Slab in kernels/slabs.cu.
const slabHeader = 32

// slabArgs is the twin of Slabs there.
type slabArgs struct {
	window, used                                       uint64
	messages, senders, rows, firstUnit, phase, awaited int32
}

func newSlabArgs(batch ep.Batch, window, used ops.Tensor) slabArgs {
	return slabArgs{
		window: window.Addr, used: used.Addr, messages: int32(len(batch.Messages)), senders: int32(len(batch.From)),
		rows: int32(batch.MaxRows), firstUnit: int32(slabHeader/16 + batch.MaxRows*batch.RowParts), phase: int32(batch.Phase),
	}
}

// slabTables returns a batch's messages with their slabs, and the addresses of the slabs that it receives. Neither is empty.
func slabTables(batch ep.Batch, sends, receives []Transfer) (messages, received []byte) {
	described, addresses := make([]message, max(len(sends), 1)), make([]uint64, max(len(receives), 1))
	for i, send := range sends {
		described[i] = describe(batch.Messages[i], send.Slab.Addr)
	}
	for i, receive := range receives {
		addresses[i] = receive.Slab.Addr
	}
	return ops.Bytes(described), ops.Bytes(addresses)
}

// Rehearse queues each batch's sends and receives with nothing in them, so that the library connects to every peer and
// loads its kernels now.
func (s *Slabs) Rehearse(batches []ep.Batch) error {
	for _, batch := range batches {
		if err := s.swap(s.transfers(batch)); err != nil {
			return err
		}
	}
	return nil
}

func (s *Slabs) transfers(batch ep.Batch) (sends, receives []Transfer) {
	size := batch.PackedSize()
	for i, m := range batch.Messages {
		sends = append(sends, Transfer{m.Peer, s.out.View(i*size, ops.U8, size)})
	}
	for i, peer := range batch.From {
		receives = append(receives, Transfer{peer, s.in.View(i*size, ops.U8, size)})
	}
	return sends, receives
}

// Send implements ep.Wire. The library's kernel holds the stream until the slabs have crossed.
func (s *Slabs) Send(batch ep.Batch) []ops.Op {
	sends, receives := s.transfers(batch)
	messages, received := slabTables(batch, sends, receives)
	args, peers := newSlabArgs(batch, s.window, s.used), slices.Clone(batch.From)
	for _, send := range sends {
		peers = append(peers, send.Peer)
	}
	return []ops.Op{
		s.module.Launch("pack", grid(s.config, batch, len(sends)), 32*blockWarps, args, messages),
		s.module.Launch("seal", [2]int{1, 1}, 32*blockWarps, args, messages, received, s.pulse.args),
		s.call(func() error { return s.swap(sends, receives) }),
		s.module.Launch("unpack", grid(s.config, batch, len(receives)), 32*blockWarps, args, received),
		s.module.Launch("publish", [2]int{1, 1}, 32, args, received, rankTable(peers), s.pulse.args),
	}
}

// Flush implements ep.Wire.
func (*Slabs) Flush(ep.Batch) []ops.Op { return nil }

// Verify implements ep.Wire. A flag lies in the slab of its rows, and the library delivers a slab whole or not at all.
func (*Slabs) Verify(ep.Batch, ops.Await) []ops.Op { return nil }
