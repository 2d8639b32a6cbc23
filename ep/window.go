package ep

import (
	"math"

	"github.com/shunt/shunt/ops"
)

// WindowBuffers is the most buffers that a window has: two for low-latency mode, and then those of throughput mode. A team's board
// may follow. The layout is the same on every rank and back end.
const WindowBuffers = lowLatencyBuffers + MaxRoundBuffers

const (
	lowLatencyBuffers = 2
	firstRoundBuffer  = lowLatencyBuffers // its index
)

// buffer is the memory that a rank's peers write into during one exchange. Each element has one writer at a time.
// Each origin has rows of its own, so nobody needs to know another's counts before writing.
type buffer struct {
	flags ops.Tensor // U64: all those below

	inbox      ops.Inbox  // [ranks, capacity, ...], by origin
	dispatched ops.Tensor // U64 [ranks], by origin
	outputs    ops.Tensor // BF16 [capacity, topK, hidden], for the owner's tokens; with Compact, what each domain returns for its rows
	combined   ops.Tensor // U64 [ranks+1], by the owner's targets, and with Compact then its own

	// The same for a gateway, with a first axis for the origins that it serves.
	transit     ops.Inbox
	transited   ops.Tensor
	relay       ops.Tensor
	relayedFrom ops.Tensor // U64 [members * origins], by member of the domain and then origin
}

// shapeOf returns a buffer's capacity, which is 0 if it is not used, and the topology by which its tokens travel.
func (c Config) shapeOf(buffer int) (int, topology) {
	if buffer < firstRoundBuffer {
		return c.capacityOf(buffer), newTopology(c.Placement.Ranks(), nil)
	}
	return c.capacityOf(buffer), newTopology(c.Placement.Ranks(), c.Domains)
}

func (c Config) capacityOf(buffer int) int {
	switch {
	case buffer < firstRoundBuffer:
		return c.LowLatencyRows
	case buffer < firstRoundBuffer+c.roundBuffers():
		return c.RoundRows
	}
	return 0
}

func (c Config) outputsShape(buffer int) []int {
	switch capacity := c.capacityOf(buffer); {
	case buffer < firstRoundBuffer || !c.compacts():
		return []int{capacity, c.TopK, c.Hidden}
	case c.sums():
		return []int{len(c.Domains), capacity, 1, c.Hidden}
	default:
		return []int{len(c.Domains), capacity, c.TopK, c.Hidden}
	}
}

func (c Config) roundBuffers() int { return max(c.RoundBuffers, 1) }

// WindowSize returns the bytes of one rank's window. It does not depend on the number of experts.
func (c Config) WindowSize() int {
	_, size := c.layBoard(unmapped)
	return size
}

// unmapped stands for a window that this rank cannot address. Its views tell their offsets.
var unmapped = ops.Tensor{DType: ops.U8, Shape: []int{math.MaxInt}, Addr: 1}

func offsetOf(view ops.Tensor) int { return int(view.Addr - unmapped.Addr) }

// carver divides memory into aligned parts.
type carver struct {
	memory ops.Tensor
	used   int
}

func (c *carver) next(dtype ops.DType, shape ...int) ops.Tensor {
	part := c.memory.View(c.used, dtype, shape...)
	c.used += aligned(part.Size())
	return part
}

func aligned(size int) int { return (size + 255) / 256 * 256 }

// staging hands out the memory that stands for parts of windows which cannot be mapped: from Link.Staging, or else from an arena.
type staging struct {
	carver
	arena *ops.Arena
}

func (s *staging) like(part ops.Tensor) ops.Tensor {
	if s.memory.Present() {
		return s.next(part.DType, part.Shape...)
	}
	s.used += aligned(part.Size())
	return s.arena.New(part.DType, part.Shape...)
}

// layout divides memory into buffers, and returns how much of it they take.
//
// Between domains, the inbox and the relay are by far the largest parts. Only a rank's own domain writes to them, and only while
// it serves a round, so the buffers of throughput mode share them.
func (c Config) layout(memory ops.Tensor) (buffers [WindowBuffers]buffer, size int) {
	w := &carver{memory: memory}
	next := w.next
	for i := range firstRoundBuffer + c.roundBuffers() {
		capacity, t := c.shapeOf(i)
		inbox := func(sources int) (b ops.Inbox) {
			if c.Precision == BF16 {
				b.Rows = next(ops.BF16, sources, capacity, c.Hidden)
			} else {
				b.Rows, b.Scales = next(ops.U8, sources, capacity, c.Hidden), next(ops.F32, sources, capacity, ops.ScaleBlocks(c.Hidden))
			}
			b.IDs, b.Weights = next(ops.I32, sources, capacity, c.TopK), next(ops.F32, sources, capacity, c.TopK)
			return b
		}
		served, members := t.extremes()
		ranks := len(t)
		gateways := 2*ranks + 1 // where their flags begin
		flags := next(ops.U64, gateways+served+members*served)
		b := buffer{
			flags: flags, dispatched: flags.Slice(0, ranks), combined: flags.Slice(ranks, gateways),
			transited: flags.Slice(gateways, gateways+served), relayedFrom: flags.Slice(gateways+served, flags.Len()),
			outputs: next(ops.BF16, c.outputsShape(i)...), transit: inbox(served),
		}
		if i > firstRoundBuffer && t.forwards() {
			b.inbox, b.relay = buffers[firstRoundBuffer].inbox, buffers[firstRoundBuffer].relay
		} else {
			b.inbox, b.relay = inbox(ranks), next(ops.BF16, served, capacity, c.TopK, c.Hidden)
		}
		buffers[i] = b
	}
	return buffers, w.used
}
