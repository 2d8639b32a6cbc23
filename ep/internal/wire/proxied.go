package wire

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// Proxied is the wire whose slabs a goroutine carries. A rank packs them, announces them in host memory, and goes on. The goroutine
// copies each to its Landing, and then stores its flag. The receiver unpacks after its wait. Every message has slabs of its own.
type Proxied struct {
	Window  ops.Tensor
	Largest int // the bytes of a slab

	config  ep.Config
	module  Module
	used    ops.Tensor // as in kernels/slabs.cu
	batches map[batchKey]*proxiedBatch
}

type batchKey struct {
	buffer int
	phase  ops.Phase
}

type proxiedBatch struct {
	ep.Batch
	sends, receives []Transfer
	doorbells       ops.Tensor // pinned: a doorbell for each message
	seen            []uint64   // the flag that each last had
}

// doorbell is the twin of Doorbell in kernels/slabs.cu.
type doorbell struct {
	order, bytes, payload uint64
	flag                  atomic.Uint64
}

// NewProxied allocates the window and the slabs of a rank that can map only the windows of its domain.
func NewProxied(ctx context.Context, b *cuda.Backend, c ep.Config, rank int) (*Proxied, error) {
	traffic, err := Survey(c, rank, c.DomainOf(rank))
	if err != nil {
		return nil, err
	}
	module, err := b.Load(ctx, slabSource)
	if err != nil {
		return nil, err
	}
	a := &ops.Arena{Backend: b}
	p := &Proxied{Window: a.New(ops.U8, c.WindowSize()), config: c, module: module, used: a.New(ops.U64, ep.MaxRanks+1), batches: map[batchKey]*proxiedBatch{}}
	for _, batch := range traffic.Batches {
		proxied := &proxiedBatch{Batch: batch, doorbells: a.NewShared(ops.U8, max(len(batch.Messages), 1), int(unsafe.Sizeof(doorbell{}))), seen: make([]uint64, len(batch.Messages))}
		for _, m := range batch.Messages {
			proxied.sends = append(proxied.sends, Transfer{m.Peer, a.New(ops.U8, batch.PackedSize())})
		}
		for _, peer := range batch.From {
			proxied.receives = append(proxied.receives, Transfer{peer, a.New(ops.U8, batch.PackedSize())})
		}
		p.batches[batchKey{batch.Buffer, batch.Phase}], p.Largest = proxied, max(p.Largest, batch.PackedSize())
	}
	return p, a.Err
}

// Send implements ep.Wire.
func (p *Proxied) Send(batch ep.Batch) []ops.Op {
	proxied, args := p.batches[batchKey{batch.Buffer, batch.Phase}], newSlabArgs(batch, p.Window, p.used)
	messages, _ := slabTables(batch, proxied.sends, nil)
	return []ops.Op{
		p.module.Launch("pack", grid(p.config, batch, len(batch.Messages)), 32*blockWarps, args, messages),
		p.module.Launch("announce", [2]int{1, 1}, 32, args, messages, proxied.doorbells, p.used.Slice(ep.MaxRanks, ep.MaxRanks+1)),
	}
}

// Flush implements ep.Wire.
func (*Proxied) Flush(ep.Batch) []ops.Op { return nil }

// Verify implements ep.Wire. It has nothing to check, since a flag follows its slab, and unpacks.
func (p *Proxied) Verify(batch ep.Batch, _ ops.Await) []ops.Op {
	_, received := slabTables(batch, nil, p.batches[batchKey{batch.Buffer, batch.Phase}].receives)
	args := newSlabArgs(batch, p.Window, p.used)
	args.awaited = 1
	return []ops.Op{p.module.Launch("unpack", grid(p.config, batch, len(batch.From)), 32*blockWarps, args, received)}
}

// Announcement is a slab that is ready, cut to the bytes in use. If the flag is poison, there is only that to deliver.
type Announcement struct {
	Transfer
	Payload    int // the bytes of its parts
	Flag       uint64
	FlagOffset int

	batch batchKey
	order uint64
}

// Announced returns what the rank has announced since the last call, in order. One goroutine at a time may call it.
func (p *Proxied) Announced() (news []Announcement) {
	for key, batch := range p.batches {
		doorbells := ops.Elems[doorbell](batch.doorbells.Host)
		for i, send := range batch.sends {
			bell := &doorbells[i]
			flag := bell.flag.Load()
			if flag == batch.seen[i] {
				continue
			}
			batch.seen[i] = flag
			a := Announcement{Transfer: send, Flag: flag, FlagOffset: batch.Messages[i].FlagOffset, batch: key, order: ops.Poison}
			if flag < ops.Poison {
				a.Slab, a.Payload, a.order = send.Slab.Slice(0, int(bell.bytes)), int(bell.payload), bell.order
			}
			news = append(news, a)
		}
	}
	slices.SortFunc(news, func(a, b Announcement) int { return cmp.Compare(a.order, b.order) })
	return news
}

// Landing returns where a sender's slab goes.
func (p *Proxied) Landing(a Announcement, sender int) ops.Tensor {
	batch := p.batches[a.batch]
	return batch.receives[slices.Index(batch.From, sender)].Slab
}
