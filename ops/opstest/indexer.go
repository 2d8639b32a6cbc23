package opstest

import (
	"fmt"
	"math"
	"slices"

	"github.com/shunt/shunt/ops"
)

type indexerShape struct {
	heads, dim, topK    int
	ratio, block, local int
	fp8                 bool
}

func (s indexerShape) String() string {
	return fmt.Sprintf("heads=%d_dim=%d_top=%d", s.heads, s.dim, s.topK) + when(s.ratio > 1, fmt.Sprint("_ratio=", s.ratio)) +
		when(s.block > 1, fmt.Sprint("_block=", s.block)) + when(s.fp8, "_fp8")
}

func indexerCases() (cases []testCase) {
	for _, c := range []struct {
		prefix string
		indexerShape
	}{
		{"", indexerShape{heads: 5, dim: 32, topK: 11, ratio: 1, block: 1}},
		{"", indexerShape{heads: 16, dim: 64, topK: 40, ratio: 4, block: 1, fp8: true}},
		{"", indexerShape{heads: 3, dim: 32, topK: 4, ratio: 1, block: 48, local: 2}},
		{"", indexerShape{heads: 32, dim: 64, topK: 40, ratio: 4, block: 1}},
		{published, indexerShape{heads: 64, dim: 128, topK: 2048, ratio: 1, block: 1}},
		{published, indexerShape{heads: 4, dim: 128, topK: 16, ratio: 1, block: 128, local: 1}},
	} {
		cases = append(cases, forSteps("Indexer/"+c.prefix+c.String(), 40, func(r *rig, most int, decodeOnly bool) {
			testIndexer(r, c.indexerShape, most, decodeOnly)
		})...)
	}
	return cases
}

func testIndexer(r *rig, s indexerShape, most int, decodeOnly bool) {
	const round = 19 // tokens: the last round is short, and so is each round's last tile
	rows, pickers := capacity(most), s.heads
	op := ops.Indexer{
		Batch: r.pagedBatch(r.count(most), rows, decodeOnly), Queries: r.alloc("Queries", ops.BF16, rows, s.heads*s.dim),
		Keys: r.entries("Keys", s.fp8, most, s.ratio, s.dim), Block: s.block, Local: s.local,
	}
	if s.block == 1 {
		op.Weights, pickers = r.alloc("Weights", ops.F32, rows, s.heads), 1
	}
	op.Scores = r.alloc("Scores", ops.F32, round, pickers, (op.Candidates(longestContext)+15)/16*16)
	op.Picks = r.alloc("Picks", ops.I32, rows, pickers, s.topK)
	p, runs := r.record(op), r.entrySteps(most, longestContext, decodeOnly)
	for i, run := range append(runs, runs[3]) {
		r.stageEntries(op.Batch, run, 0, op.Keys)
		r.activations(op.Queries, replay{run.tokens(), i == 0})
		if s.block == 1 {
			r.activations(op.Weights, replay{live: run.tokens()})
		}
		ties := i == len(runs)
		if ties { // the first token's scores are all zero, and half of the others' are
			for t := range run.tokens() {
				clear(op.Queries.At(t).Slice(min(t, 1)*s.dim, s.heads*s.dim).Host)
			}
			if s.block == 1 {
				fill(op.Weights, func(i int) float64 { return float64(1 - i/s.heads%2*2) })
			}
		}
		poison(op.Scores)
		blank(op.Picks)
		r.check(run.String()+when(ties, " with ties"), p)
	}
}

// verifyIndexer lets a candidate change sides only if its score is within rounding of one on the other side.
func (r *rig) verifyIndexer(op ops.Indexer) {
	tokens, pickers := live(op.Batch.Tokens), op.Picks.Dim(1)
	if tokens == 0 {
		return
	}
	exact := op
	exact.Scores, exact.Picks = temporary(ops.F32, tokens, pickers, op.Scores.Dim(2)), clone(op.Picks)
	consult(exact)
	sizes := exact
	sizes.Queries, sizes.Weights, sizes.Keys.Tensor = unsigned(op.Queries), unsigned(op.Weights), unsigned(op.Keys.Tensor)
	sizes.Scores, sizes.Picks = clone(exact.Scores), clone(op.Picks)
	consult(sizes)
	relative := sumError(op.Keys.Dim(2)) + sumError(op.Heads())

	for t, position := range ints(op.Batch.Positions)[:tokens] {
		candidates := op.Candidates(int(position))
		n := min(candidates, op.Picks.Dim(2))
		for picker := range pickers {
			picks, want := op.Picks.At(t).At(picker).Slice(0, n), exact.Picks.At(t).At(picker).Slice(0, n)
			e := estimate{values(exact.Scores.At(t).At(picker))[:candidates], values(sizes.Scores.At(t).At(picker))}
			for i, score := range e.want {
				if e.slack[i] *= relative; score == 0 || math.IsInf(score, 1) { // these tie on any back end
					e.slack[i] = 0
				}
			}
			if got := r.got(picks); couldBeBest(ints(got), e) {
				want = got
			}
			// The mirror keeps picks that are safe for later operations to index with.
			r.expectBits(picks, want)
			copy(picks.Host, want.Host)
		}
	}
	r.adopt(op.Scores)
}

// unsigned returns a copy of an optional tensor, with its magnitudes.
func unsigned(t ops.Tensor) ops.Tensor {
	if !t.Present() {
		return t
	}
	sizes := magnitudes(t)
	return fill(clone(t), func(i int) float64 { return sizes[i] })
}

// couldBeBest reports whether picks ascend, and would be the best if each score were moved in their favour by its slack.
func couldBeBest(picks []int32, scores estimate) bool {
	worst, worstScore := -1, math.Inf(1)
	for i, pick := range picks {
		if pick < 0 || int(pick) >= len(scores.want) || i > 0 && pick <= picks[i-1] {
			return false
		}
		if score := scores.want[pick] + scores.slack[pick]; score <= worstScore {
			worst, worstScore = int(pick), score
		}
	}
	for i, score := range scores.want {
		score -= scores.slack[i]
		if _, picked := slices.BinarySearch(picks, int32(i)); !picked && (score > worstScore || score == worstScore && i < worst) {
			return false
		}
	}
	return true
}
