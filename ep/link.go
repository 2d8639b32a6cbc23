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

// MostSegments bounds a message's segments: a dispatch has rows, scales, ids and weights.
const MostSegments = 4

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
