package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/engine/internal/protocol"
	"github.com/shunt/shunt/engine/internal/runner"
	"github.com/shunt/shunt/engine/internal/tier"
	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/internal/modeldir"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// WorkConfig has the fields of engine.WorkConfig, where they are described.
type WorkConfig struct {
	Leader        protocol.Conn
	Model         string
	DraftModel    string
	Backend       ops.Backend
	Group         ep.Group
	Transport     ep.Transport
	TransportName string
	Connected     func()
	HostTier      tier.Handle // zero for the leader's
}

// process is a worker process's own side of its life.
type process struct {
	WorkConfig
	files      *modeldir.Copy
	checkpoint *weights.Checkpoint // while it loads, and from then on if experts may move
	hostTier   *tier.Memory        // nil if it has none
	rank       *runner.Rank
}

// Work runs a rank for a leader in another process, and returns when that has ended.
func Work(ctx context.Context, c WorkConfig) error {
	defer context.AfterFunc(ctx, func() { c.Backend.Abort(context.Cause(ctx)) })()
	p := &process{WorkConfig: c}
	err := p.join(ctx)
	if err == nil {
		watching, stop := context.WithCancel(ctx)
		var watchers sync.WaitGroup
		watchers.Go(func() { p.audit(watching) })
		stopRelay := relay(p.rank.Fault(), p.report)
		err = p.serve()
		stop()
		stopRelay()
		watchers.Wait()
	}
	_ = closeCheckpoint(p.checkpoint) // it was only read
	_ = p.hostTier.Close()            // the leader has it still
	if errors.Is(err, io.EOF) {
		return nil
	} else if !errors.Is(err, runner.ErrTransport) {
		p.report(err)
	}
	return err
}

func (p *process) report(err error) {
	_ = protocol.Send(p.Leader, protocol.Describe(err)) // a leader that has gone needs no report
}

// audit reads all of the files that the start only sampled, so that the leader can compare them with its own.
func (p *process) audit(ctx context.Context) {
	if files, err := p.files.Audit(ctx); err == nil {
		_ = protocol.Send(p.Leader, protocol.Audit{Files: files}) // receiving finds out why not
	}
}

// relayPatience is how long a step may take to fail, once its transport has found a fault.
const relayPatience = 300 * time.Millisecond

// relay reports a transport's fault, in case a stuck kernel keeps the step from doing so. The step goes first, since
// its error names the phase and the peer.
func relay(fault <-chan error, report func(error)) (stop func()) {
	stopped := make(chan struct{})
	var done sync.WaitGroup
	done.Go(func() {
		select {
		case err := <-fault:
			time.Sleep(relayPatience)
			report(err)
		case <-stopped:
		}
	})
	return func() { close(stopped); done.Wait() }
}

// join offers this rank to the leader, and prepares it as the leader says.
func (p *process) join(ctx context.Context) error {
	load, err := p.offer(ctx)
	if err != nil {
		return err
	}
	if p.files, err = modeldir.OpenCopy(p.Model, load.Model); err != nil {
		return err
	}
	if load.Drafter.Model != "" {
		load.Drafter.Model = cmp.Or(p.DraftModel, load.Drafter.Model)
		if _, err := modeldir.OpenCopy(load.Drafter.Model, load.DraftModel); err != nil {
			return err
		}
	}
	model, err := OpenConfig(p.Model, load.Overrides, load.Drafter, load.Precision, load.Model.Weights)
	if err != nil {
		return err
	}
	if err := p.connect(ctx, load.Plan, model); err != nil {
		return err
	}
	if load.Model.Weights {
		if p.checkpoint, err = model.OpenCheckpoint(p.Model); err != nil {
			return err
		}
	}
	ready := protocol.Ready{Transport: p.TransportName}
	if load.Plan.HostTier != nil {
		if p.hostTier, err = cmp.Or(p.HostTier, load.HostTier).Open(); err != nil {
			ready.WhyNoHostTier = err.Error()
		}
	}
	source := runner.Source{Checkpoint: p.checkpoint, Vocab: func() (int, error) { return load.Vocab, nil }, HostTier: p.hostTier, HostNodes: load.HostNodes}
	if err := p.rank.Prepare(ctx, source); err != nil {
		return err
	}
	if !load.Plan.Experts.Movable {
		_ = closeCheckpoint(p.checkpoint) // it was only read
		p.checkpoint = nil
	}
	if ready.Files, err = p.files.Report(ctx); err != nil {
		return err
	}
	ready.HostTier = p.rank.HostTier()
	return protocol.Send(p.Leader, ready)
}

// offer describes the device to the leader, and returns its answer.
func (p *process) offer(ctx context.Context) (load protocol.Load, _ error) {
	// Ranks that share a device must all have taken their part of it, before its free memory counts.
	if err := p.Group.Barrier(ctx, nil); err != nil {
		return load, err
	}
	offer := protocol.Offer{Info: p.Backend.Info(), HostTier: p.HostTier}
	if p.Transport != nil {
		offer.Domains = p.Transport.Domains()
	}
	if err := protocol.Send(p.Leader, offer); err != nil {
		return load, err
	}
	message, err := protocol.Receive(p.Leader)
	if err != nil {
		return load, err
	}
	load, ok := message.(protocol.Load)
	if !ok {
		return load, protocol.ErrMalformed
	}
	return load, nil
}

// connect allocates the rank, and tries its transport.
func (p *process) connect(ctx context.Context, planned *plan.Plan, model *models.Model) error {
	part, err := planned.Part(model, p.Group.Rank)
	if err != nil {
		return err
	}
	link := ep.Link{Rank: p.Group.Rank}
	if planned.Exchanges() {
		if link, err = p.Transport.Connect(ctx, planned.Exchange); err != nil {
			return fmt.Errorf("%w: %w", runner.ErrTransport, err)
		}
	}
	if p.rank, err = runner.Connect(ctx, p.Backend, planned, part, link, p.Group); err != nil {
		return err
	}
	if p.Connected != nil {
		p.Connected()
	}
	return nil
}

// serve gives the leader's messages to the rank. One that has failed keeps its window until the leader ends.
func (p *process) serve() error {
	w := startLocal(p.rank, p.report, func(m protocol.Swapped) {
		_ = protocol.Send(p.Leader, m) // receiving finds out why not
	})
	var replies sync.WaitGroup
	replies.Go(func() {
		for result := range w.results {
			_ = protocol.Send(p.Leader, result) // receiving finds out why not
		}
	})
	err := p.receiveSteps(w)
	if err != nil {
		w.abort(err)
	}
	w.stop()
	close(w.results)
	replies.Wait()
	if err == nil {
		_ = protocol.Send(p.Leader, protocol.Finish{}) // receiving finds out why not
	}
	for err == nil {
		_, err = protocol.Receive(p.Leader) // the leader ends when all ranks have finished
	}
	return err
}

// receiveSteps returns nil when the leader has sent its last step.
func (p *process) receiveSteps(w *local) error {
	for {
		message, err := protocol.Receive(p.Leader)
		if _, finished := message.(protocol.Finish); finished || err != nil {
			return err
		}
		w.post(message)
	}
}
