package wire

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep/internal/rdma"
	"github.com/shunt/shunt/ops"
)

// Pulse is a count that a wire's kernels keep in host memory. It is odd while a library's own kernel waits for peers.
type Pulse struct {
	args  struct{ device, host uint64 }
	beats *atomic.Uint32
}

// NewPulse allocates a pulse.
func NewPulse(b *cuda.Backend) (*Pulse, error) {
	host, err := b.AllocHost(4)
	if err != nil {
		return nil, err
	}
	device, err := b.Alloc(ops.I32, 1)
	p := &Pulse{beats: &ops.Elems[atomic.Uint32](host.Host)[0]}
	p.args.device, p.args.host = device.Addr, host.Addr
	return p, err
}

const (
	watchInterval = 100 * time.Millisecond
	// longWait is how long after a rank's last mail the NICs' errors are held against its group.
	longWait = 300 * time.Millisecond
)

// Watch aborts the back end when poll gives an error, when a NIC reports one during a long wait, or when a library's
// kernel waits past the timeout. Then it calls release, which must end such a kernel. Both functions may be nil.
// The channel is the link's Fault.
func Watch(b *cuda.Backend, pulse *Pulse, timeout time.Duration, poll func() error, release func()) (_ <-chan error, stop func()) {
	w, fault := watch{timeout: timeout}, make(chan error, 1)
	return fault, rdma.Watchdog{
		Interval: watchInterval,
		Stalled:  w.stalled,
		Poll: func() error {
			if err := w.observe(time.Now(), pulse.beats.Load(), b.Failed()); err != nil || poll == nil || w.flowing() {
				return err
			}
			return poll()
		},
		Abort: func(cause error) {
			if !errors.Is(cause, ops.ErrTimeout) { // only the wait knows who was late
				fault <- cause
			}
			// In this order: a kernel that finds no abort trusts what the library has delivered.
			if b.Abort(cause); release != nil {
				release()
			}
		},
	}.Start()
}

// watch is what the watchdog knows of a pulse.
type watch struct {
	timeout time.Duration
	beats   uint32
	changed time.Time
	still   time.Duration
}

func (w *watch) observe(now time.Time, beats uint32, failed bool) error {
	if beats != w.beats || w.changed.IsZero() {
		w.beats, w.changed = beats, now
	}
	w.still = now.Sub(w.changed)
	// A rank that has failed waits only long enough to tell the peers that are ready. Its first cause stands.
	if beats%2 == 1 && (w.still > w.timeout || failed && w.still > longWait) {
		return ops.ErrTimeout
	}
	return nil
}

// flowing is whether mail has moved since the last look. A fault would have stopped it, which spares the question:
// under GIN, NCCL takes 250 µs for each queue pair.
func (w *watch) flowing() bool { return w.still == 0 }

// stalled is false once no wait can have lasted so long: the rank is idle.
func (w *watch) stalled() bool { return w.beats > 0 && longWait < w.still && w.still <= w.timeout }
