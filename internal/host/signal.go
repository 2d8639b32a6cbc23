package host

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/shunt/shunt/ops"
)

func (d *Device) signal(op ops.Signal) {
	round, counts := &ops.Elems[uint32](op.Round.Host)[0], ops.Elems[uint32](op.Counts.Host)
	*round++
	for i, flag := range op.Flags {
		value := uint64(*round)<<32 | uint64(counts[i%len(counts)])
		if d.failure != nil {
			value = ops.Poison + uint64(op.Rank)
		}
		ops.Elems[atomic.Uint64](flag.Host)[0].Store(value)
	}
}

func (d *Device) await(op ops.Await) {
	round, counts := ops.Elems[uint32](op.Round.Host)[0], ops.Elems[uint32](op.Counts.Host)
	flags, start := ops.Elems[atomic.Uint64](op.Flags.Host), time.Now()
	const missing = ^uint32(0)
	for i := range flags {
		counts[i] = missing
	}
	for d.failure == nil {
		// Every missing flag is looked at, since poison may come from any.
		waited, first := time.Since(start), -1
		for i := range flags {
			switch flag := flags[i].Load(); {
			case counts[i] != missing:
			case flag >= ops.Poison:
				d.fail(op.Peers[i], op.Phase, ops.ErrPeerFailed)
			case uint32(flag>>32) == round:
				counts[i] = uint32(flag)
				if op.Waited.Present() {
					ops.Elems[time.Duration](op.Waited.Host)[op.Peers[i]] += waited
				}
			case first < 0:
				first = i
			}
		}
		switch cause := d.aborted.Load(); {
		case d.failure != nil:
		case cause != nil:
			d.fail(op.Peers[max(first, 0)], op.Phase, *cause)
		case first < 0:
			if op.Idle.Present() {
				ops.Elems[time.Duration](op.Idle.Host)[0] += waited
			}
			return
		case d.failIfPoisoned(op):
		case waited > op.Timeout:
			d.fail(op.Peers[first], op.Phase, ops.ErrTimeout)
		case d.Dedicated && waited < DedicatedSpin:
		case waited < spinTime:
			runtime.Gosched()
		default:
			time.Sleep(spinTime)
		}
	}
	clear(counts)
}

func (d *Device) failIfPoisoned(op ops.Await) bool {
	watched := ops.Elems[atomic.Uint64](op.Watch.Host)
	for i := range watched {
		if flag := watched[i].Load(); flag >= ops.Poison {
			d.fail(int(flag-ops.Poison), op.Phase, ops.ErrPeerFailed)
		}
	}
	return d.failure != nil
}

const (
	// spinTime is how long a wait polls before it leaves its core to the peers, which may need it.
	spinTime = 100 * time.Microsecond
	// DedicatedSpin outlasts a GPU's share of a layer, and its sampling between two steps. A sleep may last longer than a layer.
	DedicatedSpin = 2 * time.Millisecond
)

func (d *Device) fail(peer int, phase ops.Phase, cause error) {
	if d.failure == nil {
		d.failure = &ops.ExchangeError{Peer: peer, Phase: phase, Cause: cause}
	}
}
