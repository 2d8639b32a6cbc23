package nccl

import (
	"context"
	"errors"
	"slices"
	"time"
	"unsafe"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/internal/wire"
	"github.com/shunt/shunt/ops"
)

// connection is a link in the making.
type connection struct {
	*transport
	ep.Link
	domain  ep.Domain
	traffic wire.Traffic
	pulse   *wire.Pulse
	between string // the wire, for the log
}

func (k *connection) connect(ctx context.Context) error {
	k.domain, k.between = ep.FindDomain(k.domains, k.Ranks, k.Rank), "nothing"
	err := k.Step(ctx, "planning the traffic", func(context.Context) (err error) {
		if k.traffic, err = wire.Survey(k.Config, k.Rank, k.domain); err == nil {
			k.pulse, err = wire.NewPulse(k.Backend)
		}
		return err
	})
	if err != nil {
		return err
	}
	if len(k.domains) > 1 && k.hasGIN {
		// Compiling waits for no peer, so it does without the step's deadline.
		err := k.Step(ctx, "compiling GIN's kernels", func(context.Context) error { return k.gin.load(ctx, k.Backend, k.library) })
		if err == nil {
			return k.connectGIN(ctx)
		}
		k.Announcer().WarnContext(ctx, "NCCL offers GIN, but tokens go by send and receive, which is slower", "reason", err)
	}
	if _, err := k.makeWindows(ctx, k.Config.WindowSize(), 0); err != nil || len(k.domains) == 1 {
		return err
	}
	return k.connectSlabs(ctx)
}

// makeWindows returns this rank's memory, which starts with its window. All ranks' are zeroed by then.
func (k *connection) makeWindows(ctx context.Context, size int, flags uintptr) (ops.Tensor, error) {
	const page = 2 << 20
	size = (size + page - 1) / page * page
	var memory ops.Tensor
	err := k.Step(ctx, "allocating the window", func(context.Context) (err error) {
		if k.windows == nil {
			memory, err = k.Backend.Alloc(ops.U8, k.Config.WindowSize())
		} else if memory, err = k.allocate(size); err == nil {
			err = k.Backend.Clear(memory)
		}
		return err
	})
	if err == nil && k.windows != nil {
		err = k.Step(ctx, "registering the window", func(ctx context.Context) error { return k.register(ctx, memory, flags) })
	}
	if err == nil {
		k.Windows[k.Rank] = memory.Slice(0, k.Config.WindowSize())
	}
	return memory, err
}

func (k *connection) register(ctx context.Context, memory ops.Tensor, flags uintptr) error {
	c := k.windows
	c.window = 0
	err := c.complete(ctx, func() error {
		return call(api.CommWindowRegister, c.handle, uintptr(memory.Addr), uintptr(memory.Size()), uintptr(unsafe.Pointer(&c.window)), flags)
	})
	if err != nil {
		return err
	} else if c.window == 0 {
		return errors.New("NCCL made no window, and gave no error")
	}
	return c.do(func() error {
		for member := range k.domain.Size {
			var addr uintptr
			if err := call(api.GetLsaDevicePointer, c.window, 0, uintptr(member), uintptr(unsafe.Pointer(&addr))); err != nil {
				return err
			}
			k.Windows[k.domain.First+member] = wire.Memory(addr, k.Config.WindowSize())
		}
		return nil
	})
}

func (k *connection) connectGIN(ctx context.Context) error {
	outbox := wire.NewOutbox(k.Config, k.traffic)
	sizes, err := wire.Share(ctx, k.End, "connecting GIN", func(ctx context.Context) (int, error) {
		return outbox.End, k.gin.connect(ctx, k.Backend, k.world, k.Ranks)
	})
	if err != nil {
		return err
	}
	// The flags are GIN's signals, and lie in the window. A NIC must not reorder writes to those.
	memory, err := k.makeWindows(ctx, slices.Max(sizes), strictOrdering)
	if err != nil {
		return err
	}
	k.between = "GIN"
	wire.Puts{
		Config: k.Config, Rank: k.Rank, Module: k.gin.module, Outbox: outbox, Pulse: k.pulse, Memory: memory,
		Handles: [2]uint64{k.gin.devComm.Addr, uint64(k.world.window)},
	}.Attach(&k.Link)
	return nil
}

// groupLimit is how long NCCL may take to queue one group. The first connects to peers.
const groupLimit = 2 * time.Minute

func (k *connection) connectSlabs(ctx context.Context) error {
	swap := func(sends, receives []wire.Transfer) error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), groupLimit)
		defer cancel()
		return k.world.swap(ctx, sends, receives)
	}
	var slabs *wire.Slabs
	err := k.Step(ctx, "allocating slabs", func(ctx context.Context) (err error) {
		slabs, err = wire.NewSlabs(ctx, k.Backend, k.Config, k.traffic.Batches, k.Windows[k.Rank], k.pulse, swap)
		return err
	})
	if err != nil {
		return err
	}
	k.between, k.Wire, k.FixedSizes, k.captured = "send and receive", slabs, true, true
	return k.Step(ctx, "sending to each peer", func(ctx context.Context) error {
		defer context.AfterFunc(ctx, k.world.abort)()
		err := slabs.Rehearse(k.traffic.Batches)
		if err != nil {
			k.world.abort() // what was queued would never end
		}
		return errors.Join(err, ops.Wait(k.Backend), context.Cause(ctx))
	})
}
