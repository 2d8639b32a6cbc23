package cpu

import (
	"fmt"

	"github.com/shunt/shunt/cpu/internal/kernel"
	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

// mla is multi-head latent attention, an ops.MLA, bound to its back end. A row of its Scratch
// holds the heads' queries, and then their results.
type mla struct {
	ops.MLA
	cache                   cache
	heads, rank, nope, rope int
	width                   int // of a row of Scratch
}

func (b *Backend) mla(op ops.MLA) (func(), error) {
	l := &mla{
		MLA: op, cache: newCache(op.Cache, 1, op.CacheFactor), width: op.Scratch.Dim(1),
		heads: op.KeyUp.Dim(0), rank: op.KeyUp.Dim(1), nope: op.KeyUp.Dim(2), rope: op.RoPE.Dim(1),
	}
	valueDim := op.ValueUp.Dim(1)
	if (l.rank|l.rope|l.nope|valueDim)%kernel.MaxLanes != 0 {
		return nil, fmt.Errorf("MLA has a latent rank of %d, keys of %d NoPE and %d rotary dimensions, and values of %d: "+
			"each must be a multiple of 16", l.rank, l.nope, l.rope, valueDim)
	}
	if !op.Queries.Present() {
		return b.eachRow(op.Batch.Tokens, l.cache.dim, l.store), nil
	}
	scratch := bf16s(op.Scratch)
	queries, results := byHead{scratch, l.width, l.cache.dim}, byHead{scratch[l.heads*l.cache.dim:], l.width, l.rank}
	prepare := b.eachRow(op.Batch.Tokens, l.rank+l.heads*l.rope, l.prepare)
	keyUp := b.eachHead(op.Batch.Tokens, byHead{bf16s(op.Queries), op.Queries.Dim(1), l.nope + l.rope}, op.KeyUp, queries)
	s := &scan{
		Backend: b, batch: op.Batch, queries: op.Scratch, keys: l.cache, group: l.heads, scale: op.Scale,
		finish: func(w *worker, token, head int, y []float32) { w.Narrow(results.from(token, head), y[:l.rank]) },
	}
	if op.Picks.Present() {
		s.sparse = new(op.Sparse())
	}
	valueUp := b.eachHead(op.Batch.Tokens, results, op.ValueUp, byHead{bf16s(op.Out), op.Out.Dim(1), valueDim})
	return func() {
		prepare()
		keyUp()
		s.attend()
		valueUp()
	}, nil
}

// store puts a token's row in the KV cache.
func (l *mla) store(w *worker, t int) {
	position, input := int(i32s(l.Batch.Positions)[t]), rowOf(bf16s(l.Latent), t, l.cache.dim)
	x, row := w.a.take(l.rank), resize(&w.keys, l.cache.dim)
	w.Widen(x, input[:l.rank])
	w.normalize(x, f32s(l.Norm), l.Eps)
	w.Narrow(row, x)
	l.applyRoPE(w, row[l.rank:], input[l.rank:], position)
	l.cache.put(int(i32s(l.Batch.SlotMapping)[t]), 0, row)
}

// prepare does that, and puts the rotary dimensions of its queries in Scratch.
func (l *mla) prepare(w *worker, t int) {
	l.store(w, t)
	position := int(i32s(l.Batch.Positions)[t])
	for h := range l.heads {
		query := rowOf(bf16s(l.Queries), t*l.heads+h, l.nope+l.rope)
		l.applyRoPE(w, bf16s(l.Scratch)[t*l.width+h*l.cache.dim+l.rank:], query[l.nope:], position)
	}
}

// applyRoPE writes src, rotated, to dst.
func (l *mla) applyRoPE(w *worker, dst, src []uint16, position int) {
	x := w.b.take(l.rope)
	w.Widen(x, src)
	applyRotation(x, ops.Rotation{Table: l.RoPE, Interleaved: l.Interleaved}, position)
	w.Narrow(dst, x)
}

// byHead is BF16 vectors, with the strides between tokens and between heads.
type byHead struct {
	data        []uint16
	token, head int
}

func (v byHead) from(token, head int) []uint16 { return v.data[token*v.token+head*v.head:] }

// eachHead returns a step that multiplies each head's vectors by its own weights, [heads, cols, K].
func (b *Backend) eachHead(tokens ops.Count, in byHead, weights ops.Tensor, out byHead) func() {
	heads, cols, kDim := weights.Dim(0), weights.Dim(1), weights.Dim(2)
	j := jobFunc(func(w *worker, lo, hi int) {
		live := host.Live(tokens)
		spans := ceilDiv(live, spanQueries)
		for unit := lo; unit < hi; unit++ {
			head, start := unit/spans, unit%spans*spanQueries
			for first, n := range tiles(min(spanQueries, live-start)) {
				x, y := w.a.take(n*w.PackedLen(kDim)), w.b.take(n*cols)
				for i := range n {
					w.Pack(x, i, n, in.from(start+first+i, head)[:kDim])
				}
				clear(y)
				w.GEMM(y, cols, x, n, rowOf(bf16s(weights), head, cols*kDim), kDim, cols, kDim, &kernel.Ahead{})
				for i := range n {
					w.Narrow(out.from(start+first+i, head), rowOf(y, i, cols))
				}
			}
		}
	})
	return func() { b.pool.share(j, heads*ceilDiv(host.Live(tokens), spanQueries)) }
}
