package cuda

import (
	"slices"

	"github.com/shunt/shunt/ops"
)

// barrier is a signal, a wait, one and then the other, or neither. With few tokens its launch would cost more than its work, so
// it joins a neighbour: a signal the end of the dispatch send, and a wait the start of a kernel of one block, or a few.
type barrier struct {
	signal *ops.Signal
	await  *ops.Await
}

// barrierAt returns the barrier with which a list begins, and the rest of the list.
func barrierAt(list []ops.Op) (b barrier, rest []ops.Op) {
	if signal, ok := first[ops.Signal](list); ok {
		b.signal, list = &signal, list[1:]
	}
	if await, ok := first[ops.Await](list); ok && (b.signal == nil || await.Round.Addr == b.signal.Round.Addr) {
		b.await, list = &await, list[1:]
	}
	return b, list
}

// flags returns how many it stores, and how many it awaits. Its block needs a thread for each.
func (b barrier) flags() (signals, awaits int) {
	if b.signal != nil {
		signals = len(b.signal.Flags)
	}
	if b.await != nil {
		awaits = b.await.Flags.Len()
	}
	return signals, awaits
}

func (b barrier) threads() int {
	signals, awaits := b.flags()
	return max(signals, awaits)
}

type signalArgs struct{ round, readers, counts, poison uint64 }

type awaitArgs struct {
	round, flags, counts, waited, idle, watch uint64
	nanoseconds                               int64
	phase, watched                            int32
}

// barrierArgs returns the constants and the Barrier of kernels/barrier.cuh.
func (p *planner) barrierArgs(b barrier) (constants, []int32) {
	signals, awaits := b.flags()
	shape := constants{"kSignals": signals, "kCounts": 1, "kAwaits": awaits}
	if b == (barrier{}) {
		return shape, make([]int32, 1)
	}
	head := struct {
		healthArgs
		signalArgs
		awaitArgs
	}{healthArgs: p.health}
	flags, peers := make([]uint64, max(signals, 1)), make([]int32, 2*ceilDiv(max(awaits, 1), 2)) // the struct ends on 8 bytes
	if s := b.signal; s != nil {
		head.signalArgs, shape["kCounts"] = signalArgs{s.Round.Addr, p.scratch("finished blocks", 4), s.Counts.Addr, ops.Poison + uint64(s.Rank)}, s.Counts.Len()
		for i, flag := range s.Flags {
			flags[i] = flag.Addr
		}
	}
	if a := b.await; a != nil {
		head.awaitArgs = awaitArgs{
			a.Round.Addr, a.Flags.Addr, a.Counts.Addr, a.Waited.Addr, a.Idle.Addr, a.Watch.Addr,
			a.Timeout.Nanoseconds(), int32(a.Phase), int32(a.Watch.Size() / 8),
		}
		copy(peers, int32s(a.Peers))
	}
	return shape, slices.Concat(words(head), words(flags...), peers)
}

func words[T any](values ...T) []int32 { return ops.Elems[int32](ops.Bytes(values)) }

// barrier gives a barrier a launch of its own.
func (p *planner) barrier(b barrier) {
	if b != (barrier{}) {
		shape, args := p.barrierArgs(b)
		p.add(launch{kernel: newKernel("exchange_barrier", shape), blocks: 1, threads: b.threads(), args: []any{args}, exclusive: true})
	}
}

// afterBarrier plans a barrier, and the operations after it that it can join. It returns the rest.
func (p *planner) afterBarrier(b barrier, list []ops.Op) []ops.Op {
	const fewRows = 2 // one block adds them up in turn
	if experts, ok := first[ops.Experts](list); ok && b.await != nil && experts.MaxRows > 0 {
		p.experts(b, nil, experts)
		return list[1:]
	}
	if s, rest, ok := sortPackAt(b.await, list); ok {
		p.barrier(barrier{signal: b.signal})
		p.sortPack(b.await, s, rest)
		return rest
	}
	c, ok := first[ops.Combine](list)
	if !ok || b.await == nil || c.Rows.Live.Addr != b.await.Counts.Addr || c.Rows.Max < 1 || c.Rows.Max > fewRows || b.threads() > rowThreads(c.Out.Dim(1)) {
		p.barrier(b)
		return list
	}
	if norm, ok := first[ops.Norm](list[1:]); ok && normReads(c, norm) {
		p.residual(b, &c, &norm, list[2:])
		return list[2:]
	}
	p.residual(b, &c, nil, nil)
	return list[1:]
}

// closingBarrier returns the part of the barrier after a dispatch send that its blocks of so many threads can run, and the rest of the
// list. It leaves a wait to the experts or to a sortPack, whose launch then overlaps the send.
func closingBarrier(op ops.DispatchSend, threads int, list []ops.Op) (barrier, []ops.Op) {
	const fewRows = 32
	b, rest := barrierAt(list)
	if b.signal == nil || op.Rows.Max > fewRows || b.threads() > threads {
		return barrier{}, list
	}
	_, experts := first[ops.Experts](rest)
	if _, _, packs := sortPackAt(b.await, rest); experts || packs {
		return barrier{signal: b.signal}, list[1:]
	}
	return b, rest
}
