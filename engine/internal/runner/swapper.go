package runner

import (
	"context"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/engine/internal/kvcache"
	"github.com/shunt/shunt/engine/internal/tier"
	"github.com/shunt/shunt/ops"
)

// swapper copies the rank's part of cache entries to and from host memory, beside its steps.
type swapper struct {
	ops.Swapper
	memory  *tier.Memory
	layout  kvcache.Layout
	tensors [][]ops.Tensor // of each region
	member  int
	// How many lanes copy out at once. Nobody waits for them, so those of all the node's ranks leave half its cores to the steps.
	outLanes int

	outs, ins tier.Queue
	life      context.Context //nolint:containedctx // it ends when the rank stops
	end       context.CancelFunc
}

func newSwapper(r *Rank, memory *tier.Memory, nodes []int) (_ *swapper, err error) {
	first := r.index - r.member()
	own := r.plan.HostTier.Only(func(member int) bool { return nodes == nil || nodes[first+member] == nodes[r.index] })
	s := &swapper{memory: memory, layout: own.Sized(memory.Handle.Size), member: r.member()}
	s.outLanes = min(max(runtime.GOMAXPROCS(0)/2/r.ranksOnNode(nodes), 1), ops.SwapLanes/2)
	if s.Swapper, err = ops.OpenSwapper(r.backend, r.swapStaging); err != nil {
		return nil, err
	}
	for _, region := range s.layout {
		s.tensors = append(s.tensors, r.shard.CacheTensors(region.Kind))
	}
	s.life, s.end = context.WithCancel(context.Background())
	return s, nil
}

// ranksOnNode counts the ranks of this one's node, given each rank's node, or nil if there is only one.
func (r *Rank) ranksOnNode(nodes []int) (ranks int) {
	for rank := range r.plan.Ranks {
		if nodes == nil || nodes[rank] == nodes[r.index] {
			ranks++
		}
	}
	return ranks
}

// HostTier names the memory that the rank swaps with. It is zero for none.
func (r *Rank) HostTier() tier.Handle {
	if r.swapper == nil {
		return tier.Handle{}
	}
	return r.swapper.memory.Handle
}

// HostCrowded reports whether the memory that the rank swaps with must stop growing. Any goroutine may call it.
func (r *Rank) HostCrowded() bool { return r.swapper.memory.Crowded() }

// Swap queues a swap and returns at once. Any goroutine may call it. Done is called from another, unless the rank has stopped.
func (r *Rank) Swap(swap kvcache.Swap, done func(error)) {
	s := r.swapper
	queue, lanes, move := &s.ins, ops.SwapLanes, s.SwapIn
	if swap.Out {
		queue, lanes, move = &s.outs, s.outLanes, s.SwapOut
	}
	queue.Add(func() {
		tasks, failed := errgroup.WithContext(s.life)
		tasks.SetLimit(lanes)
		for moves := swap.Moves; len(moves) > 0 && failed.Err() == nil; {
			e := s.nextEntries(moves)
			tasks.Go(func() error { return move(e) })
			moves = moves[len(e.Indexes):]
		}
		if err := tasks.Wait(); s.life.Err() == nil {
			done(err)
		}
	})
}

// nextEntries returns as many of the first moves as fill a lane, and at least one.
func (s *swapper) nextEntries(moves []kvcache.Move) ops.Entries {
	index := moves[0].Region
	region, e := s.layout[index], ops.Entries{Tensors: s.tensors[index]}
	offset, size := region.PartOffset(s.member), region.Parts[s.member]
	for i, m := range moves {
		if m.Region != index || i > 0 && int64(i+1)*size > ops.SwapLaneBytes {
			break
		}
		e.Indexes, e.Host = append(e.Indexes, m.Device), append(e.Host, s.memory.Entry(region, m.Host)[offset:][:size])
	}
	return e
}

// stop drops what is queued, and returns when nothing is being copied. A nil swapper has nothing to stop.
func (s *swapper) stop() {
	if s != nil {
		s.end()
		<-s.outs.Close()
		<-s.ins.Close()
	}
}
