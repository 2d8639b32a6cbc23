package opstest

import (
	"math"
	"slices"

	vector "gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/ops"
)

func nGramCases() []testCase {
	return slices.Concat(
		forMaxima("NGram/embed", []int{40}, func(r *rig, most int) { r.nGramEmbed(most, false, true).test(r) }),
		forMaxima("NGram/embed/snapshots", []int{40}, func(r *rig, most int) { r.nGramEmbed(most, false, false).test(r) }),
		forMaxima("NGram/embed/decode", []int{2}, func(r *rig, most int) { r.nGramEmbed(most, true, true).test(r) }),
		forMaxima("NGram/convolution", []int{70}, func(r *rig, most int) { r.dilated(most, false, true).test(r) }),
		forMaxima("NGram/convolution/snapshots", []int{70}, func(r *rig, most int) { r.dilated(most, false, false).test(r) }),
		forMaxima("NGram/convolution/decode", []int{2}, func(r *rig, most int) { r.dilated(most, true, true).test(r) }),
		forMaxima("NGram/match_and_add", []int{2, 16}, testNGramMatch))
}

// nGramEmbed has so few tokens that many are boundaries.
func (r *rig) nGramEmbed(most int, decodeOnly, drafts bool) recurrent {
	const vocab, dim = 6, 24
	rows := capacity(most)
	op := ops.NGramEmbed{
		Tokens: r.alloc("Tokens", ops.I32, rows), Last: r.below(r.alloc("Last", ops.I32, 3), vocab), Boundary: 2,
		Sizes: []int32{31, 37, 41, 43, 47, 53}, Table: r.matrix("Table", 252, dim),
		History: r.alloc("History", ops.I32, most+1, ops.NGramHistory), Out: r.alloc("Out", ops.BF16, rows, 6*dim),
	}
	for range 4 {
		op.Multipliers = append(op.Multipliers, r.Int64N(math.MaxInt64/vocab)|1)
	}
	return recurrent{
		batch: r.stateBatch(most, rows, decodeOnly, drafts), states: []ops.Tensor{op.History}, out: op.Out,
		stage: func() { fill(op.Tokens, func(int) float64 { return float64(r.IntN(vocab+3) - 3) }) },
		with:  func(b ops.Batch) []ops.Op { op.Batch = b; return []ops.Op{op} },
	}
}

func (r *rig) dilated(most int, decodeOnly, drafts bool) recurrent {
	const channels, taps, dilation = 72, 4, 3
	rows := capacity(most)
	op := ops.Convolution{
		In: r.alloc("In", ops.BF16, rows, channels), Weight: r.normal(r.alloc("Weight", ops.F32, taps, channels), 0.5),
		History: r.alloc("History", ops.BF16, most+1, (taps-1)*dilation, channels), Out: r.alloc("Out", ops.BF16, rows, channels),
	}
	return recurrent{
		batch: r.stateBatch(most, rows, decodeOnly, drafts), states: []ops.Tensor{op.History}, inputs: []ops.Tensor{op.In}, out: op.Out,
		with: func(b ops.Batch) []ops.Op { op.Batch = b; return []ops.Op{op} },
	}
}

func testNGramMatch(r *rig, most int) {
	const n, hidden = 3, 264
	rows, dealt := capacity(most), ops.Dealt{First: 1, Stride: 3}
	tokens := dealt.Token(rows)
	match := ops.NGramMatch{
		Rows: r.count(most), Dealt: dealt, Queries: r.alloc("Queries", ops.BF16, rows, n, hidden),
		Keys: r.normal(r.alloc("Keys", ops.BF16, tokens, n, hidden), 1), Out: r.alloc("Out", ops.F32, rows, n+2),
	}
	add := ops.NGramAdd{
		Rows: match.Rows, Dealt: dealt, Values: r.normal(r.alloc("Values", ops.F32, tokens, n*hidden), 1),
		Convolved: match.Keys.View(0, ops.BF16, tokens, n*hidden), Streams: r.alloc("Streams", ops.F32, rows, n*hidden),
	}
	p := r.record(match, add)
	for _, run := range replays(most) {
		setLive(match.Rows, run.live)
		r.activations(match.Queries.View(0, ops.BF16, rows, n*hidden), run)
		clear(match.Queries.At(0).At(1).Host)
		r.residual(add.Streams, run)
		r.check(run, p)
	}
}

func (r *rig) verifyNGramMatch(op ops.NGramMatch) {
	n, hidden, out := op.Queries.Dim(1), op.Queries.Dim(2), op.Out
	op.Out = clone(out)
	consult(op)
	for t := range live(op.Rows) {
		e := around(op.Out.At(t).Slice(0, n))
		for j, root := range e.want {
			size := vector.Dot(magnitudes(op.Queries.At(t).At(j)), magnitudes(op.Keys.At(op.Dealt.Token(t)).At(j))) / math.Sqrt(float64(hidden))
			if slack := size * sumError(hidden); root*root > 1e-6+slack {
				e.slack[j] = slack / math.Abs(root)
			} else if size > 0 { // even the sign may differ
				e.slack[j] = 2 * math.Sqrt(1e-6+2*slack)
			}
		}
		r.expect(out.At(t).Slice(0, n), e)
	}
}

func (r *rig) verifyNGramAdd(op ops.NGramAdd) {
	streams := op.Streams
	op.Streams = clone(streams)
	consult(op)
	for t := range live(op.Rows) {
		e := around(op.Streams.At(t))
		vector.AddTo(e.slack, magnitudes(op.Values.At(op.Dealt.Token(t))), magnitudes(op.Convolved.At(op.Dealt.Token(t))))
		vector.Scale(ulp, e.slack)
		r.expect(streams.At(t), e)
	}
}
