package paced

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"runtime"
	"time"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/internal/wire"
	"github.com/shunt/shunt/ops"
)

// gpuNIC is a stream of its own on the ranks' card, and what it sends for one rank.
type gpuNIC struct {
	*nic
	stream *cuda.Backend
	wire   *wire.Proxied
	bounce ops.Tensor // pinned, for the largest slab
}

// connectGPUs is connectCPUs for ranks that share a card.
func (n *Network) connectGPUs(ctx context.Context, members []ep.Member, nics []*nic) (links []ep.Link, windows []ops.Tensor, err error) {
	all := make([]*gpuNIC, len(members))
	for rank, m := range members {
		if all[rank], err = n.newGPUNIC(ctx, m, rank, nics[rank]); err != nil {
			return nil, nil, fmt.Errorf("rank %d's wire: %w", rank, err)
		}
		links, windows = append(links, ep.Link{Wire: all[rank].wire}), append(windows, all[rank].wire.Window)
	}
	n.running.Go(func() { n.poll(ctx, all) })
	return links, windows, nil
}

func (n *Network) newGPUNIC(ctx context.Context, m ep.Member, rank int, pace *nic) (*gpuNIC, error) {
	gpu, ok := m.Backend.(*cuda.Backend)
	if !ok {
		return nil, fmt.Errorf("its back end is a %T, and must be package cuda's", m.Backend)
	}
	stream, err := cuda.New(cuda.Options{Device: gpu.Ordinal()})
	if err != nil {
		return nil, err
	}
	n.owners, n.streams = append(n.owners, stream), append(n.streams, stream)
	proxied, err := wire.NewProxied(ctx, stream, m.Config, rank)
	if err != nil {
		return nil, err
	}
	a := &ops.Arena{Backend: stream}
	return &gpuNIC{pace, stream, proxied, a.NewShared(ops.U8, proxied.Largest)}, a.Err
}

// poll hands each slab that a kernel has announced to its rank's NIC. It takes a core while there is traffic.
func (n *Network) poll(ctx context.Context, all []*gpuNIC) {
	const busyFor, nap = 100 * time.Millisecond, 100 * time.Microsecond
	held := make([][]wire.Announcement, len(all))
	for lastSeen := time.Now(); ctx.Err() == nil; runtime.Gosched() {
		fewest := math.MaxInt
		for rank, from := range all {
			if news := from.wire.Announced(); len(news) > 0 {
				held[rank], lastSeen = append(held[rank], news...), time.Now()
			}
			fewest = min(fewest, len(held[rank]))
		}
		for rank, from := range all {
			ready := len(held[rank])
			if n.Lockstep {
				ready = fewest
			}
			for _, slab := range held[rank][:ready] {
				from.post(lastSeen, from.transferOf(slab, rank, all[slab.Peer].wire))
			}
			held[rank] = held[rank][ready:]
		}
		if time.Since(lastSeen) > busyFor {
			time.Sleep(nap)
		}
	}
}

// transferOf only queues its copies, whose stream keeps the flag behind the rows. Waking from a wait would take as long as a short message.
func (g *gpuNIC) transferOf(slab wire.Announcement, rank int, to *wire.Proxied) transfer {
	return transfer{
		bytes: slab.Payload,
		copyRows: func() error {
			if slab.Flag >= ops.Poison {
				return nil
			}
			bounce := g.bounce.Slice(0, slab.Slab.Size())
			return cmp.Or(g.stream.Copy(bounce, slab.Slab), g.stream.Copy(to.Landing(slab, rank), bounce))
		},
		storeFlag: func() error {
			return g.stream.Write(to.Window.View(slab.FlagOffset, ops.U64, 1), ops.Bytes([]uint64{slab.Flag}))
		},
	}
}
