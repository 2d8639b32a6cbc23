package nccl

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/internal/wire"
	"github.com/shunt/shunt/internal/dl"
)

// comm is a non-blocking communicator. No call on it waits for a peer: NCCL goes on in a thread of its own, and is polled.
type comm struct {
	backend *cuda.Backend
	thread  dl.Thread

	mu      sync.Mutex
	handle  uintptr
	aborted bool
	// NCCL's thread writes these after the call that names them has returned.
	window  uintptr
	devComm [opaqueSize / 8]uint64
}

func newComm(b *cuda.Backend) *comm { return &comm{backend: b, thread: dl.NewThread()} }

var errAborted = errors.New("the NCCL communicator has been aborted")

// do runs calls on the communicator's thread, where NCCL keeps the state of a group.
func (c *comm) do(calls func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.aborted {
		return errAborted
	}
	return c.thread.Do(func() error {
		if err := c.backend.MakeCurrent(); err != nil {
			return err
		}
		return calls()
	})
}

// poll returns the asynchronous error, or whether calls are still in progress.
func (c *comm) poll(what string) (busy bool, err error) {
	err = c.do(func() error {
		var status int32
		if err := call(api.CommGetAsyncError, c.handle, uintptr(unsafe.Pointer(&status))); err != nil {
			return err
		}
		busy = status == statusInProgress
		return explain(what, int(status))
	})
	return busy, err
}

// complete is do, and waits for what the calls have begun.
func (c *comm) complete(ctx context.Context, calls func() error) error {
	err := c.do(calls)
	for pause := time.Microsecond; err == nil; pause = min(2*pause, 5*time.Millisecond) {
		var busy bool
		if busy, err = c.poll("NCCL"); !busy {
			break
		}
		time.Sleep(pause)
		err = context.Cause(ctx)
	}
	return err
}

// join makes a communicator of the ranks of this rank's domain. All ranks of the group call it together.
func (c *comm) join(ctx context.Context, e wire.End, d ep.Domain) error {
	ids, err := wire.Share(ctx, e, "making NCCL's id", func(context.Context) (id []byte, err error) {
		if e.Rank == d.First {
			id = make([]byte, len(uniqueID{}))
			err = c.do(func() error { return call(api.GetUniqueID, uintptr(unsafe.Pointer(&id[0]))) })
		}
		return id, err
	})
	if err != nil {
		return err
	}
	return e.Step(ctx, "starting NCCL", func(ctx context.Context) error {
		return c.complete(ctx, func() error {
			var pinner runtime.Pinner
			defer pinner.Unpin()
			settings := nonBlocking()
			pinner.Pin(settings)
			args := []uintptr{uintptr(unsafe.Pointer(&c.handle)), uintptr(d.Size), uintptr(e.Rank - d.First), uintptr(unsafe.Pointer(settings))}
			return explain(api.CommInitRankConfig.Name, api.CommInitRankConfig.CallByValue(dl.Func{}, 0, args, 2, ids[d.First]))
		})
	})
}

// reach is what a communicator offers besides send and receive.
type reach struct {
	Team int // how many consecutive ranks map each other's windows; 0 if there are no windows
	GIN  bool
}

func (c *comm) reach(version dl.Version) (r reach, err error) {
	if !api.GetLsaDevicePointer.Found() {
		return reach{}, nil
	}
	err = c.do(func() error {
		p := properties{size: unsafe.Sizeof(properties{}), magic: apiMagic, version: uint32(version.Code())}
		if err := call(api.CommQueryProperties, c.handle, uintptr(unsafe.Pointer(&p))); err != nil || !p.deviceAPISupport {
			return err
		}
		// A small struct comes back in registers, and this one starts with the team's size.
		r = reach{Team: int(int32(api.TeamLsa.Call(c.handle))), GIN: !version.Before(firstWithGIN) && p.ginType != 0}
		return nil
	})
	return r, err
}

// swap queues sends and receives, as one group, on the back end's stream.
func (c *comm) swap(ctx context.Context, sends, receives []wire.Transfer) error {
	return c.complete(ctx, func() error {
		err := call(api.GroupStart)
		queue := func(f dl.Func, transfers []wire.Transfer) {
			for _, t := range transfers {
				err = cmp.Or(err, call(f, uintptr(t.Slab.Addr), uintptr(t.Slab.Size()), typeUint8, uintptr(t.Peer), c.handle, c.backend.Stream()))
			}
		}
		queue(api.Send, sends)
		queue(api.Recv, receives)
		return cmp.Or(err, call(api.GroupEnd))
	})
}

// abort ends the communicator's kernels at once. NCCL frees its memory, windows included, only when the last graph
// that holds its sends is gone, so that goes on in the background.
func (c *comm) abort() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.aborted {
		return
	}
	c.aborted = true
	aborting.Add(1)
	c.thread.Start(func() error {
		defer aborting.Add(-1)
		return call(api.CommAbort, c.handle)
	})
	c.thread.Close()
}

// aborting counts this process's communicators that NCCL has yet to free.
var aborting atomic.Int32

// awaitAborts gives NCCL a few seconds for those, since freeing memory can stall a later step.
func awaitAborts() {
	for start := time.Now(); aborting.Load() > 0 && time.Since(start) < 3*time.Second; {
		time.Sleep(5 * time.Millisecond)
	}
}
