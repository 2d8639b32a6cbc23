package ep

import (
	"context"
	"log/slog"
)

// Group is a rank's place among ranks that may be in other processes, as a transport needs it to start.
type Group struct {
	Rank, Ranks int
	// Gather gives each rank what all of them passed, by rank. Every rank must make the same calls in the same order.
	// It fails on all if one is lost. Nothing secret may go through it.
	Gather func(ctx context.Context, mine []byte) ([][]byte, error)
	Log    *slog.Logger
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
	// Connect makes the windows. All ranks call it together, once.
	Connect(ctx context.Context, c Config) (Link, error)
	// Close frees the windows, once the back end has no work left. It waits for no peer that has failed.
	Close() error
}
