package host

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/shunt/shunt/ops"
)

func scatter(op ops.Scatter) {
	ids, places := ops.Elems[int32](op.IDs.Host), ops.Elems[ops.Place](op.Places.Host)
	topK, rowSize := op.IDs.Dim(1), op.In.Dim(1)*op.In.DType.Size()
	for rank := range op.ToRows {
		slots := ops.Elems[int32](op.ToSlots[rank].Host)
		for t := range Live(op.Rows) {
			wanted := false
			for i := t * topK; i < (t+1)*topK; i++ {
				slots[i] = ops.NoExpert
				if id := int(ids[i]); id >= 0 && id < len(places) && int(places[id].Rank) == rank {
					slots[i], wanted = places[id].Slot, true
				}
			}
			if wanted {
				copy(op.ToRows[rank].Host[t*rowSize:], op.In.Host[t*rowSize:(t+1)*rowSize])
			}
		}
	}
}

func (d *Device) signal(op ops.Signal) {
	if d.failure != nil {
		return
	}
	round, counts := &ops.Elems[uint32](op.Round.Host)[0], ops.Elems[uint32](op.Counts.Host)
	*round++
	for rank, flag := range op.Flags {
		ops.Elems[atomic.Uint64](flag.Host)[0].Store(uint64(*round)<<32 | uint64(counts[rank%len(counts)]))
	}
}

func (d *Device) await(op ops.Await) {
	round, counts := ops.Elems[uint32](op.Round.Host)[0], ops.Elems[uint32](op.Counts.Host)
	flags, start := ops.Elems[atomic.Uint64](op.Flags.Host), time.Now()
	for peer := 0; peer < len(flags) && d.failure == nil; {
		flag, waited := flags[peer].Load(), time.Since(start)
		switch {
		case d.aborted.Load():
			d.failure = &ops.WaitError{Peer: peer, Phase: op.Phase, Cause: ops.ErrAborted}
		case uint32(flag>>32) == round:
			counts[peer] = uint32(flag)
			peer++
		case waited > op.Timeout:
			d.failure = &ops.WaitError{Peer: peer, Phase: op.Phase, Cause: ops.ErrTimeout}
		case waited < spinTime:
			runtime.Gosched()
		default:
			time.Sleep(spinTime)
		}
	}
	if d.failure != nil {
		clear(counts)
	}
}

// spinTime is how long a wait polls before it leaves its core to the peers, which may need it.
const spinTime = 100 * time.Microsecond
