package wire

import (
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// Outbox lays out the memory that puts need besides the window. A NIC reaches only what its library has registered, so
// it all lies in one allocation:
//
//	window | received manifests, by buffer, phase and sender | posted boxes | a box for each message that this rank sends | staging
//
// The first two parts are the same on every rank. A box is free again when its batch's memory is, and holds a header and the
// message's manifest.
type Outbox struct {
	End int // of the allocation

	config                  ep.Config
	window, posted, staging int // the window's size, and the others' offsets
	boxes                   map[address]int
}

// address tells a message from all others of a rank.
type address struct{ peer, flagOffset int }

// These are the twins of kBoxHeader and of the size of Posted in kernels/puts.cuh.
const boxHeader, postedHeader = 64, 16

// NewOutbox lays out what a survey has found.
func NewOutbox(c ep.Config, s Traffic) Outbox {
	o := Outbox{config: c, window: c.WindowSize(), boxes: map[address]int{}}
	if o.End = o.window; len(s.Batches) == 0 {
		return o
	}
	o.posted = o.manifests(ep.WindowBuffers, ops.PhaseDispatch)
	o.End = o.posted + postedHeader
	for _, batch := range s.Batches {
		o.End += roundUp(8*len(batch.Messages), 16)
	}
	for _, batch := range s.Batches {
		for _, m := range batch.Messages {
			o.boxes[address{m.Peer, m.FlagOffset}] = o.End
			o.End += boxHeader + c.ManifestSize(batch.Buffer)
		}
	}
	o.staging = roundUp(o.End, 256)
	o.End = o.staging + s.Staging
	return o
}

// manifests returns the offset of rank 0's manifest for a buffer and a phase. Those of the other ranks follow it.
func (o Outbox) manifests(buffer int, phase ops.Phase) int {
	offset, ranks := o.window, o.config.Placement.Ranks()
	for earlier := range buffer {
		offset += 2 * ranks * o.config.ManifestSize(earlier)
	}
	if phase == ops.PhaseCombine {
		offset += ranks * o.config.ManifestSize(buffer)
	}
	return offset
}

// manifest returns the offset, in any rank's memory, of the manifest that a sender writes for a batch.
func (o Outbox) manifest(batch ep.Batch, sender int) int {
	return o.manifests(batch.Buffer, batch.Phase) + sender*o.config.ManifestSize(batch.Buffer)
}

func (o Outbox) table(batch ep.Batch) []message {
	messages := make([]message, len(batch.Messages))
	for i, m := range batch.Messages {
		box, surveyed := o.boxes[address{m.Peer, m.FlagOffset}]
		if !surveyed {
			panic("wire: a message that the survey did not find")
		}
		messages[i] = describe(m, uint64(box))
	}
	return messages
}
