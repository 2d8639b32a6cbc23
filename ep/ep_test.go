package ep_test

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/conformance"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect(t *testing.T, open backendtest.Open, c ep.Config) (backends []ops.Backend, links []ep.Link) {
	var members []ep.Member
	for range c.Placement.Ranks() {
		backends = append(backends, open(t))
		members = append(members, ep.Member{Backend: backends[len(members)], Config: c})
	}
	return backends, must(peer.Connect(members))
}

func check(t *testing.T, open backendtest.Open, c conformance.Case) {
	t.Run(c.Name, func(t *testing.T) {
		backends, links := connect(t, open, c.Config)
		if err := conformance.Together(backends, links, c.Check); err != nil {
			t.Errorf("%+v: %v", c.Config, err)
		}
	})
}

func TestConformance(t *testing.T) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		for _, c := range conformance.Cases() {
			check(t, open, c)
		}
	})
}

// onHost returns the first number for the CPU, and the second for a GPU.
func onHost(t *testing.T, open backendtest.Open, host, gpu int) int {
	if open(t).Info().Host {
		return host
	}
	return gpu
}

func TestRandomGroups(t *testing.T) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		for seed := range onHost(t, open, 60, 12) { // each new shape compiles kernels
			check(t, open, conformance.Random(uint64(seed)))
		}
	})
}

func TestBackToBack(t *testing.T) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		exchanges := conformance.Exchanges(onHost(t, open, 300, 37_500))
		for _, variant := range []ep.Config{{}, {Fetch: true}, {Compact: true}} {
			config := conformance.StressConfig(5, 3)
			config.Fetch, config.Compact = variant.Fetch, variant.Compact
			backends, links := connect(t, open, config)
			if err := conformance.Together(backends, links, func(b ops.Backend, link ep.Link, ready conformance.Barrier) error {
				return conformance.Stress(b, link, ready, exchanges)
			}); err != nil {
				t.Errorf("%+v: %v", config, err)
			}
		}
	})
}

// tampered is a back end that changes operations before it records them.
type tampered struct {
	ops.Backend
	change func(ops.Op) ops.Op
}

func (b tampered) Record(list ...ops.Op) (ops.Program, error) {
	list = slices.Clone(list)
	for i, op := range list {
		list[i] = b.change(op)
	}
	return b.Backend.Record(list...)
}

func changing[T ops.Op](change func(*T)) func(ops.Op) ops.Op {
	return func(op ops.Op) ops.Op {
		if typed, ok := op.(T); ok {
			change(&typed)
			return typed
		}
		return op
	}
}

func TestConformanceFindsFaults(t *testing.T) {
	cases := conformance.Cases()
	for want, fault := range map[string]struct {
		in     string
		change func(ops.Op) ops.Op
	}{
		"in the inbox":  {"FP8/throughput", changing(func(op *ops.DispatchSend) { op.PowerOfTwo = true })},
		"the weights":   {"replicas/low latency", changing(func(op *ops.DispatchSend) { op.In.Weights = op.In.IDs })},
		"running load":  {"replicas/throughput", changing(func(op *ops.DispatchSend) { op.Load = ops.Tensor{} })},
		"groups' start": {"top 32/low latency", changing(func(op *ops.Sort) { op.Alignment = 1 })},
		"in the groups": {"top 32/throughput", changing(func(op *ops.Pack) { op.Counts = op.Counts.Slice(0, 1) })},
		"sum of token":  {"hidden 2880/low latency", changing(func(op *ops.Combine) { op.Scale *= 1.0001 })},
		"channel":       {"top 32/throughput", changing(func(op *ops.CombineSend) { op.Sum = false })},
		"should be":     {"compact/throughput", changing(func(op *ops.FillRound) { op.After = ops.Tensor{} })},
		"the layout":    {"replicas/throughput", changing(func(op *ops.Layout) { op.Rank++ })},
	} {
		c := cases[slices.IndexFunc(cases, func(c conformance.Case) bool { return c.Name == fault.in })]
		backends, links := connect(t, backendtest.CPU, c.Config)
		backends[1] = tampered{backends[1], fault.change}
		if err := conformance.Together(backends, links, c.Check); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q in it", err, want)
		}
	}
}

// group is four ranks in two domains, each with one token, whose experts return ones.
type group struct {
	backends  []ops.Backend
	exchanges []*ep.Exchange
	tokens    []ep.Tokens
	outs      []ops.Tensor
	programs  []ops.Program
}

const hidden, experts = 8, 8

type mode string

const lowLatency, throughput, compact mode = "low latency", "throughput", "compact"

// newGroup routes each rank's token by its logits, if there are any, and otherwise to experts 0 and 7.
func newGroup(t *testing.T, open backendtest.Open, m mode, timeout time.Duration, logits []float32) *group {
	c := ep.Config{Placement: must(ep.Spread(experts, 4)), Hidden: hidden, TopK: 2, Domains: []int{2, 2}, RoundRows: 1, Timeout: timeout}
	room := 1
	switch m {
	case lowLatency:
		c.LowLatencyRows = 1
	case compact:
		c.Compact, room = true, 3 // so that the ranks must agree on their rounds
	}
	backends, links := connect(t, open, c)
	g := &group{backends: backends}
	for rank, b := range backends {
		a := &ops.Arena{Backend: b}
		x, out := ep.NewExchange(a, links[rank]), a.New(ops.F32, room, hidden)
		tokens := ep.Tokens{
			Rows: ops.Count{Live: must(ops.Upload(b, ops.I32, []int32{1}, 1)), Max: room}, Hidden: a.New(ops.BF16, room, hidden),
			IDs:     must(ops.Upload(b, ops.I32, slices.Repeat([]int32{0, 7}, room), room, 2)),
			Weights: must(ops.Upload(b, ops.F32, slices.Repeat([]float32{1, 1}, room), room, 2)),
		}
		var list []ops.Op
		if logits != nil {
			list = append(list, ops.Route{Rows: tokens.Rows, Logits: must(ops.Upload(b, ops.F32, slices.Repeat(logits, room), room, experts)), IDs: tokens.IDs, Weights: tokens.Weights})
		}
		list = append(list, must(x.Apply(tokens, func(r ep.Received) (fills []ops.Op) {
			for _, to := range slices.Concat(r.Out, r.Lone) {
				fills = append(fills, ops.Random{Mean: 1, Out: to})
			}
			return fills
		}, ep.Sum{Scale: 1, Out: out}))...)
		g.exchanges, g.tokens, g.outs = append(g.exchanges, x), append(g.tokens, tokens), append(g.outs, out)
		g.programs = append(g.programs, must(b.Record(list...)))
	}
	return g
}

// run runs some ranks, and returns each one's error.
func (g *group) run(ranks ...int) []error {
	errs, done := make([]error, len(g.backends)), make(chan bool)
	for _, rank := range ranks {
		go func() {
			errs[rank] = cmp.Or(g.programs[rank].Run(), ops.Wait(g.backends[rank]))
			done <- true
		}()
	}
	for range ranks {
		<-done
	}
	return errs
}

// sum returns the first channel of a rank's result. A failed rank still shows its memory.
func (g *group) sum(rank int) float32 {
	values, _ := ops.Download[float32](g.backends[rank], g.outs[rank])
	return values[0]
}

func inEachMode(t *testing.T, test func(t *testing.T, open backendtest.Open, m mode)) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		for _, m := range []mode{lowLatency, throughput, compact} {
			t.Run(string(m), func(t *testing.T) { test(t, open, m) })
		}
	})
}

// forever is a timeout that no test should reach: it would give the wrong cause.
const forever = time.Minute

func wantFailure(t *testing.T, err error, peer int, cause error) {
	t.Helper()
	if e, ok := errors.AsType[*ops.ExchangeError](err); !ok || !errors.Is(err, cause) || peer >= 0 && (e.Peer != peer || e.Phase != ops.PhaseDispatch) {
		t.Errorf("got %v, want rank %d's dispatch to fail with %q", err, peer, cause)
	}
}

func TestBadIDFailsTheGroupAtOnce(t *testing.T) {
	inEachMode(t, func(t *testing.T, open backendtest.Open, m mode) {
		for _, ids := range [][]int32{{0, experts}, {-2, 3}, {math.MaxInt32, math.MinInt32}, {5, 5}} {
			g := newGroup(t, open, m, forever, nil)
			must(0, g.backends[2].Write(g.tokens[2].IDs, ops.Bytes(ids)))
			for rank, err := range g.run(0, 1, 2, 3) {
				if rank == 2 {
					wantFailure(t, err, 2, ops.ErrBadExpert)
				} else {
					wantFailure(t, err, -1, ops.ErrPeerFailed)
				}
				if sum := g.sum(rank); sum != 0 {
					t.Errorf("ids %v: rank %d added up %g", ids, rank, sum)
				}
			}
		}
	})
}

// Only one rank needs a third round, and fails in it.
func TestBadIDInALaterRound(t *testing.T) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		g := newGroup(t, open, compact, forever, nil)
		must(0, g.backends[2].Write(g.tokens[2].Rows.Live, ops.Bytes([]int32{3})))
		must(0, g.backends[2].Write(g.tokens[2].IDs.At(2), ops.Bytes([]int32{0, experts})))
		for rank, err := range g.run(0, 1, 2, 3) {
			if rank == 2 {
				wantFailure(t, err, 2, ops.ErrBadExpert)
			} else {
				wantFailure(t, err, -1, ops.ErrPeerFailed)
			}
		}
	})
}

func TestAbsentRankTimesOut(t *testing.T) {
	inEachMode(t, func(t *testing.T, open backendtest.Open, m mode) {
		g := newGroup(t, open, m, 400*time.Millisecond, nil)
		errs, named := g.run(0, 1, 2)[:3], false
		for rank, err := range errs {
			e, ok := errors.AsType[*ops.ExchangeError](err)
			if !ok || g.sum(rank) != 0 {
				t.Fatalf("rank %d gave %v, and added up %g", rank, err, g.sum(rank))
			}
			named = named || *e == ops.ExchangeError{Peer: 3, Phase: ops.PhaseDispatch, Cause: ops.ErrTimeout}
		}
		if !named {
			t.Errorf("nobody names rank 3: %v", errs)
		}
	})
}

func TestTransportErrorEndsEveryWait(t *testing.T) {
	inEachMode(t, func(t *testing.T, open backendtest.Open, m mode) {
		g, linkDown := newGroup(t, open, m, forever, nil), errors.New("link down")
		time.AfterFunc(20*time.Millisecond, func() { g.backends[1].Abort(linkDown) })
		errs := g.run(0, 1, 2)
		wantFailure(t, errs[1], -1, linkDown)
		wantFailure(t, errs[0], -1, ops.ErrPeerFailed)
		wantFailure(t, errs[2], -1, ops.ErrPeerFailed)
	})
}

func TestRouterRowOfNaN(t *testing.T) {
	inEachMode(t, func(t *testing.T, open backendtest.Open, m mode) {
		g := newGroup(t, open, m, forever, slices.Repeat([]float32{float32(math.NaN())}, experts))
		must(0, errors.Join(g.run(0, 1, 2, 3)...))
		if load := must(ops.Download[uint64](g.backends[3], g.exchanges[3].Load)); !slices.Equal(load, []uint64{1, 1, 0, 0, 0, 0, 0, 0}) {
			t.Errorf("the experts were chosen %v times", load)
		}
	})
}

func TestWaitedTimeNamesTheLateRank(t *testing.T) {
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		g, late := newGroup(t, open, lowLatency, forever, nil), make(chan []error)
		time.AfterFunc(200*time.Millisecond, func() { late <- g.run(2) })
		must(0, errors.Join(append(g.run(0, 1, 3), <-late...)...))
		waited := must(ops.Download[time.Duration](g.backends[0], g.exchanges[0].Waited))
		if slices.Max(waited) != waited[2] || waited[2] == 0 || g.sum(0) != 2 {
			t.Errorf("rank 0 waited %v, and added up %g", waited, g.sum(0))
		}
	})
}
