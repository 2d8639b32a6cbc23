package bench

import (
	"math/rand/v2"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ops"
)

// The programs of a rank. Phases must alternate, so one is timed with the bare signals of the other, and half the time of
// the bare signals of both is taken off. The whole exchange runs first, since it leaves the routing and the counts that the others use.
const (
	wholeExchange = iota
	bareSignals
	dispatchOnly
	combineOnly
	epPrograms
)

type epRank struct {
	backend  ops.Backend
	programs [epPrograms]ops.Program
	counts   ep.Counts
}

func newEPRank(b ops.Backend, link ep.Link, tokens, repeats int) (*epRank, error) {
	a, c := &ops.Arena{Backend: b}, link.Config
	wire := lateWire{link.Wire, a.New(ops.I32, 1)}
	if link.Wire != nil {
		link.Wire = wire
	}
	x, out := ep.NewExchange(a, link), a.New(ops.BF16, tokens, c.Hidden)
	t := ep.Tokens{
		Rows: ops.Count{Live: a.New(ops.I32, 1), Max: tokens}, Hidden: a.New(ops.BF16, tokens, c.Hidden),
		IDs: a.New(ops.I32, tokens, c.TopK), Weights: a.New(ops.F32, tokens, c.TopK),
	}
	if a.Err != nil {
		return nil, a.Err
	}
	random, ids := rand.New(rand.NewPCG(uint64(link.Rank), 0)), make([]int32, 0, t.IDs.Len())
	for range tokens {
		for _, expert := range random.Perm(c.Placement.Experts())[:c.TopK] {
			ids = append(ids, int32(expert))
		}
	}
	a.Fill(t.Rows.Live, ops.Bytes([]int32{int32(tokens)}))
	a.Fill(t.IDs, ops.Bytes(ids))

	rounds, err := x.Begin(t)
	if err != nil {
		return nil, err
	}
	r, groups := &epRank{backend: b, counts: x.NewCounts(a)}, rounds[0].NewGroups(a, 128)
	setUp := []ops.Op{ops.Random{Seed: 1, Deviation: 1, Out: t.Hidden}, ops.Random{Seed: 2, Deviation: 1, Out: t.Weights}, x.Layout(t, r.counts)}
	for _, outputs := range slices.Concat(rounds[0].Received().Out, rounds[0].Received().Lone) {
		setUp = append(setUp, ops.Random{Seed: 3, Deviation: 1, Out: outputs})
	}
	whole := ep.Pipeline(rounds, func(h *ep.Handle) []ops.Op {
		if c.Fetch {
			return slices.Concat(h.Sort(groups), h.Pack(groups), h.SendCombine())
		}
		return slices.Concat(h.Sort(groups), h.SendCombine())
	}, ep.Sum{Scale: 1, Out: out})
	lists := [epPrograms][]ops.Op{
		wholeExchange: whole, bareSignals: withoutRows(whole, ops.PhaseDispatch, ops.PhaseCombine),
		dispatchOnly: withoutRows(whole, ops.PhaseCombine), combineOnly: withoutRows(whole, ops.PhaseDispatch),
	}
	if err = a.Err; err == nil {
		err = ops.Run(b, setUp...)
	}
	for i := 0; i < len(lists) && err == nil; i++ {
		r.programs[i], err = b.Record(wire.expand(slices.Repeat(lists[i], repeats))...)
	}
	return r, err
}

func runAll(ranks []*epRank, program, runs int) error {
	var tasks errgroup.Group
	for _, r := range ranks {
		tasks.Go(func() error {
			for range runs {
				if err := r.programs[program].Run(); err != nil {
					return err
				}
			}
			return ops.Wait(r.backend)
		})
	}
	return tasks.Wait()
}

// withoutRows returns an exchange in which some phases keep only their signals.
func withoutRows(exchange []ops.Op, phases ...ops.Phase) (kept []ops.Op) {
	for _, op := range exchange {
		dropped := false
		switch send := op.(type) {
		case ops.DispatchSend, ops.Forward, ops.Sort, ops.Pack:
			dropped = slices.Contains(phases, ops.PhaseDispatch)
		case ops.CombineSend, ops.Combine:
			dropped = slices.Contains(phases, ops.PhaseCombine)
		case pendingSend:
			op = pendingSend{batch: send.batch, bare: slices.Contains(phases, send.batch.Phase)}
		}
		if !dropped {
			kept = append(kept, op)
		}
	}
	return kept
}

// lateWire leaves a pendingSend for each batch, until it is known whether a program wants the rows or only the flags.
type lateWire struct {
	wire ep.Wire
	none ops.Tensor // a count of 0
}

type pendingSend struct {
	ops.Op
	batch ep.Batch
	bare  bool
}

func (lateWire) Send(batch ep.Batch) []ops.Op { return []ops.Op{pendingSend{batch: batch}} }

func (w lateWire) Flush(batch ep.Batch) []ops.Op { return w.wire.Flush(batch) }

// Verify keeps the wire's check of what has arrived in the timed programs, as it is in a step.
func (w lateWire) Verify(batch ep.Batch, wait ops.Await) []ops.Op {
	return w.wire.Verify(batch, wait)
}

func (w lateWire) expand(list []ops.Op) (all []ops.Op) {
	for _, op := range list {
		send, ok := op.(pendingSend)
		if !ok {
			all = append(all, op)
			continue
		}
		if send.bare {
			send.batch.Messages = slices.Clone(send.batch.Messages)
			for i := range send.batch.Messages {
				send.batch.Messages[i].Count = w.none
			}
		}
		all = append(all, w.wire.Send(send.batch)...)
	}
	return all
}
