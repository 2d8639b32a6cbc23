package ep_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/shunt/shunt/ep"
	"github.com/shunt/shunt/ep/peer"
	"github.com/shunt/shunt/internal/backendtest"
	"github.com/shunt/shunt/ops"
)

func twoRanks() ep.Config {
	return ep.Config{Placement: must(ep.Spread(8, 2)), Hidden: 64, TopK: 2, LowLatencyRows: 4, Timeout: time.Second}
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %q", err, want)
	}
}

func TestRanksThatDisagreeAreRefused(t *testing.T) {
	for want, change := range map[string]func(*ep.Config){
		"Hidden: rank 0 has 64, and rank 1 has 72":       func(c *ep.Config) { c.Hidden = 72 },
		"Precision: rank 0 has BF16, and rank 1 has FP8": func(c *ep.Config) { c.Precision = ep.FP8 },
		"Domains":   func(c *ep.Config) { c.Domains = []int{1, 1} },
		"Exact":     func(c *ep.Config) { c.Exact = true },
		"Placement": func(c *ep.Config) { c.Placement = must(ep.NewPlacement(8, [][]int{{4, 5, 6, 7}, {0, 1, 2, 3}})) },
	} {
		other := twoRanks()
		change(&other)
		_, err := peer.Connect([]ep.Member{{Backend: backendtest.CPU(t), Config: twoRanks()}, {Backend: backendtest.CPU(t), Config: other}})
		wantError(t, err, "disagree on "+want)
	}
}

func TestBadSettingsAreRefused(t *testing.T) {
	for want, change := range map[string]func(*ep.Config){
		"multiple of 8": func(c *ep.Config) { c.Hidden = 60 },
		"up to 262144":  func(c *ep.Config) { c.Hidden = 1 << 62 },
		"top-k is 33":   func(c *ep.Config) { c.TopK = 33 },
		"0 and 0 rows":  func(c *ep.Config) { c.LowLatencyRows = 0 },
		"[2 1]":         func(c *ep.Config) { c.Domains = []int{2, 1} },
		"deadline":      func(c *ep.Config) { c.Timeout = 0 },
	} {
		c := twoRanks()
		change(&c)
		wantError(t, c.Check(), want)
	}
	for want, held := range map[string][][]int{
		"no rank holds expert 1": {{0}, {0}}, "holds no expert": {{0, 1}, {}}, "holds expert 0": {{0, 0, 1}}, "holds expert 2": {{0, 1, 2}},
	} {
		_, err := ep.NewPlacement(2, held)
		wantError(t, err, want)
	}
	_, err := ep.Spread(1<<40, 2)
	wantError(t, err, "at most 8192")
}

func TestSpreadGivesTheFirstRanksMore(t *testing.T) {
	p := must(ep.Spread(30, 8))
	for rank, want := range []int{4, 4, 4, 4, 4, 4, 3, 3} {
		if got := p.Held(rank); len(got) != want {
			t.Errorf("rank %d holds %v", rank, got)
		}
	}
}

func TestWindowDoesNotGrowWithExperts(t *testing.T) {
	few, many := twoRanks(), twoRanks()
	many.Placement = must(ep.Spread(896, 2))
	if few.WindowSize() != many.WindowSize() {
		t.Errorf("%d bytes for 8 experts, and %d for 896", few.WindowSize(), many.WindowSize())
	}
}

func TestTokensThatDoNotFitAreRefused(t *testing.T) {
	backends, links := connect(t, backendtest.CPU, twoRanks())
	a := &ops.Arena{Backend: backends[0]}
	x := ep.NewExchange(a, links[0])
	tokens := ep.Tokens{Rows: ops.Count{Max: 5}, Hidden: a.New(ops.BF16, 5, 64), IDs: a.New(ops.I32, 5, 2), Weights: a.New(ops.F32, 5, 2)}
	if _, err := x.LowLatency(0, tokens); !errors.Is(err, ep.ErrTooManyRows) {
		t.Errorf("five rows in buffers of four give %v", err)
	}
	_, err := x.Throughput(tokens)
	wantError(t, err, "RoundRows")
	tokens.Rows.Max, tokens.Hidden = 4, a.New(ops.F32, 5, 64)
	_, err = x.LowLatency(0, tokens)
	wantError(t, err, "Hidden is f32[5 64]")
}
