package engine

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/models"
	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/weights"
)

// Start plans the memory, loads the model and returns an engine that is ready. The context bounds only the start.
func Start(ctx context.Context, c Config) (*Engine, error) {
	l, ranks, err := load(ctx, &c)
	if err != nil {
		return nil, errors.Join(err, closeAll(c.Backends))
	}
	e := &Engine{
		limits:   Limits{Vocab: l.model.Vocab, MaxModelLen: l.context, MaxNumSeqs: c.MaxNumSeqs},
		capacity: c.MaxNumSeqs + c.MaxQueued, backends: c.Backends,
		wake: make(chan struct{}, 1), stopping: make(chan struct{}), done: make(chan struct{}),
	}
	lead := &leader{Engine: e, scheduler: newScheduler(l, c.MaxNumSeqs), onStep: c.OnStep}
	for i, r := range ranks {
		lead.workers = append(lead.workers, startWorker(i, r, e.fail))
	}
	go lead.run()
	return e, nil
}

func load(ctx context.Context, c *Config) (*layout, []*rank, error) {
	if err := c.setDefaults(); err != nil {
		return nil, nil, err
	}
	model, err := models.Open(c.Model)
	if err != nil {
		return nil, nil, err
	}
	l, err := planLayout(c, model)
	if err != nil {
		return nil, nil, err
	}
	var checkpoint *weights.Checkpoint
	if !c.RandomWeights {
		if checkpoint, err = weights.Open(c.Model); err != nil {
			return nil, nil, err
		}
		defer checkpoint.Close() //nolint:errcheck // it was only read
		unused, err := model.Check(checkpoint)
		if err != nil {
			return nil, nil, fmt.Errorf("%s: %w", c.Model, err)
		}
		if len(unused) > 0 {
			c.Log.Warn("the model does not use some of the checkpoint's tensors", "count", len(unused), "first", unused[0])
		}
	}
	ranks, err := loadRanks(ctx, c, l, checkpoint)
	return l, ranks, err
}

// loadRanks returns when every rank is prepared. None may step sooner, since allocating can stall a shared GPU.
func loadRanks(ctx context.Context, c *Config, l *layout, checkpoint *weights.Checkpoint) ([]*rank, error) {
	links, members := make([]ep.Link, len(c.Backends)), make([]ep.Member, len(c.Backends))
	for i, b := range c.Backends {
		links[i].Rank, members[i] = i, ep.Member{Backend: b, Config: l.exchange}
	}
	if l.exchanges() {
		var err error
		if links, err = c.Transport(members); err != nil {
			return nil, err
		}
	}
	ranks := make([]*rank, len(c.Backends))
	tasks, ctx := errgroup.WithContext(ctx)
	for i, b := range c.Backends {
		tasks.Go(func() error {
			arena := &ops.Arena{Backend: b}
			ranks[i] = newRank(arena, l, links[i])
			if arena.Err == nil {
				arena.Err = ranks[i].prepare(ctx, checkpoint)
			}
			if arena.Err != nil {
				return fmt.Errorf("rank %d: %w", i, arena.Err)
			}
			return nil
		})
	}
	return ranks, tasks.Wait()
}

func closeAll(backends []ops.Backend) error {
	var errs []error
	for _, b := range backends {
		errs = append(errs, b.Close())
	}
	return errors.Join(errs...)
}
