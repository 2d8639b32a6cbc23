package ep_test

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/conformance"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops"
)

// echoes is an exchange on the CPU, among 16 domains of one rank, whose experts return what they are given.
type echoes struct {
	tokens, roundRows          int
	compact, exact, fixedSizes bool
	// choose returns the two experts of a token.
	choose func(random *rand.Rand, rank int) []int
}

const manyDomains, manyExperts = 16, 64

func evenly(random *rand.Rand, _ int) []int { return random.Perm(manyExperts)[:2] }

// outcome is a rank's sums, and what its experts were given.
type outcome struct {
	sums               []float32
	rounds, rows, room int // the room is the rows that its messages could have had
}

func (e echoes) config() ep.Config {
	return ep.Config{
		Placement: must(ep.Spread(manyExperts, manyDomains)), Hidden: hidden, TopK: 2, Domains: ep.DomainsOf(1, manyDomains),
		RoundRows: e.roundRows, RoundBuffers: ep.PipelinedRounds, Compact: e.compact, Exact: e.exact, Timeout: time.Minute,
	}
}

func (e echoes) run(t *testing.T) []outcome {
	t.Helper()
	outcomes := make([]outcome, manyDomains)
	backends, links := connect(t, backendtest.CPU, e.config())
	if err := conformance.Together(backends, links, func(b ops.Backend, link ep.Link, ready conformance.Barrier) error {
		link.FixedSizes = e.fixedSizes
		a, o, random := &ops.Arena{Backend: b}, &outcomes[link.Rank], rand.New(rand.NewPCG(uint64(link.Rank), 0))
		x, tokens, out := ep.NewExchange(a, link), plannedTokens(a, link.Config, e.tokens), a.New(ops.F32, e.tokens, hidden)
		a.Fill(tokens.Rows.Live, ops.Bytes([]int32{int32(e.tokens)}))
		for token := range e.tokens {
			ids := e.choose(random, link.Rank)
			a.Fill(tokens.IDs.At(token), ops.Bytes([]int32{int32(ids[0]), int32(ids[1])}))
		}
		list := must(x.Apply(tokens, func(r ep.Received) []ops.Op {
			return append(echo(r), ops.Call{Do: func() {
				o.rounds++
				for _, count := range ops.Elems[int32](r.Counts.Host) {
					o.rows, o.room = o.rows+int(count), o.room+r.MaxRows
				}
			}})
		}, ep.Sum{Scale: 1, Out: out}))
		setUp := []ops.Op{ops.Random{Seed: uint64(link.Rank), Deviation: 1, Out: tokens.Hidden}, ops.Random{Mean: 1, Deviation: 1, Out: tokens.Weights}}
		err := cmp.Or(a.Err, ready(), ops.Run(b, append(setUp, list...)...))
		o.sums = slices.Clone(ops.Elems[float32](out.Host))
		return err
	}); err != nil {
		t.Fatal(err)
	}
	return outcomes
}

// Rounds of 32 rows take 512 tokens in 16, unless they are compact. Then one rank's skew is enough to give every rank more.
func TestRoundsFollowTheRouting(t *testing.T) {
	skewed := func(ranks int) func(*rand.Rand, int) []int {
		return func(random *rand.Rand, rank int) []int {
			if rank < ranks {
				return []int{manyExperts - 1, ops.NoExpert}
			}
			return evenly(random, rank)
		}
	}
	for _, c := range []struct {
		skewed, rounds int
		exact          bool
	}{{0, 4, false}, {1, 16, true}, {manyDomains, 16, false}} {
		e := echoes{tokens: 512, roundRows: 32, exact: c.exact, choose: skewed(c.skewed)}
		fixed := e.run(t)
		e.compact = true
		for rank, got := range e.run(t) {
			if got.rounds != c.rounds || fixed[rank].rounds != 16 {
				t.Fatalf("%+v: rank %d took %d compact rounds, and %d of the others", c, rank, got.rounds, fixed[rank].rounds)
			}
			if !slices.Equal(got.sums, fixed[rank].sums) || got.sums[len(got.sums)-1] == 0 {
				t.Fatalf("%+v: rank %d has other sums than without compact rounds, or none", c, rank)
			}
		}
		if got := e.config().Rounds(e.tokens); c.skewed == 0 && (got > c.rounds || got < c.rounds-1) { // the neediest rank may take one more
			t.Errorf("even routing is expected to take %d rounds, and takes %d", got, c.rounds)
		}
	}
}

// A domain gets 12% of the tokens, which is how full its slabs would be with a row for each.
func TestSlabsAreFilled(t *testing.T) {
	for tokens, least := range map[int]float64{128: 0.5, 4096: 0.75} {
		rows, room := 0, 0
		for _, o := range (echoes{tokens: tokens, roundRows: 128, compact: true, fixedSizes: true, choose: evenly}).run(t) {
			rows, room = rows+o.rows, room+o.room
		}
		if used := float64(rows) / float64(room); used < least {
			t.Errorf("%d tokens use %.2f of their slabs, want %.2f or more", tokens, used, least)
		}
	}
}

func TestInboxServesOneRoundAtATime(t *testing.T) {
	c := ep.Config{Placement: must(ep.Spread(2, 2)), Hidden: hidden, TopK: 1, Domains: []int{1, 1}, RoundRows: 1, RoundBuffers: 2, Timeout: time.Minute}
	backendtest.Each(t, false, func(t *testing.T, open backendtest.Open) {
		backends, links := connect(t, open, c)
		err := conformance.Together(backends, links, func(b ops.Backend, link ep.Link, ready conformance.Barrier) error {
			a := &ops.Arena{Backend: b}
			h := must(ep.NewExchange(a, link).Throughput(plannedTokens(a, c, 2)))
			wrong := must(b.Record(slices.Concat(
				h[0].SendDispatch(), h[1].SendDispatch(), h[0].ReceiveDispatch(), h[1].ReceiveDispatch(), h[0].SendCombine(), h[1].SendCombine(),
			)...))
			return cmp.Or(ready(), wrong.Run())
		})
		if !errors.Is(err, ep.ErrInboxInUse) {
			t.Errorf("got %v", err)
		}
	})
}
