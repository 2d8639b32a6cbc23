package opstest

import (
	"fmt"
	"math"
	"slices"

	vector "gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/ops/reference"
)

// longChunkCases have chunks that are long enough for MLA's expanded form.
func longChunkCases() []testCase {
	fresh := []step{{sequences: []sequence{{tokens: 256}}}}
	mixed := []step{
		{2, []sequence{{cached: 40, tokens: 1}, {tokens: 1}, {cached: 500, tokens: 3}, {cached: 379, tokens: 270}, {cached: 3, tokens: 1}, {tokens: 140}}},
		{},
		{sequences: []sequence{{tokens: 420}}},
		{sequences: slices.Concat([]sequence{{cached: 128, tokens: 256}}, slices.Repeat([]sequence{{cached: 2, tokens: 1}}, 2))},
		{sequences: slices.Concat(slices.Repeat([]sequence{{cached: 17, tokens: 2}}, 40), []sequence{{cached: 1, tokens: 320}})},
		// A context whose keys and values do not fit Scratch for all heads at once.
		{sequences: []sequence{{cached: 1750, tokens: 250}}},
	}
	longCase := func(s mlaShape, most int, runs []step) testCase {
		return testCase{fmt.Sprintf("MLA/long_%v/max=%d", s, most), func(r *rig) { testLongChunks(r, s, most, runs) }}
	}
	return []testCase{
		longCase(mlaShape{4, 512, 64, 128, 128, true, false}, 256, fresh),
		longCase(mlaShape{3, 512, 64, 128, 128, true, false}, 420, mixed),
		longCase(mlaShape{2, 448, 64, 128, 128, false, true}, 420, mixed),
		longCase(mlaShape{35, 512, 64, 128, 128, true, false}, 256, fresh),
	}
}

func testLongChunks(r *rig, s mlaShape, most int, runs []step) {
	op := r.mla(s, most, capacity(most), false)
	p := r.record(op)
	for i, run := range runs {
		run.sequences = slices.Clone(run.sequences) // stage gives them pages
		r.stage(asAttention(op), run)
		r.activations(op.Queries, replay{run.tokens(), i == 4})
		r.activations(op.Latent, replay{run.tokens(), i == 2})
		poison(op.Scratch)
		if i == 3 {
			mlaCensus(op, run)
		}
		r.check(run, p)
	}
}

// admitExpanded takes the estimate of the absorbed form, and replaces it for each chunk whose result is nearer the
// expanded form's. So a chunk must keep to one of the forms in all its tokens and heads.
func (r *rig) admitExpanded(op ops.MLA, out estimate) {
	b := op.Batch
	for s := live(b.Decodes); s < live(b.Decodes)+live(b.Chunks); s++ {
		first, end := int(ints(b.Starts)[s]), int(ints(b.Starts)[s+1])
		rows, own := op.Out.Slice(first, end), out.from(first*op.Out.Dim(1))
		absorbed := r.misses(rows, own)
		if absorbed == 0 {
			continue
		}
		expanded := expandedEstimate(op, s)
		if r.misses(rows, expanded) < absorbed {
			copy(own.want, expanded.want)
			copy(own.slack, expanded.slack)
		}
	}
}

// expandedEstimate returns that of one sequence's rows of Out.
func expandedEstimate(op ops.MLA, sequence int) estimate {
	heads, nope, rope := op.KeyUp.Dim(0), op.KeyUp.Dim(2), op.RoPE.Dim(1)
	first, end := int(ints(op.Batch.Starts)[sequence]), int(ints(op.Batch.Starts)[sequence+1])
	exact := op
	exact.Out = temporary(ops.F32, end, op.Out.Dim(1))
	reference.ExpandedMLA(exact, sequence)
	out, cached := around(exact.Out.Slice(first, end)), readHistory(asAttention(op), sequence, 0)
	for h := range heads {
		history := expandHistory(op, cached, h)
		for t := first; t < end; t++ {
			given := op.Queries.At(t).Slice(h*(nope+rope), (h+1)*(nope+rope))
			query := concat(around(given.Slice(0, nope)), rotatedMLA(op, t, given.Slice(nope, nope+rope)))
			result := out.row((t-first)*heads+h, op.ValueUp.Dim(1))
			seen, last := history, int(ints(op.Batch.Positions)[t])
			if op.Picks.Present() {
				seen, last = history.picked(op, t)
			}
			seen.bound(result, query, last, math.Inf(-1))
			for c, v := range result.want {
				result.slack[c] += math.Abs(v) * halfBF16 // the shares may be rounded for their sum too
			}
		}
	}
	return out
}

// expandHistory returns one head's keys and values, given the cached rows.
func expandHistory(op ops.MLA, cached history, head int) history {
	rank, nope, rope := op.KeyUp.Dim(1), op.KeyUp.Dim(2), op.RoPE.Dim(1)
	keyUp := make([]float64, nope*rank) // transposed
	for i, v := range values(op.KeyUp.At(head)) {
		keyUp[i%nope*rank+i/nope] = v
	}
	var latent []float64
	for position := range slices.Chunk(cached.keys, rank+rope) {
		latent = append(latent, position[:rank]...)
	}
	project := func(weight []float64) estimate {
		e := estimate{gemm(latent, weight, rank), gemm(absolute(latent), absolute(weight), rank)}
		vector.Scale(sumError(rank), e.slack)
		return e.rounded()
	}
	nopeKeys, ownValues := project(keyUp), project(values(op.ValueUp.At(head)))

	h := history{scale: cached.scale, valueSizes: absolute(ownValues.want), valueSlacks: ownValues.slack}
	for j := range len(latent) / rank {
		key := concat(nopeKeys.row(j, nope), estimate{row(cached.keys, j, rank+rope)[rank:], make([]float64, rope)})
		h.keys, h.keySlacks = append(h.keys, key.want...), append(h.keySlacks, key.slack...)
	}
	h.keySizes = absolute(h.keys)
	return h
}

// picked returns those rows of an expanded history that a token attends to, and the number of the last.
func (h history) picked(op ops.MLA, token int) (history, int) {
	sparse, keyDim, valueDim := op.Sparse(), op.KeyUp.Dim(2)+op.RoPE.Dim(1), op.ValueUp.Dim(1)
	_, entries := sparse.Count(int(ints(op.Batch.Positions)[token]))
	take := func(all []float64, width int) []float64 {
		rows := make([]float64, 0, entries*width)
		for i := range entries {
			rows = append(rows, row(all, sparse.Entry(token, 0, i), width)...)
		}
		return rows
	}
	h.keys, h.keySizes, h.keySlacks = take(h.keys, keyDim), take(h.keySizes, keyDim), take(h.keySlacks, keyDim)
	h.valueSizes, h.valueSlacks = take(h.valueSizes, valueDim), take(h.valueSlacks, valueDim)
	return h, entries - 1
}

func concat(a, b estimate) estimate {
	return estimate{slices.Concat(a.want, b.want), slices.Concat(a.slack, b.slack)}
}
