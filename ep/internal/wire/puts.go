package wire

import (
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// PutKernels are the kernels of kernels/puts.cuh.
var PutKernels = []string{"put_rows", "put_flags", "verify_rows"}

// Puts is the wire for a library that writes to a peer's window from inside a kernel. Its kernels only post the puts, straight from
// the staging, so the rank goes on while the NIC sends.
//
// A peer's puts are spread over several queue pairs, and a library may tell a kernel nothing when one of those fails. So
// the flag may come without the rows. With it goes a manifest, which has a checksum for each row, and the receiver holds
// its window to that before anything reads one.
type Puts struct {
	Config ep.Config
	Rank   int
	Module Module // made from kernels/puts.cuh
	Outbox Outbox
	Pulse  *Pulse
	Memory ops.Tensor // as Outbox lays it out; zeroed
	// Handles are whatever the module's Network needs.
	Handles [2]uint64
	// Fences says that the Network's fence waits until all of the rank's puts have completed. Flags are then held back until the
	// rank has other cause to stop: before it sends outputs, by when the experts have given earlier puts time, or before it waits.
	Fences bool
}

// Attach makes this the wire of a link.
func (w Puts) Attach(link *ep.Link) {
	link.Wire, link.Staging = w, w.Memory.Slice(w.Outbox.staging, w.Outbox.End)
}

// putArgs is the twin of Puts in kernels/puts.cuh.
type putArgs struct {
	memory           uint64
	handles          [2]uint64
	nanoseconds      int64
	manifest, posted uint64
	rows, rowBytes   int32
	phase, firstPort int32
}

const putThreads = 32 * (blockWarps + 1) // the last warp is the sentinel

func (w Puts) args(batch ep.Batch) putArgs {
	return putArgs{
		memory: w.Memory.Addr, handles: w.Handles, nanoseconds: w.Config.Timeout.Nanoseconds(),
		manifest: uint64(w.Outbox.manifest(batch, w.Rank)), posted: uint64(w.Outbox.posted),
		rows: int32(batch.MaxRows), rowBytes: int32(batch.RowBytes), phase: int32(batch.Phase), firstPort: w.firstPort(batch),
	}
}

// firstPort differs between the batches that are in flight together. It also differs between a receiver's senders, whether they
// are the ranks of one domain or those of one rail.
func (w Puts) firstPort(batch ep.Batch) int32 {
	d := w.Config.DomainOf(w.Rank)
	return int32(batch.Buffer + int(batch.Phase) + d.Index + w.Rank - d.First)
}

// Send implements ep.Wire.
func (w Puts) Send(batch ep.Batch) []ops.Op {
	if len(batch.Messages) == 0 {
		return nil
	}
	rows := w.Module.Launch("put_rows", grid(w.Config, batch, len(batch.Messages)), putThreads, w.args(batch), ops.Bytes(w.Outbox.table(batch)))
	switch {
	case !w.Fences:
		return []ops.Op{rows, w.flags(batch, 0)}
	case batch.Phase == ops.PhaseCombine:
		return []ops.Op{w.flags(batch, 0), rows}
	}
	return []ops.Op{rows}
}

// Flush implements ep.Wire.
func (w Puts) Flush(batch ep.Batch) []ops.Op {
	if !w.Fences || len(batch.Messages) == 0 {
		return nil
	}
	return []ops.Op{w.flags(batch, w.Outbox.table(batch)[0].box)}
}

// flags sends the flags of all messages whose rows have been posted. Given a box, it does so only if that is among them.
func (w Puts) flags(batch ep.Batch, box uint64) ops.Op {
	return w.Module.Launch("put_flags", [2]int{1, 1}, putThreads, w.args(batch), box, w.Pulse.args)
}

// verifyArgs is the twin of Arrivals in kernels/manifest.cuh.
type verifyArgs struct {
	window, windowSize      uint64
	manifests, manifestSize uint64
	round, counts           uint64
	countsLen, phase        int32
}

// Verify implements ep.Wire.
func (w Puts) Verify(batch ep.Batch, wait ops.Await) []ops.Op {
	if len(batch.From) == 0 {
		return nil
	}
	args := verifyArgs{
		window: w.Memory.Addr, windowSize: uint64(w.Outbox.window),
		manifests: uint64(w.Outbox.manifest(batch, 0)), manifestSize: uint64(w.Config.ManifestSize(batch.Buffer)),
		round: wait.Round.Addr, counts: wait.Counts.Addr, countsLen: int32(wait.Counts.Len()), phase: int32(batch.Phase),
	}
	return []ops.Op{w.Module.Launch("verify_rows", grid(w.Config, batch, len(batch.From)), 32*blockWarps, args, rankTable(batch.From))}
}
