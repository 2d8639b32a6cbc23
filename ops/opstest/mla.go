package opstest

import (
	"fmt"
	"math"
	"slices"

	"github.com/shunt/shunt/ops"
)

type mlaShape struct {
	heads, rank, rope, nope, valueDim int
	interleaved, fp8                  bool
}

func (s mlaShape) String() string {
	return fmt.Sprintf("heads=%d_rank=%d_rope=%d_nope=%d_value=%d", s.heads, s.rank, s.rope, s.nope, s.valueDim) +
		when(s.interleaved, "_interleaved") + when(s.fp8, "_fp8")
}

var mlaShapes = []struct {
	prefix string
	mlaShape
	maxima []int
}{
	{"", mlaShape{4, 32, 16, 16, 16, true, false}, []int{2, 16, largest}},
	{"", mlaShape{3, 96, 32, 48, 80, false, true}, []int{2, 8, 64}},
	{"", mlaShape{20, 64, 48, 256, 32, false, false}, []int{1, 32}},
	{published, mlaShape{16, 512, 64, 128, 128, true, false}, []int{1, 32}},
	{published, mlaShape{16, 512, 64, 128, 128, true, true}, []int{8}},
	{published, mlaShape{128, 512, 64, 128, 128, true, false}, []int{2}},
	{published, mlaShape{20, 512, 64, 16, 16, false, false}, []int{2, 40}},
	{published, mlaShape{72, 512, 64, 16, 16, true, false}, []int{8}},
}

func mlaCases() []testCase {
	var cases []testCase
	for _, s := range mlaShapes {
		name := "MLA/" + s.prefix + s.String()
		cases = slices.Concat(cases,
			forMaxima(name, s.maxima[len(s.maxima)/2:], func(r *rig, most int) { testMLA(r, s.mlaShape, most, false) }),
			forMaxima(name+"/decode", s.maxima[:min(2, len(s.maxima))], func(r *rig, most int) { testMLA(r, s.mlaShape, most, true) }))
	}
	return append(cases, longChunkCases()...)
}

func (r *rig) mla(s mlaShape, most, rows int, decodeOnly bool) ops.MLA {
	op := ops.MLA{
		Batch:   r.pagedBatch(r.count(most), rows, decodeOnly),
		Queries: r.alloc("Queries", ops.BF16, rows, s.heads*(s.nope+s.rope)), Latent: r.alloc("Latent", ops.BF16, rows, s.rank+s.rope),
		Norm: r.gains("Norm", s.rank), Eps: 1e-3, RoPE: r.ropeTable(s.rope), Interleaved: s.interleaved,
		Scale: float32(2 / math.Sqrt(float64(s.rank+s.rope))),
		KeyUp: r.matrix("KeyUp", s.heads, s.rank, s.nope), ValueUp: r.matrix("ValueUp", s.heads, s.valueDim, s.rank),
		Cache:   r.alloc("Cache", activationType(s.fp8), cachePages(most), ops.PageSize, s.rank+s.rope),
		Scratch: r.alloc("Scratch", ops.BF16, rows, s.heads*(2*s.rank+s.rope)),
		Out:     r.alloc("Out", ops.BF16, rows, s.heads*s.valueDim),
	}
	if s.fp8 {
		op.CacheFactor = 0.5
	}
	// Every second output is one channel of a head's result, which shows errors that a sum of many would hide.
	for i := 1; i < s.heads*s.valueDim; i += 2 {
		weights := row(ops.Elems[ops.BFloat16](op.ValueUp.Host), i, s.rank)
		clear(weights)
		weights[i/2*7%s.rank] = ops.ToBF16(1)
	}
	return op
}

// asAttention returns an Attention over the same cache, as one head whose keys are its values.
func asAttention(op ops.MLA) ops.Attention {
	cache := op.Cache.View(0, op.Cache.DType, op.Cache.Dim(0), 1, ops.PageSize, op.Cache.Dim(2))
	return ops.Attention{Batch: op.Batch, Keys: cache, Values: cache, Scale: op.Scale, Out: op.Out}
}

func testMLA(r *rig, s mlaShape, most int, decodeOnly bool) {
	op := r.mla(s, most, capacity(most), decodeOnly)
	p, paged := r.record(op), asAttention(op)
	some, few := max(1, most*5/8-1), min(most, 3)
	long := min(longestContext, 40_000_000/(s.heads*s.rank)) // bounds the reference's work
	runs := []step{r.plan(some, (some+2)/3, long/8), {}, {sequences: []sequence{{tokens: most}}}, r.plan(few, 0, long-r.IntN(40))}
	if decodeOnly {
		runs = []step{r.plan(most, most, long*2/3), {}, r.plan(1, 1, 1), r.plan(few, few, long)}
	}
	for i, run := range runs {
		r.stage(paged, run)
		r.activations(op.Queries, replay{run.tokens(), i == 0})
		r.activations(op.Latent, replay{run.tokens(), i == 2})
		poison(op.Scratch)
		if i == 3 {
			mlaCensus(op, run)
		}
		r.check(run.String()+[...]string{" with outlying queries", "", " with outlying rows", " as a census"}[i], p)
	}
}

// mlaCensus is census for MLA.
func mlaCensus(op ops.MLA, s step) {
	clear(op.Queries.Slice(0, s.tokens()).Host)
	for _, q := range s.sequences {
		for position := range q.cached {
			oneHot(cacheRow(asAttention(op).Keys, q.slot(position), 0), position%op.KeyUp.Dim(1))
		}
	}
}

func (r *rig) verifyMLA(op ops.MLA) {
	b, paged := op.Batch, asAttention(op)
	tokens, heads, rank, nope, rope := live(b.Tokens), op.KeyUp.Dim(0), op.KeyUp.Dim(1), op.KeyUp.Dim(2), op.RoPE.Dim(1)
	if tokens == 0 {
		return
	}
	for t, slot := range ints(b.SlotMapping)[:tokens] {
		given, cached := op.Latent.At(t), cacheRow(paged.Keys, int(slot), 0)
		r.expectCached(cached.Slice(0, rank), normalized(given.Slice(0, rank), op.Norm, op.Eps).rounded().timesFactor(op.CacheFactor))
		r.expectCached(cached.Slice(rank, rank+rope), rotatedMLA(op, t, given.Slice(rank, rank+rope)).timesFactor(op.CacheFactor))
	}

	// The reference's Scratch shows each token's queries, and then their results.
	exact := op
	exact.Batch = readOnly(b)
	exact.Scratch, exact.Out = temporary(ops.F32, tokens, op.Scratch.Dim(1)), temporary(ops.F32, tokens, op.Out.Dim(1))
	consultKeeping(exact, op.Cache.At(sparePage))
	scratch, out := around(exact.Scratch), around(exact.Out)
	var histories []*history // by token
	for s := range live(b.Decodes) + live(b.Chunks) {
		h := readHistory(paged, s, 0)
		histories = append(histories, slices.Repeat([]*history{&h}, int(ints(b.Starts)[s+1]-ints(b.Starts)[s]))...)
	}
	lasts := slices.Clone(ints(b.Positions)[:tokens]) // the last row of its history that each token sees
	for t := 0; t < tokens && op.Picks.Present(); t++ {
		h := sparseHistory(op.Sparse(), t, 0)
		histories[t], lasts[t] = &h, int32(len(h.keys)/(rank+rope)-1)
	}
	for h := range heads {
		keyUp, valueUp := magnitudes(op.KeyUp.At(h)), magnitudes(op.ValueUp.At(h))
		squaredUp := squares(valueUp)
		for t, history := range histories {
			given, own := op.Queries.At(t).Slice(h*(nope+rope), (h+1)*(nope+rope)), scratch.row(t, op.Scratch.Dim(1))
			query, result := own.row(h, rank+rope), own.from(heads*(rank+rope)).row(h, rank)
			for c, size := range gemm(magnitudes(given.Slice(0, nope)), keyUp, nope) {
				query.slack[c] = size * sumError(nope)
			}
			copy(query.rounded().slack[rank:], rotatedMLA(op, t, given.Slice(nope, nope+rope)).slack)
			history.bound(result, query, int(lasts[t]), math.Inf(-1))
			for c, v := range result.want { // for the sum of the shares, both sides' rounding, and the last product
				result.slack[c] += math.Abs(v) * (3*halfBF16 + sumError(rank))
			}
			// The signs of ValueUp owe nothing to those of the errors.
			slack, worst := out.row(t*heads+h, op.ValueUp.Dim(1)).slack, gemm(result.slack, valueUp, rank)
			for i, variance := range gemm(squares(result.slack), squaredUp, rank) {
				slack[i] = min(worst[i], spread*math.Sqrt(variance))
			}
		}
	}
	r.admitExpanded(op, out)
	r.expect(op.Out.Slice(0, tokens), out)
	r.adopt(op.Queries.Slice(0, tokens), op.Scratch)
}

// rotatedMLA returns a token's rotary dimensions after RoPE.
func rotatedMLA(op ops.MLA, token int, x ops.Tensor) estimate {
	e := around(x)
	e.rotate(op.RoPE.At(int(ints(op.Batch.Positions)[token])), op.Interleaved)
	return e.rounded()
}

func sameMLA(r *rig, s mlaShape, maxima []int) {
	op := r.mla(s, wholeChunks, capacity(largest), false)
	r.samePaged(asAttention(op), []ops.Tensor{op.Queries, op.Latent}, maxima, func(b ops.Batch) ops.Op { op.Batch = b; return op })
}
