package wire

import (
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// PutKernels are the kernels of kernels/puts.cuh.
var PutKernels = []string{"post", "tell"}

// Outbox is the memory that puts are sent from, since a NIC reads only what its library has registered. It follows the
// window in one allocation. Each parcel has a box of its own, which is free again when the parcel's mail is.
type Outbox struct {
	End   int // of the allocation
	boxes map[address]box
}

// address tells a parcel from all others of a rank.
type address struct{ peer, flagOffset int }

type box struct{ offset, rows int }

// boxHeader holds the flag that was last sent.
const boxHeader = 16

// NewOutbox lays out the mails of a survey.
func NewOutbox(c ep.Config, mails []ep.Mail) Outbox {
	o := Outbox{End: c.WindowSize(), boxes: map[address]box{}}
	for _, m := range mails {
		for _, p := range m.Parcels {
			o.boxes[address{p.Peer, p.FlagOffset}] = box{o.End, m.MaxRows}
			_, size := pack(p, m.MaxRows, boxHeader)
			o.End += roundUp(size, 256)
		}
	}
	return o
}

func (o Outbox) table(m ep.Mail) []parcel {
	parcels := make([]parcel, len(m.Parcels))
	for i, p := range m.Parcels {
		b, surveyed := o.boxes[address{p.Peer, p.FlagOffset}]
		if !surveyed {
			panic("wire: a parcel that the survey did not find")
		}
		parcels[i], _ = pack(p, b.rows, boxHeader)
		parcels[i].box = uint64(b.offset)
	}
	return parcels
}

// Puts is the wire for a library that writes to a peer's window from inside a kernel.
type Puts struct {
	Config ep.Config
	Module Module // made from kernels/puts.cuh
	Outbox Outbox
	Pulse  *Pulse
	Memory ops.Tensor // the window, then the outbox; zeroed
	// Handles are whatever the module's Network needs.
	Handles [2]uint64
}

// putArgs is the twin of Puts in kernels/puts.cuh.
type putArgs struct {
	memory                  uint64
	handles                 [2]uint64
	nanoseconds             int64
	parcels, rows, phase, _ int32
}

// Carry implements ep.Wire.
func (w Puts) Carry(m ep.Mail) []ops.Op {
	if len(m.Parcels) == 0 {
		return nil
	}
	args := putArgs{
		memory: w.Memory.Addr, handles: w.Handles, nanoseconds: w.Config.Timeout.Nanoseconds(),
		parcels: int32(len(m.Parcels)), rows: int32(m.MaxRows), phase: int32(m.Phase),
	}
	const threads = 32 * (blockWarps + 1) // the last warp is the sentinel
	table := ops.Bytes(w.Outbox.table(m))
	return []ops.Op{
		w.Module.Launch("post", grid(w.Config, m, len(m.Parcels)), threads, args, table),
		w.Module.Launch("tell", [2]int{1, 1}, threads, args, table, w.Pulse.args),
	}
}
