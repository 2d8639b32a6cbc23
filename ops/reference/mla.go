package reference

import (
	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

// mla leaves in each row of Scratch the queries of all heads, and then their results of step 3.
func mla(op ops.MLA) {
	tokens := host.Live(op.Batch.Tokens)
	if tokens == 0 {
		return
	}
	heads, rank, nope, rope := op.KeyUp.Dim(0), op.KeyUp.Dim(1), op.KeyUp.Dim(2), op.RoPE.Dim(1)
	cache := latentCache(op)
	latent := load(op.Latent.Slice(0, tokens))
	latent.setColumns(0, normalize(latent.columns(0, rank), op.Norm, op.Eps))
	latent.setColumns(rank, rotateTokens(op, 0, latent.columns(rank, rank+rope)))
	latent = timesFactor(latent, op.CacheFactor)
	for t, slot := range ints(op.Batch.SlotMapping)[:tokens] {
		store(cached(cache, int(slot), 0), latent.row(t))
	}
	if !op.Queries.Present() {
		return
	}

	given, queries := load(op.Queries.Slice(0, tokens)), zeros(tokens, heads*(rank+rope))
	for h := range heads {
		head := given.columns(h*(nope+rope), (h+1)*(nope+rope))
		queries.setColumns(h*(rank+rope), project(head.columns(0, nope), load(op.KeyUp.At(h))))
		queries.setColumns(h*(rank+rope)+rank, rotateTokens(op, 0, head.columns(nope, nope+rope)))
	}
	scratch := zeros(tokens, op.Scratch.Dim(1))
	scratch.setColumns(0, queries)
	rounded(queries)

	results := matrix{cols: heads * rank}
	if op.Picks.Present() {
		results = attendSparsely(op.Sparse(), queries, rank)
	} else {
		for _, s := range sequences(op.Batch, 0) {
			keys, q := s.history(cache, 0), matrix{rank + rope, queries.slice(s.lo, s.hi).data}
			results.data = append(results.data, s.attend(q, keys, keys.columns(0, rank), op.Scale, nil).data...)
		}
	}
	scratch.setColumns(queries.cols, results)
	store(op.Scratch, scratch.data)
	rounded(results)

	out := zeros(tokens, op.Out.Dim(1))
	for h := range heads {
		out.setColumns(h*op.ValueUp.Dim(1), project(results.columns(h*rank, (h+1)*rank), load(op.ValueUp.At(h))))
	}
	store(op.Out, out.data)
}

// ExpandedMLA writes one sequence's rows of Out in the operation's expanded form. The cache already has the step's tokens.
func ExpandedMLA(op ops.MLA, sequence int) {
	heads, rank, nope, rope := op.KeyUp.Dim(0), op.KeyUp.Dim(1), op.KeyUp.Dim(2), op.RoPE.Dim(1)
	s := sequences(op.Batch, 0)[sequence]
	history, given := s.history(latentCache(op), 0), load(op.Queries.Slice(s.lo, s.hi))
	latent, out := history.columns(0, rank), zeros(s.hi-s.lo, op.Out.Dim(1))
	for h := range heads {
		keys := zeros(history.rows(), nope+rope)
		keys.setColumns(0, evaluate(func(g *graph) node { return matmul(g.input(latent), g.input(load(op.KeyUp.At(h)))) }))
		keys.setColumns(nope, history.columns(rank, rank+rope))
		values := project(latent, load(op.ValueUp.At(h)))

		queries := given.columns(h*(nope+rope), (h+1)*(nope+rope))
		queries.setColumns(nope, rotateTokens(op, s.lo, queries.columns(nope, nope+rope)))
		queries, keys, values = rounded(queries), rounded(keys), rounded(values)
		if op.Picks.Present() {
			out.setColumns(h*values.cols, attendPicked(op.Sparse(), s.lo, queries, keys, values))
		} else {
			out.setColumns(h*values.cols, s.attend(queries, keys, values, op.Scale, nil))
		}
	}
	store(op.Out.Slice(s.lo, s.hi), out.data)
}

// latentCache returns the cache as that of an Attention with one KV head.
func latentCache(op ops.MLA) ops.Tensor {
	return op.Cache.View(0, op.Cache.DType, op.Cache.Dim(0), 1, ops.PageSize, op.Cache.Dim(2))
}

// rotateTokens applies RoPE, in place, to a row for each token from the first on.
func rotateTokens(op ops.MLA, first int, x matrix) matrix {
	for t := 0; t*x.cols < len(x.data); t++ { // it may have no columns
		rotate(x.row(t), op.RoPE.At(int(ints(op.Batch.Positions)[first+t])), op.Interleaved)
	}
	return x
}
