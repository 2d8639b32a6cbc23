package supervisor

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/shunt/shunt/engine/internal/plan"
	"github.com/shunt/shunt/engine/internal/protocol"
	"github.com/shunt/shunt/engine/internal/tier"
	"github.com/shunt/shunt/internal/modeldir"
)

// startProcesses launches the first set. Its failure is for the user to put right, so only another transport is tried.
func (s *Supervisor) startProcesses(ctx context.Context) error {
	stop := context.AfterFunc(ctx, func() { s.end(context.Cause(ctx)) })
	defer stop()
	err := s.launch()
	if s.workers.wasReady() && stop() {
		s.config.Model.origin.Seal(s.life)
		return nil
	}
	err = errors.Join(err, s.workers.dismiss())
	return errors.Join(s.workers.Err(), err)
}

// launch replaces the set by one that is ready, or by one that has ended and been dismissed; it returns the error of that
// dismissal. While workers fail for a transport that the cluster can pass over, it launches again at once.
func (s *Supervisor) launch() error {
	for {
		set := newWorkerSet(s.life, s.config.Planner.Settings)
		s.workers = set
		err := s.assemble(set)
		if err == nil {
			set.begin()
			return nil
		}
		set.end(err)
		if err := set.dismiss(); err != nil || s.life.Err() != nil || len(set.Members) == 0 || !s.config.Cluster.GiveWay() {
			return err
		}
	}
}

// assemble launches a set's workers, plans them, and returns when all have loaded the model.
func (s *Supervisor) assemble(set *WorkerSet) error {
	remotes, err := s.connect(set)
	if err != nil {
		return err
	}
	sites, memories, nodes := make([]plan.Site, len(remotes)), make([]tier.Handle, len(remotes)), make([]int, len(remotes))
	for rank, r := range remotes {
		offer, err := reply[protocol.Offer](set, rank, r)
		if err != nil {
			return err
		}
		sites[rank], set.Members[rank].Device = plan.Site{Info: offer.Info, Domains: offer.Domains, Node: r.Host()}, offer.Device
		set.Members[rank].Arithmetic = offer.Arithmetic()
		memories[rank] = offer.HostTier
		nodes[rank] = slices.Index(memories, offer.HostTier)
	}
	if err := s.plan(set, sites); err != nil {
		return err
	}
	vocab, err := s.config.Vocab()
	if err != nil {
		return err
	}
	set.SetPhase(phaseLoading)
	m := s.config.Model
	load := protocol.Load{
		Plan: set.Plan, Model: m.origin.Manifest(), DraftModel: m.draftFiles, Overrides: m.overrides, Precision: m.precision, Drafter: m.drafter, Vocab: vocab,
	}
	if s.config.HostTier != nil {
		load.HostTier, load.HostNodes = s.config.HostTier.Handle, nodes
	}
	set.PostAll(load)
	var warn sync.Once
	for rank, r := range remotes {
		ready, err := reply[protocol.Ready](set, rank, r)
		if err != nil {
			return err
		}
		set.Members[rank].Transport, set.Members[rank].HostTier = ready.Transport, ready.HostTier
		if ready.WhyNoHostTier != "" {
			warn.Do(func() {
				s.config.Planner.Log.Info("some ranks have no cache in host memory", "first", rank, "why", ready.WhyNoHostTier)
			})
		}
		s.checkFiles(set, rank, ready.Files)
	}
	return set.Err()
}

// connect launches a worker in each place that is still wanted, and begins to listen to them.
func (s *Supervisor) connect(set *WorkerSet) (remotes []*remote, _ error) {
	processes, err := s.config.Cluster.Launch(s.life, s.restarts.wanted)
	if err != nil {
		return nil, err
	} else if len(processes) == 0 {
		return nil, errors.New("no worker is left")
	}
	for rank, p := range processes {
		remotes = append(remotes, newRemote(p))
		set.workers, set.Members = append(set.workers, remotes[rank]), append(set.Members, Member{Place: p.Place(), Host: p.Host()})
	}
	for rank, r := range remotes {
		r.start(remotes, func(err error) { set.Fail(rank, err) }, func(files modeldir.Report) { s.checkFiles(set, rank, files) },
			func(m protocol.Swapped) { set.noteSwapped(rank, m) })
	}
	go func() {
		select {
		case <-s.config.Cluster.Returned():
			set.end(errReturned)
		case <-set.Done():
		}
	}()
	return remotes, nil
}

// checkFiles ends a set unless a rank has loaded the model that the server started with, so that no stream goes on with
// another model's tokens.
func (s *Supervisor) checkFiles(set *WorkerSet, rank int, files modeldir.Report) {
	if err := s.config.Model.origin.Admit(set.life, files); err != nil {
		if !errors.Is(err, context.Canceled) && !errors.Is(err, set.Err()) {
			set.foreign.Store(true)
		}
		set.Fail(rank, err)
	}
}

// reply waits for a worker's next message while its set starts.
func reply[T any](set *WorkerSet, rank int, r *remote) (message T, _ error) {
	select {
	case got := <-r.replies:
		if message, ok := got.(T); ok {
			return message, nil
		}
		set.Fail(rank, protocol.ErrMalformed)
	case <-set.Done():
	}
	return message, set.Err()
}
