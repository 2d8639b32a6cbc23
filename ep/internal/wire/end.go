// Package wire is what the transports on NCCL and NVSHMEM share: setting up in step, the kernels that move rows, and
// the watchdog.
//
// A batch travels in one of two ways. Puts writes each segment straight into the peer's window from inside a kernel.
// Slabs packs each message into a slab of a fixed size, which the peer receives and unpacks.
package wire

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"time"

	"github.com/shunt/shunt/cuda"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// End is one rank's end of a transport.
type End struct {
	ep.Group
	Backend *cuda.Backend
}

// NewEnd fails on all ranks if one has no GPU.
func NewEnd(ctx context.Context, b ops.Backend, g ep.Group) (End, error) {
	if g.Log == nil {
		g.Log = slog.New(slog.DiscardHandler)
	}
	gpu, ok := b.(*cuda.Backend)
	e := End{g, gpu}
	return e, e.Step(ctx, "looking for a GPU", func(context.Context) error {
		if !ok {
			return fmt.Errorf("it computes on %s", b.Info().Device)
		}
		return nil
	})
}

// Announcer returns the log of what all ranks find alike. Only the first writes to it.
func (e End) Announcer() *slog.Logger {
	if e.Rank > 0 {
		return slog.New(slog.DiscardHandler)
	}
	return e.Log
}

// stepLimit ends a step in which a library waits for a peer that has given up.
const stepLimit = 3 * time.Minute

// Step runs one step of setting up, and waits until every rank has. It fails on all ranks if it fails on one.
func (e End) Step(ctx context.Context, what string, step func(context.Context) error) error {
	_, err := Share(ctx, e, what, func(ctx context.Context) (struct{}, error) { return struct{}{}, step(ctx) })
	return err
}

// Share is Step for a step with a result. It returns every rank's.
func Share[T any](ctx context.Context, e End, what string, step func(context.Context) (T, error)) ([]T, error) {
	e.Log.DebugContext(ctx, what)
	limited, cancel := context.WithTimeoutCause(ctx, stepLimit, fmt.Errorf("not done after %v", stepLimit))
	defer cancel()
	value, err := step(limited)
	if err != nil {
		e.Log.DebugContext(ctx, what, "error", err) // the others may be slow to come and hear it
		err = fmt.Errorf("%s: %w", what, err)
	}
	return ep.Share(ctx, e.Group, value, err)
}

// Same names a rank that differs from the first.
func Same[T comparable](what string, values []T) error {
	if rank := slices.IndexFunc(values, func(v T) bool { return v != values[0] }); rank >= 0 {
		return fmt.Errorf("ranks disagree on %s: rank 0 has %v, and rank %d has %v", what, values[0], rank, values[rank])
	}
	return nil
}

// Agree checks that all ranks have the same valid settings, whose domains divide those that the transport found.
func (e End) Agree(ctx context.Context, c ep.Config, domains []int) error {
	if err := e.Group.Agree(ctx, c); err != nil {
		return err
	}
	for rank := range e.Ranks {
		if asked, found := c.DomainOf(rank), ep.FindDomain(domains, e.Ranks, rank); !found.Holds(asked.First) {
			return fmt.Errorf("ranks %d and %d are to share a domain, and cannot map each other's memory: the domains have %v ranks", asked.First, rank, domains)
		}
	}
	return nil
}

// Hosts returns the sizes of the runs of ranks on one host. A name, unless empty, stands for this rank's host.
func (e End) Hosts(ctx context.Context, name string) (sizes []int, err error) {
	names, err := Share(ctx, e, "naming the host", func(context.Context) (string, error) {
		if name != "" {
			return name, nil
		}
		boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // it only tells hosts of one name apart
		host, err := os.Hostname()
		return host + " " + string(boot), err
	})
	for rank := range names {
		if rank == 0 || names[rank] != names[rank-1] {
			sizes = append(sizes, 0)
		}
		sizes[len(sizes)-1]++
	}
	return sizes, err
}

// Defaults sets the environment variables that the user has not.
func Defaults(settings map[string]string) (err error) {
	for name, value := range settings {
		if _, set := os.LookupEnv(name); !set {
			err = errors.Join(err, os.Setenv(name, value))
		}
	}
	return err
}

// Memory returns device memory that a library has allocated.
func Memory(addr uintptr, size int) ops.Tensor {
	return ops.Tensor{DType: ops.U8, Shape: []int{size}, Addr: uint64(addr)}
}
