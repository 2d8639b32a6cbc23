package opstest

import (
	"fmt"
	"math"
	"slices"

	"github.com/shunt/shunt/ops"
)

// sparseShape describes a SparseAttention. With a ratio of 0 it has no entries, and with a topK of 0 no picks.
type sparseShape struct {
	heads, kvHeads, dim        int
	window, ratio, topK, block int
	values, sinks, fp8         bool
	tail                       bool // with one list of picks for all KV heads
}

func (s sparseShape) String() string {
	return fmt.Sprintf("heads=%d_kv=%d_dim=%d_window=%d_ratio=%d_top=%dx%d", s.heads, s.kvHeads, s.dim, s.window, s.ratio, s.topK, s.block) +
		when(s.values, "_values") + when(s.sinks, "_sinks") + when(s.fp8, "_fp8") + when(s.tail, "_tail")
}

func sparseCases() (cases []testCase) {
	for _, c := range []struct {
		prefix string
		sparseShape
	}{
		{"", sparseShape{heads: 3, kvHeads: 1, dim: 32, window: 21, ratio: 4, topK: 300, block: 1, sinks: true}},
		{"", sparseShape{heads: 20, kvHeads: 1, dim: 64, window: 40, ratio: 32, fp8: true}},
		{"", sparseShape{heads: 4, kvHeads: 2, dim: 32, window: 5, sinks: true}},
		{"", sparseShape{heads: 6, kvHeads: 2, dim: 96, ratio: 1, topK: 7, block: 48, values: true}},
		{"", sparseShape{heads: 6, kvHeads: 2, dim: 256, ratio: 1, topK: 30, block: 4, values: true, tail: true}},
		{"", sparseShape{heads: 3, kvHeads: 1, dim: 512, window: 70, ratio: 32, sinks: true}},
		{published, sparseShape{heads: 8, kvHeads: 1, dim: 512, window: 128, fp8: true}},
		{published, sparseShape{heads: 64, kvHeads: 1, dim: 512, window: 128, ratio: 4, topK: 512, block: 1, sinks: true}},
		{published, sparseShape{heads: 64, kvHeads: 4, dim: 128, ratio: 1, topK: 16, block: 128, values: true, fp8: true}},
	} {
		cases = append(cases, forSteps("Sparse/"+c.prefix+c.String(), 16, func(r *rig, most int, decodeOnly bool) {
			testSparse(r, c.sparseShape, most, decodeOnly)
		})...)
	}
	for _, s := range []sparseShape{ // with chunks that are long enough to attend densely under masks
		{heads: 8, kvHeads: 1, dim: 256, ratio: 1, topK: 17, block: 4, values: true, tail: true},
		{heads: 32, kvHeads: 2, dim: 128, ratio: 1, topK: 2, block: 128, values: true, fp8: true},
		{heads: 24, kvHeads: 2, dim: 128, ratio: 1, topK: 60, block: 1, values: true},
	} {
		cases = append(cases, forMaxima("Sparse/"+published+"long_"+s.String(), []int{longChunk}, func(r *rig, most int) { testSparse(r, s, most, false) })...)
	}
	cases = append(cases, forMaxima("Sparse/"+published+"long_mla", []int{longChunk}, func(r *rig, most int) {
		testSparseMLA(r, mlaShape{3, 512, 64, 128, 128, true, false}, 250, most, false)
	})...)
	for _, c := range []struct {
		prefix string
		mlaShape
		topK, most int
	}{
		{"", mlaShape{4, 32, 16, 16, 16, true, false}, 150, 140},
		{"", mlaShape{4, 64, 0, 32, 16, false, false}, 9, 40},
		{published, mlaShape{70, 512, 0, 16, 16, false, false}, 40, 40},
		{published, mlaShape{2, 512, 64, 192, 256, true, true}, 90, longChunk},
		{published, mlaShape{128, 512, 64, 128, 128, true, false}, 2048, 4},
	} {
		name := fmt.Sprint("Sparse/", c.prefix, "mla_", c.mlaShape, "_top=", c.topK)
		cases = append(cases, forSteps(name, c.most, func(r *rig, most int, decodeOnly bool) { testSparseMLA(r, c.mlaShape, c.topK, most, decodeOnly) })...)
	}
	return cases
}

func (r *rig) sparseAttention(s sparseShape, most int, decodeOnly bool) ops.SparseAttention {
	rows := capacity(most)
	op := ops.SparseAttention{
		Batch: r.pagedBatch(r.count(most), rows, decodeOnly), Queries: r.alloc("Queries", ops.BF16, rows, s.heads*s.dim+8),
		Heads: s.heads, KVHeads: s.kvHeads, Block: s.block, Window: s.window,
		Scale: float32(2 / math.Sqrt(float64(s.dim))), Out: r.alloc("Out", ops.BF16, rows, s.heads*s.dim),
	}
	if s.ratio > 0 {
		op.Keys = r.entries("Keys", s.fp8, most, s.ratio, s.kvHeads*s.dim)
	}
	if s.values {
		op.Values = r.entries("Values", s.fp8, most, s.ratio, s.kvHeads*s.dim).Tensor
	}
	if op.Tail = s.tail; s.tail {
		op.Picks = r.alloc("Picks", ops.I32, rows, 1, s.topK)
	} else if s.topK > 0 {
		op.Picks = r.alloc("Picks", ops.I32, rows, s.kvHeads, s.topK)
	}
	if s.window > 0 {
		op.WindowBatch, op.Recent = r.pagedBatch(r.count(most), rows, decodeOnly), r.entries("Recent", s.fp8, most, 1, s.kvHeads*s.dim).Tensor
	}
	if s.sinks {
		op.Sinks = r.normal(r.alloc("Sinks", ops.F32, s.heads), 4)
	}
	return op
}

// longChunk is the Count.Max of the cases with long chunks.
const longChunk = 288

// sparseSteps returns entrySteps and, if there is room, one with a long chunk after a chunk that is too deep in its context for masks.
func (r *rig) sparseSteps(most, context int, decodeOnly bool) []step {
	steps := r.entrySteps(most, context, decodeOnly)
	if most < longChunk {
		return steps
	}
	return append(steps, step{1, []sequence{{cached: 150, tokens: 1}, {cached: 1600, tokens: 7}, {cached: 120, tokens: 256}}})
}

func testSparse(r *rig, s sparseShape, most int, decodeOnly bool) {
	op := r.sparseAttention(s, most, decodeOnly)
	p := r.record(op)
	for i, run := range r.sparseSteps(most, longestContext, decodeOnly) {
		if s.window > 0 {
			r.stageEntries(op.WindowBatch, run, s.window, ops.EntryCache{Tensor: op.Recent, Ratio: 1})
		}
		switch {
		case s.values:
			r.stageEntries(op.Batch, run, 0, op.Keys, ops.EntryCache{Tensor: op.Values, Ratio: s.ratio})
		case s.ratio > 0:
			r.stageEntries(op.Batch, run, 0, op.Keys)
		default:
			describe(op.Batch, run, 0)
		}
		r.pickAtRandom(op)
		r.activations(op.Queries, replay{run.tokens(), i == 0})
		if i == 3 { // every key has the same weight, so that none can go missing unseen
			clear(op.Queries.Slice(0, run.tokens()).Host)
		}
		blank(op.Out)
		r.check(run, p)
	}
}

func testSparseMLA(r *rig, s mlaShape, topK, most int, decodeOnly bool) {
	op := r.mla(s, most, capacity(most), decodeOnly)
	op.Picks = r.alloc("Picks", ops.I32, capacity(most), 1, topK)
	if s.rope == 0 { // as in GLM-5.3-Flash
		op.Pool = 4
	}
	p := r.record(op)
	for _, run := range r.sparseSteps(most, min(longestContext, topK+400), decodeOnly) {
		r.stage(asAttention(op), run)
		r.pickAtRandom(op.Sparse())
		r.activations(op.Queries, replay{live: run.tokens()})
		r.activations(op.Latent, replay{live: run.tokens()})
		poison(op.Scratch)
		r.check(run, p)
	}
}

// pickAtRandom fills an operation's Picks, if it has any, as an Indexer might.
func (r *rig) pickAtRandom(op ops.SparseAttention) {
	if !op.Picks.Present() {
		return
	}
	blank(op.Picks)
	for t, position := range ints(op.Batch.Positions)[:live(op.Batch.Tokens)] {
		candidates := (op.Keys.Seen(int(position)) + op.Block - 1) / op.Block
		if op.Tail {
			candidates = op.Keys.Seen(int(position)) / op.Block
		}
		for kvHead := 0; kvHead < op.Picks.Dim(1) && candidates > 0; kvHead++ {
			picks := r.Perm(candidates)[:min(candidates, op.Picks.Dim(2))]
			if slices.Sort(picks); op.Block > 1 && !op.Tail {
				picks[len(picks)-1] = candidates - 1
			}
			fill(op.Picks.At(t).At(kvHead).Slice(0, len(picks)), func(i int) float64 { return float64(picks[i]) })
		}
	}
}

// sparseHistory returns a token's list of keys, as if they were the positions up to its own.
func sparseHistory(op ops.SparseAttention, token, kvHead int) history {
	h, position, dim := history{scale: float64(op.Scale)}, int(ints(op.Batch.Positions)[token]), op.KeyDim()
	read := func(b ops.Batch, cache ops.EntryCache, entry int) []float64 {
		return values(entryOf(b, token, cache, entry).Slice(kvHead*dim, (kvHead+1)*dim))
	}
	recent, entries := op.Count(position)
	for i := range recent {
		h.keys = append(h.keys, read(op.WindowBatch, ops.EntryCache{Tensor: op.Recent, Ratio: 1}, position-i)...)
	}
	for i := range entries {
		entry := op.Entry(token, kvHead, i)
		h.keys = append(h.keys, read(op.Batch, op.Keys, entry)...)
		if op.Values.Present() {
			h.valueSizes = append(h.valueSizes, absolute(read(op.Batch, ops.EntryCache{Tensor: op.Values, Ratio: op.Keys.Ratio}, entry))...)
		}
	}
	if h.keySizes = absolute(h.keys); !op.Values.Present() {
		h.valueSizes = h.keySizes
	}
	return h
}

func (r *rig) verifySparseAttention(op ops.SparseAttention) {
	tokens, dim, group := live(op.Batch.Tokens), op.KeyDim(), op.Heads/op.KVHeads
	exact := op
	exact.Out = temporary(ops.F32, tokens, op.Out.Dim(1))
	consult(exact)
	out := around(exact.Out)
	for t := range tokens {
		for kvHead := range op.KVHeads {
			h := sparseHistory(op, t, kvHead)
			for head := kvHead * group; head < (kvHead+1)*group; head++ {
				sink, result := math.Inf(-1), out.row(t*op.Heads+head, op.Out.Dim(1)/op.Heads)
				if op.Sinks.Present() {
					sink = element(op.Sinks, head)
				}
				h.bound(result, around(op.Queries.At(t).Slice(head*dim, (head+1)*dim)), len(h.keys)/dim-1, sink)
				for c, v := range result.want {
					result.slack[c] += math.Abs(v) * halfBF16 // the shares may be rounded for their sum too
				}
			}
		}
	}
	r.expect(op.Out.Slice(0, tokens), out)
}
