package cli

import (
	"context"
	"errors"
	"slices"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/internal/bench"
	"github.com/shunt/shunt/ops"
)

// measureInLockstep runs one rank's part of a benchmark whose ranks are processes. Only rank 0 fills its report.
func measureInLockstep(ctx context.Context, b ops.Backend, link ep.Link, g ep.Group, tokens int, report *bench.EPReport) error {
	none, err := b.Alloc(ops.I32, 1)
	if err != nil {
		return err
	}
	l := &lockstep{Backend: b, wire: link.Wire, none: none, agree: func(own order) ([]order, error) { return ep.Share(ctx, g, own, nil) }, follows: g.Rank > 0}
	if link.Wire != nil {
		link.Wire = l
	}
	if err = report.Measure(ctx, []ops.Backend{l}, []ep.Link{link}, tokens); err == nil {
		_, err = l.agree(order{Done: true})
	} else if errors.Is(err, errFollowed) {
		return nil
	}
	return err
}

// lockstep is a back end on which every rank runs what rank 0 does. The benchmark repeats a program until enough time has
// passed, and ranks that each looked at their own clock would disagree.
type lockstep struct {
	ops.Backend
	agree    func(order) ([]order, error)
	follows  bool
	programs []ops.Program
	queued   []int

	wire ep.Wire
	none ops.Tensor // a count of 0
}

// order is the programs to run next, or the end.
type order struct {
	Programs []int
	Done     bool
}

var errFollowed = errors.New("rank 0 has finished")

type deferred struct {
	*lockstep
	index int
}

func (q deferred) Run() error {
	q.queued = append(q.queued, q.index)
	return nil
}

// Read runs the queue. On the other ranks it goes on doing so until the benchmark ends.
func (l *lockstep) Read(dst []byte, src ops.Tensor) func() error {
	return func() error {
		for {
			orders, err := l.agree(order{Programs: l.queued})
			if l.queued = nil; err != nil {
				return err
			} else if orders[0].Done {
				return errFollowed
			}
			for _, index := range orders[0].Programs {
				if err := l.programs[index].Run(); err != nil {
					return err
				}
			}
			if err := l.Backend.Read(dst, src)(); err != nil || !l.follows {
				return err
			}
		}
	}
}

// carried stands for a mail until Record sees which program it is in.
type carried struct {
	ops.Op
	mail ep.Mail
}

func (l *lockstep) Carry(m ep.Mail) []ops.Op { return []ops.Op{carried{mail: m}} }

// Record has the wire carry only the flags of a phase that the benchmark has cut down to its signals.
func (l *lockstep) Record(list ...ops.Op) (ops.Program, error) {
	moves := map[ops.Phase]bool{ops.PhaseDispatch: slices.ContainsFunc(list, is[ops.Scatter]), ops.PhaseCombine: slices.ContainsFunc(list, is[ops.Combine])}
	var all []ops.Op
	for _, op := range list {
		c, ok := op.(carried)
		if !ok {
			all = append(all, op)
			continue
		}
		if !moves[c.mail.Phase] {
			c.mail.Parcels = slices.Clone(c.mail.Parcels)
			for i := range c.mail.Parcels {
				c.mail.Parcels[i].Count = l.none
			}
		}
		all = append(all, l.wire.Carry(c.mail)...)
	}
	p, err := l.Backend.Record(all...)
	l.programs = append(l.programs, p)
	return deferred{l, len(l.programs) - 1}, err
}

func is[T ops.Op](op ops.Op) bool {
	_, ok := op.(T)
	return ok
}
