package ep

import (
	"math"
	"slices"
	"sort"

	"github.com/shunt/shunt/ops"
)

// This file has what Config.Compact adds to throughput mode.

// A flag's count holds both the rows of a message and the rounds that its sender needs.
const maxCompactRows, maxCompactRounds = 1<<ops.RoundsShift - 1, math.MaxInt32 >> ops.RoundsShift

// compacts reports whether a domain's rows are numbered anew.
func (c Config) compacts() bool { return c.Compact && len(c.Domains) > 1 }

// DomainShare returns the share of a rank's tokens that goes to the domain with the most slots, if all slots are chosen alike.
func (c Config) DomainShare() float64 {
	slots, all := make([]int, max(len(c.Domains), 1)), 0
	for rank, d := range newTopology(c.Placement.Ranks(), c.Domains) {
		slots[d.Index] += len(c.Placement.held[rank])
		all += len(c.Placement.held[rank])
	}
	elsewhere, missed := all-slices.Max(slots), 1.0
	for k := 0; k < c.TopK && missed > 0; k++ {
		missed *= float64(elsewhere-k) / float64(all-k)
	}
	return 1 - missed
}

// RoundTokens returns how many of a rank's tokens a round of throughput mode takes, if the routing is even.
func (c Config) RoundTokens() int {
	if !c.compacts() {
		return c.RoundRows
	}
	return tokensThatFill(c.RoundRows, c.DomainShare())
}

// Rounds returns how many of those so many tokens take.
func (c Config) Rounds(tokens int) int { return ceilDiv(tokens, c.RoundTokens()) }

// The rows that some tokens give a domain have a binomial distribution. These are deviations above its mean: of the fullest of
// one rank's messages, and of the fullest that a large group is likely to have.
const ofRank, ofGroup = 2, 4

func rowsOf(tokens int, share, deviations float64) float64 {
	mean := float64(tokens) * share
	return min(mean+deviations*math.Sqrt(mean*(1-share)), float64(tokens))
}

func tokensThatFill(rows int, share float64) int {
	return sort.Search(int(float64(rows)/share), func(tokens int) bool { return rowsOf(tokens+1, share, ofRank) > float64(rows) })
}

// compaction is a channel's memory for filling rounds. Its tensors are those of ops.FillRound and ops.AgreeRounds.
type compaction struct {
	share      float64 // Config.DomainShare
	mostTokens int     // of a round

	span, counts, signalled     ops.Tensor
	positions, returns, factors ops.Tensor
	passed, rounds              ops.Tensor
}

func newCompaction(a *ops.Arena, c Config, served int) *compaction {
	share, domains := c.DomainShare(), len(c.Domains)
	most := int(2 * float64(c.RoundRows) / share) // a router that keeps to a few groups of experts reaches fewer domains
	return &compaction{
		share: share, mostTokens: most,
		span: a.New(ops.I32, 2), counts: a.New(ops.I32, domains+1), signalled: a.New(ops.I32, domains+1),
		positions: a.New(ops.I32, most, c.TopK), returns: a.New(ops.I32, most, c.TopK), factors: a.New(ops.F32, most, c.TopK),
		passed: a.New(ops.I32, served), rounds: a.New(ops.I32, 1),
	}
}

// filling is what a handle has whose round takes as many tokens as fit.
type filling struct {
	typical int           // the tokens that it is expected to take
	after   ops.Tensor    // I32 [1]: the end of the round before it. The first has none
	agreed  *ops.Decision // only for the first: the rounds that the neediest rank takes
}

// mostTokens bounds those of a handle's round.
func (h *Handle) mostTokens() int {
	if h.filling == nil {
		return h.rows
	}
	return min(h.compact.mostTokens, h.tokens.Rows.Max)
}

// agrees reports whether a handle's dispatch also tells every rank how many rounds the exchange takes.
func (h *Handle) agrees() bool { return h.filling != nil && h.filling.agreed != nil }

// fill returns the operation that picks a round's tokens, and makes a send take those.
func (h *Handle) fill(send *ops.DispatchSend) ops.Op {
	k, t := h.compact, h.tokens
	send.Rows, send.Skip, send.In = ops.Count{Live: last(k.counts), Max: h.mostTokens()}, 0, t.inbox()
	send.First, send.Positions, send.Sent = entry(k.span, 0), k.positions, ops.Tensor{}
	op := ops.FillRound{
		Rows: t.Rows, IDs: t.IDs, Weights: t.Weights, Rank: send.Rank, Places: send.Places,
		Skip: h.first, MostTokens: h.mostTokens(), Quota: h.rows,
		Span: k.span, Counts: k.counts, Signalled: k.signalled, CountRounds: h.agrees(),
		Positions: k.positions, Returns: k.returns, Factors: k.factors, Capacity: h.capacity, Sum: h.sums,
	}
	if h.filling != nil {
		op.After = h.filling.after
	}
	return op
}

// gather makes a sum take its tokens' outputs from the rows that they had in each domain. The last of the counts is that
// of the round's tokens, which this rank has signalled to itself so that a failed wait makes it zero.
func (h *Handle) gather(sum *ops.Combine, s Sum) {
	k := h.compact
	sum.Rows, sum.IDs, sum.Weights = ops.Count{Live: last(h.combined.counts), Max: h.mostTokens()}, k.returns, k.factors
	sum.First, sum.Out, sum.Addend = entry(k.span, 0), s.Out, s.Addend
}

// quota returns the rows of each message in the filled rounds of so many tokens. Where a message costs what it could hold,
// that is no more than even routing needs, unless it would save little.
func (h *Handle) quota(tokens int) int {
	if needed := int(math.Ceil(rowsOf(tokens, h.compact.share, ofGroup))); h.x.link.FixedSizes && 4*needed < 3*tokens {
		tokens = needed
	}
	return min(tokens, h.capacity)
}

// filledRounds replaces rounds of fixed tokens by rounds that take as many as fit, and returns those with the buffers that they take.
//
// The worst routing needs a round for each quota of tokens, so there are that many. Only the first in each buffer is sure to run.
// The later ones of a buffer are one recording, which runs as often as the ranks have agreed.
func filledRounds(fixed []*Handle, describe func(*Handle) round) (rounds []round, buffers int) {
	first, tokens := fixed[0], fixed[0].tokens.Rows.Max
	quota := first.quota(tokens)
	if quota == tokens {
		return []round{describe(first)}, 1
	}
	typical := min(tokensThatFill(quota, first.compact.share), tokens)
	buffers = min(buffersOf(fixed), ceilDiv(tokens, typical))
	if first.x.link.FixedSizes { // such a wire holds the stream, and each buffer's calls take it graphs
		buffers = 1
	}
	filled := func(buffer int, f filling) round {
		f.typical = typical
		return describe(&Handle{x: first.x, channel: fixed[buffer].channel, tokens: first.tokens, rows: quota, filling: &f})
	}
	agreed := &ops.Decision{Value: first.compact.rounds}
	rounds = []round{filled(0, filling{agreed: agreed})}
	var later []func(int) round // for the rounds after the first, until their buffers come round
	for i := 1; i < ceilDiv(tokens, quota); i++ {
		var r round
		if i <= buffers {
			r = filled(i%buffers, filling{after: last(fixed[i-1].compact.span)})
			later = append(later, ifAgreed(r, agreed))
		}
		if i >= buffers {
			r = later[(i-1)%buffers](i)
		}
		rounds = append(rounds, r)
	}
	return rounds, buffers
}

// ifAgreed returns a function that gives a round any index. It then runs only if the ranks need that many.
func ifAgreed(r round, agreed *ops.Decision) func(index int) round {
	send, serve, sum := &ops.Body{Ops: r.send}, &ops.Body{Ops: r.serve}, &ops.Body{Ops: r.sum}
	return func(index int) round {
		needed := func(b *ops.Body) []ops.Op { return []ops.Op{ops.If{Decision: agreed, Above: index, Body: b}} }
		return round{needed(send), needed(serve), needed(sum)}
	}
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
