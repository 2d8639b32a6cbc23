package ep

import "github.com/shunt/shunt/ops"

// Member is a rank that wants to join a group.
type Member struct {
	Backend ops.Backend
	Config  Config
}

// Link is one rank's way to its group, as a transport supplies it.
type Link struct {
	Config Config
	Rank   int
	// Windows holds every rank's window, of Config.WindowSize zeroed bytes, as this rank addresses it. One that it cannot
	// address is the zero Tensor; it must lie in another domain.
	Windows []ops.Tensor
	// Wire reaches the windows that are absent.
	Wire Wire
	// Staging, if present, is the zeroed memory from which the wire sends. Without it, that comes from the exchange's arena.
	Staging ops.Tensor
	// FixedSizes says that each message takes the wire as long as the largest could. Low-latency mode, which has one for each
	// rank, then costs many times what throughput mode does. It is the same on all ranks.
	FixedSizes bool
	// Fault, unless nil, gets the fault of the network for which the transport has aborted the back end. A kernel that is stuck
	// inside a library can take seconds to report it.
	Fault <-chan error
}

// Wire carries bytes to windows that cannot be mapped. What is meant for them is first written to memory of the sender's.
type Wire interface {
	// Send returns the operations that deliver a batch. They wait for no peer, unless the wire needs both sides' help.
	// When they end, the batch's memory may be read until the addressees' next signal arrives.
	Send(Batch) []ops.Op
	// Flush returns the operations that precede the wait for the flags of a batch's senders. A wire that must wait for its rows
	// before it can send their flags may hold those back until then. Any other returns none.
	Flush(Batch) []ops.Op
	// Verify returns the operations that follow the wait for the flags of a batch's senders. Unless all their rows have come,
	// those fail the rank with ops.ErrLostWrite, and zero the wait's counts as a wait that fails does. A wire on which
	// a flag cannot arrive without its rows returns none.
	Verify(Batch, ops.Await) []ops.Op
}

// Batch is what a rank sends at one point of an exchange. Every rank sends the same batches in the same order.
type Batch struct {
	Buffer   int // of the window. For each buffer and phase, one batch at most has messages
	Phase    ops.Phase
	Messages []Message // one at most for each peer
	MaxRows  int       // no message's count is larger; the same on all ranks

	// This rank receives a message from each rank in From. None holds more than MaxRows rows of
	// RowBytes in all its segments together, in at most RowParts parts.
	From               []int
	RowBytes, RowParts int
}

// PackedSize returns the bytes that hold any of the batch's messages, with 32 for a header and 16 to say where each part goes.
// Parts are aligned to 16 bytes, as outputs are by themselves.
func (b Batch) PackedSize() int {
	perPart := 16
	if b.Phase == ops.PhaseDispatch {
		perPart += 12
	}
	return aligned(32 + b.MaxRows*(b.RowBytes+b.RowParts*perPart))
}

// Message is the part of a batch for one peer. Its flag must not become visible there before its segments, unless Verify would notice.
type Message struct {
	Peer       int
	Count      ops.Tensor // I32 [1]: the live rows of each segment
	Segments   []Segment
	Flag       ops.Tensor // U64 [1]
	FlagOffset int
}

// Segment is a part of a peer's window, of which the live and picked rows are to be copied there.
type Segment struct {
	Data    ops.Tensor // [capacity, width], or [capacity, parts, width] if choices are picked
	Offset  int        // of the part's first byte in the window
	Pick    Pick
	Choices ops.Tensor // I32 [capacity, topK], in which ops.NoExpert is no choice
}

// Pick says which parts of a segment hold data.
type Pick uint8

// The picks. A wire may copy more of a segment's rows than was picked, but never more of its choices, since the others
// belong to other senders.
const (
	EveryRow    Pick = iota
	ChosenRows       // those with a choice
	EveryChoice      // Data[t, k] for each choice k
	FirstChoice      // Data[t, 0] of each row with a choice. It goes to [t, k] of a part for all choices, where k is the first
)

// Batches returns every batch that this rank gives its wire, at its largest.
func (x *Exchange) Batches() (all []Batch) {
	for _, c := range x.channels {
		if c == nil {
			continue
		}
		for _, l := range []leg{c.outward, c.back, c.homeward} {
			if l.batch.MaxRows = c.capacity; l.wired() {
				all = append(all, l.batch)
			}
		}
	}
	return all
}

// StagingSize returns the bytes that this rank needs of Link.Staging.
func (x *Exchange) StagingSize() int { return x.staged }

// WireSize bounds the bytes that a GPU transport's Connect takes for this rank's batches, besides the window and the staging. That is a
// manifest for every message and those of all ranks, or else a slab for each addressee and sender of the largest batches.
func (x *Exchange) WireSize() int {
	const perMessage = 512 // for headers and alignment
	c, batches := x.link.Config, x.Batches()
	var manifests, out, in int
	for _, m := range batches {
		manifests += len(m.Messages) * (c.ManifestSize(m.Buffer) + perMessage)
		out, in = max(out, len(m.Messages)*m.PackedSize()), max(in, len(m.From)*m.PackedSize())
	}
	for buffer := 0; buffer < WindowBuffers && len(batches) > 0; buffer++ {
		manifests += 2 * len(x.link.Windows) * c.ManifestSize(buffer)
	}
	return max(manifests, out+in)
}

// QueueDepth is the puts that a GPU transport asks for in each of its queues, so that a round's are posted without waiting for room.
const QueueDepth = 1024

// QueuesPerPeer returns how many queues a GPU transport asks for to each peer. They take memory, and a NIC has up to 4 ports.
func QueuesPerPeer(ranks int) int {
	if ranks > 64 {
		return 4
	}
	return 8
}

// QueuesSize returns the bytes of a GPU that NCCL takes for those queues. Each is three queue pairs, with 64 bytes for a put and 64 for
// its completion.
func QueuesSize(ranks int) int { return ranks * QueuesPerPeer(ranks) * 3 * QueueDepth * (64 + 64) }

// MostSegments bounds a message's segments: a dispatch has rows, scales, ids and weights.
const MostSegments = 4

// ManifestSize returns the bytes of a list of the parts that one message of a buffer may have, with 16 for each and for
// a header. The wire of puts sends such a list with the flag, for its Verify.
func (c Config) ManifestSize(buffer int) int {
	return 16 * (1 + c.capacityOf(buffer)*max(MostSegments, c.TopK))
}
