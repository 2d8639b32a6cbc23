package opstest

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shunt/shunt/ops"
)

// patience is the timeout of a wait that should end sooner.
const patience = 10 * time.Second

func exchangeCases() []testCase {
	return slices.Concat(
		forMaxima("Scatter/hidden=136_top=3", []int{1, 16, largest}, func(r *rig, most int) { testScatter(r, most, 136, 3, 3) }),
		forMaxima("Scatter/hidden=2880_top=32", []int{8}, func(r *rig, most int) { testScatter(r, most, 2880, 32, 8) }),
		forMaxima("Layer/ranks=3", []int{1, 8, 128}, testLayer),
		[]testCase{
			{"Rounds/ranks=2", func(r *rig) { testRounds(r, 2) }},
			{"Rounds/ranks=4", func(r *rig) { testRounds(r, 4) }},
			{"Failure/timeout", func(r *rig) { testFailure(r, ops.PhaseCombine, ops.ErrTimeout, nil) }},
			{"Failure/abort_before", func(r *rig) { testFailure(r, ops.PhaseDispatch, ops.ErrAborted, ops.Backend.Abort) }},
			{"Failure/abort_during", func(r *rig) {
				testFailure(r, ops.PhaseCombine, ops.ErrAborted, func(b ops.Backend) { time.AfterFunc(30*time.Millisecond, b.Abort) })
			}},
		})
}

// places spreads experts evenly over ranks, in a random order.
func (r *rig) places(experts, ranks int) []ops.Place {
	places := make([]ops.Place, experts)
	for i, e := range r.Perm(experts) {
		places[e] = ops.Place{Rank: int32(i % ranks), Slot: int32(i / ranks)}
	}
	return places
}

func testScatter(r *rig, most, hidden, topK, ranks int) {
	const experts = 41
	rows := capacity(most)
	op := ops.Scatter{
		Rows: r.count(most), In: r.alloc("In", ops.BF16, rows, hidden), IDs: r.alloc("IDs", ops.I32, rows, topK),
		Places: r.zeros("Places", ops.I32, experts, 2),
	}
	for rank := range ranks {
		op.ToRows = append(op.ToRows, r.alloc(fmt.Sprintf("ToRows[%d]", rank), ops.BF16, rows, hidden))
		op.ToSlots = append(op.ToSlots, r.alloc(fmt.Sprintf("ToSlots[%d]", rank), ops.I32, rows, topK))
	}
	p := r.record(op)
	for _, run := range replays(most) {
		setLive(op.Rows, run.live)
		copy(op.Places.Host, ops.Bytes(r.places(experts, ranks))) // Experts may move between runs.
		r.activations(op.In, run)
		for t := range rows {
			r.choose(ints(op.IDs.At(t)), experts+3, experts+8, false) // some are NoExpert, and some lie outside Places
		}
		blank(slices.Concat(op.ToRows, op.ToSlots)...)
		r.check(run, p)
	}
}

// meeting is the state of one phase on every rank.
type meeting struct {
	phase                 ops.Phase
	rounds, flags, counts []ops.Tensor
}

func (r *rig) meeting(phase ops.Phase, ranks int) meeting {
	m := meeting{phase: phase}
	for r.rank = range ranks {
		m.rounds = append(m.rounds, r.zeros(phase.String()+" Round", ops.I32, 1))
		m.flags = append(m.flags, r.zeros(phase.String()+" Flags (round.count)", ops.U64, ranks))
		m.counts = append(m.counts, r.alloc(phase.String()+" Counts", ops.I32, ranks))
	}
	return m
}

func (m meeting) signal(rank int, counts ops.Tensor) ops.Signal {
	op := ops.Signal{Round: m.rounds[rank], Counts: counts}
	for _, flags := range m.flags {
		op.Flags = append(op.Flags, flags.Slice(rank, rank+1))
	}
	return op
}

func (m meeting) await(rank int, timeout time.Duration) ops.Await {
	return ops.Await{Phase: m.phase, Round: m.rounds[rank], Flags: m.flags[rank], Timeout: timeout, Counts: m.counts[rank]}
}

// late is a program whose rank keeps the others waiting.
type late struct{ ops.Program }

func (p late) Run() error {
	time.Sleep(5 * time.Millisecond)
	return p.Program.Run()
}

// testLayer runs a whole expert-parallel layer, as package ep lays it out.
func testLayer(r *rig, most int) {
	s, rows := sharedExperts, capacity(most)
	ranks := s.sources
	dispatch, combine := r.meeting(ops.PhaseDispatch, ranks), r.meeting(ops.PhaseCombine, ranks)
	places := r.places(s.total, ranks)
	experts, outputs := make([]ops.Experts, ranks), make([]ops.Tensor, ranks)
	for r.rank = range ranks {
		experts[r.rank] = r.experts(s, most, dispatch.counts[r.rank],
			r.alloc("window's rows", ops.BF16, ranks, rows, s.hidden), r.alloc("window's slots", ops.I32, ranks, rows, s.topK))
		outputs[r.rank] = experts[r.rank].Out[r.rank]
	}
	chains, programs := make([]*chain, ranks), make([]program, ranks)
	for r.rank = range ranks {
		rank, c := r.rank, r.newChain(most, s.hidden)
		normed, route := c.routed(r, s)
		scatter := ops.Scatter{Rows: c.rows, In: normed, IDs: route.IDs, Places: r.alloc("Places", ops.I32, s.total, 2)}
		copy(scatter.Places.Host, ops.Bytes(places))
		for _, peer := range experts {
			scatter.ToRows, scatter.ToSlots = append(scatter.ToRows, peer.In.At(rank)), append(scatter.ToSlots, peer.Slots.At(rank))
		}
		experts[rank].Out = outputs
		echoed := ops.Count{Live: combine.counts[rank].Slice(rank, rank+1), Max: most}
		c.list = append(c.list,
			scatter, dispatch.signal(rank, c.rows.Live), dispatch.await(rank, patience),
			experts[rank], combine.signal(rank, dispatch.counts[rank]), combine.await(rank, patience),
			ops.Combine{Rows: echoed, In: outputs[rank], IDs: route.IDs, Weights: route.Weights, Scale: 0.22, Out: c.residual})
		chains[rank], programs[rank] = c, r.record(c.list...)
	}
	some := (most + 1) / 2
	for i, counts := range [][]int{{some, most, 1}, {0, 0, 0}, {most, 0, some}, {0, 1, 0}} {
		for rank, c := range chains {
			c.stage(r, replay{counts[rank], i == 0})
			poison(experts[rank].In)
		}
		blank(outputs...)
		delayed := slices.Clone(programs)
		delayed[i%ranks].Program = late{programs[i%ranks].Program}
		r.check(fmt.Sprintf("live=%v, rank %d late", counts, i%ranks), delayed...)
	}
}

// repeated is a program that is queued many times with no wait between.
type repeated struct {
	ops.Program
	times int
}

func (p repeated) Run() error {
	for range p.times {
		if err := p.Program.Run(); err != nil {
			return err
		}
	}
	return nil
}

// testRounds lets ranks run ahead of each other as far as their signals allow, while Round wraps.
func testRounds(r *rig, ranks int) {
	const times = 50
	dispatch, combine := r.meeting(ops.PhaseDispatch, ranks), r.meeting(ops.PhaseCombine, ranks)
	programs := make([]program, ranks)
	for r.rank = range ranks {
		rank := r.rank
		ints(dispatch.rounds[rank])[0], ints(combine.rounds[rank])[0] = -times/2, 1<<31-times/2
		p := r.record(dispatch.signal(rank, r.below(r.alloc("sent", ops.I32, ranks), 1000)), dispatch.await(rank, patience),
			combine.signal(rank, dispatch.counts[rank]), combine.await(rank, patience))
		programs[rank] = program{repeated{p.Program, times}, slices.Repeat(p.list, times)}
	}
	r.check(fmt.Sprint(times, " rounds"), programs...)
}

// testFailure has rank 0 wait for three ranks, of which rank 1 has signalled only the round before. If abort
// is nil the wait times out.
func testFailure(r *rig, phase ops.Phase, cause error, abort func(ops.Backend)) {
	const ranks, silent = 3, 1
	m := r.meeting(phase, ranks)
	timeout := patience
	if abort == nil {
		timeout = 50 * time.Millisecond
	}
	for _, round := range m.rounds {
		ints(round)[0] = 6
	}
	ops.Elems[uint64](m.flags[0].Host)[silent] = 6<<32 | 9
	r.rank = 2
	peer := r.record(m.signal(2, r.alloc("sent", ops.I32, 1)))
	r.rank = 0
	signal, later := m.signal(0, r.alloc("sent", ops.I32, 1)), m.await(0, patience)
	later.Counts = r.alloc("the later Await's Counts", ops.I32, ranks)
	failing, after := r.record(signal, m.await(0, timeout)), r.record(signal, later)
	r.check("a peer's signal", peer)

	if abort != nil {
		abort(r.backends[0])
	}
	for i, p := range []program{failing, after} {
		r.label = [...]string{"the failing wait", "a signal and a wait after it"}[i]
		start := time.Now()
		err := errors.Join(p.Run(), r.wait(0))
		var failed *ops.WaitError
		switch waited := time.Since(start); {
		case !errors.As(err, &failed) || !errors.Is(err, cause):
			r.failf("got error %v, want a *WaitError for %q", err, cause)
		case failed.Phase != phase || abort == nil && failed.Peer != silent:
			r.failf("got %q, want rank %d's %v", failed, silent, phase)
		case waited >= patience:
			r.failf("failed only at its deadline")
		case i == 0 && abort == nil && waited < timeout*9/10:
			r.failf("gave up after %v of %v", waited, timeout)
		}
		if i == 0 {
			consult(signal)
			clear(m.counts[0].Host)
		} else {
			clear(later.Counts.Host)
		}
		// A back end that has failed need not fill a Read, so a healthy one looks.
		for _, b := range r.buffers {
			must(r.backends[silent].Read(b.got, b.device)())
		}
		if i == 1 {
			r.adopt(signal.Round)
		}
		r.verifyRest()
	}
}
