package ep

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/shunt/shunt/ops"
)

// Group is a rank's place among ranks that may be in other processes, as a transport needs it to start.
type Group struct {
	Rank, Ranks int
	// Gather gives each rank what all of them passed, by rank. Every rank must make the same calls in the same order.
	// It fails on all if one is lost. Nothing secret may go through it.
	Gather func(ctx context.Context, mine []byte) ([][]byte, error)
	// Address is the IP address at which the other ranks reach this one. It is empty if all are on one host.
	Address string
	// Patience is how long a link between ranks may be silent while they connect. Zero leaves that to the transport.
	Patience time.Duration
	Log      *slog.Logger
}

// Share gathers a value from each rank, as JSON. If any rank passes an error, all return the first, with its rank.
func Share[T any](ctx context.Context, g Group, mine T, failure error) ([]T, error) {
	type part struct {
		Value   T
		Failure string
		Echo    bool // the failure only repeats that a peer has failed
	}
	own := part{Value: mine}
	if failure != nil {
		own = part{Failure: failure.Error(), Echo: errors.Is(failure, ops.ErrPeerFailed)}
	}
	data, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	parts, err := g.Gather(ctx, data)
	if err != nil {
		return nil, err
	}
	values := make([]T, len(parts))
	var first error
	var firstIsEcho bool
	for rank, data := range parts {
		var p part
		if err = json.Unmarshal(data, &p); err == nil && p.Failure != "" {
			err = errors.New(p.Failure)
		}
		// A peer's echo is the cause only if no rank knows a better one.
		if err != nil && (first == nil || firstIsEcho && !p.Echo) {
			first, firstIsEcho = fmt.Errorf("rank %d: %w", rank, err), p.Echo
		}
		values[rank] = p.Value
	}
	return values, first
}

// Barrier returns when every rank has called it. If any passes an error, all return the first.
func (g Group) Barrier(ctx context.Context, failure error) error {
	_, err := Share(ctx, g, struct{}{}, failure)
	return err
}

// Agree is the function Agree, for ranks that each have only their own settings.
func (g Group) Agree(ctx context.Context, c Config) error {
	configs, err := Share(ctx, g, c, nil)
	if err != nil {
		return err
	}
	return Agree(configs)
}

// Transport is one rank's end of a path between processes. Each transport's package has a function
//
//	Open(context.Context, ops.Backend, ep.Group) (ep.Transport, error)
//
// which all ranks call together. Open and Connect fail on all ranks or on none, so that a group can go on to another
// transport. A later failure is passed to the back end's Abort.
type Transport interface {
	// Domains returns the sizes of the runs of ranks that can map each other's windows. Config.Domains may divide them further.
	Domains() []int
	// Connect makes the windows. All ranks call it together, and only once unless the transport says otherwise.
	Connect(ctx context.Context, c Config) (Link, error)
	// Close frees the windows, once the back end has no work left and before it is closed. It waits for no peer that has failed.
	Close() error
}
