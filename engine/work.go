package engine

import (
	"context"

	"github.com/shunt/shunt/engine/internal/runner"
	"github.com/shunt/shunt/engine/internal/supervisor"
	"github.com/shunt/shunt/engine/internal/tier"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// WorkConfig is what a worker process brings to its rank. The leader supplies the rest.
type WorkConfig struct {
	Leader Conn
	// Model is this node's copy of the leader's folder.
	Model string
	// DraftModel, unless empty, is its copy of the leader's Config.DraftModel. The default is the same path.
	DraftModel string
	Backend    ops.Backend
	Group      ep.Group
	// Transport is open, and not yet connected. One rank needs none.
	Transport     ep.Transport
	TransportName string
	// Connected, unless nil, is called when the transport has passed its trial.
	Connected func()
	// HostCache is the Handle of its node's, on any node but the leader's. Without one the rank has no tier in host memory there.
	HostCache HostCacheHandle
}

// ErrTransport is in the error of Work or Start if the transport did not connect, or failed its trial. Work does not report it to
// the leader. The worker should end, and its Cluster may then give way to another transport.
var ErrTransport = runner.ErrTransport

// Work runs a rank for a leader that has it from its Config.Cluster, and returns when the leader has ended. The context must
// end then too. The caller closes the transport, and then the back end.
func Work(ctx context.Context, c WorkConfig) error {
	return supervisor.Work(ctx, supervisor.WorkConfig{
		Leader: c.Leader, Model: c.Model, DraftModel: c.DraftModel, Backend: c.Backend, Group: c.Group,
		Transport: c.Transport, TransportName: c.TransportName, Connected: c.Connected, HostTier: tier.Handle(c.HostCache),
	})
}
