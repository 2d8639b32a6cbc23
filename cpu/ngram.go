package cpu

import (
	"math"

	"github.com/shunt/shunt/ops"
)

// nGramEmbed takes a sequence at a time, since it only copies a few short rows for each token.
func (b *Backend) nGramEmbed(op ops.NGramEmbed) func() {
	dim := op.Table.Dim(1)
	lookUp := func(t int, token int32, history *[ops.NGramHistory]int32) {
		var hashes [ops.NGramHistory + 1]int64 // by order, less one
		hashes[0] = int64(token) * op.Multipliers[0]
		for s := 1; s < len(op.Multipliers); s++ {
			if s == 1 || token != op.Boundary {
				token = history[ops.NGramHistory-s]
			}
			hashes[s] = hashes[s-1] ^ int64(token)*op.Multipliers[s]
		}
		first := 0
		for head, size := range op.Sizes {
			copy(rowOf(bf16s(op.Out), t*len(op.Sizes)+head, dim), rowOf(bf16s(op.Table), first+int(hashes[op.Order(head)-1]%int64(size)), dim))
			first += int(size)
		}
	}
	j := jobFunc(func(_ *worker, lo, hi int) {
		for sequence := lo; sequence < hi; sequence++ {
			s := newStateSequence(&op.Batch, sequence)
			kept := rowOf(i32s(op.History), s.slot, ops.NGramHistory)
			for i := 0; s.fresh && i < len(kept); i++ {
				kept[i] = op.Boundary
			}
			history := [ops.NGramHistory]int32(kept)
			for t := s.lo; t < s.hi; t++ {
				token := i32s(op.Tokens)[t]
				if token < 0 {
					token = i32s(op.Last)[^token]
				}
				lookUp(t, token, &history)
				history[copy(history[:], history[1:])] = token
				if t+1 == s.kept {
					copy(kept, history[:])
				}
				if t+1 == s.snapshotEnd {
					copy(rowOf(i32s(op.History), s.snapshotSlot, ops.NGramHistory), history[:])
				}
			}
		}
	})
	return func() { b.pool.rows(j, sequenceCount(&op.Batch), op.Out.Dim(1)) }
}

func (b *Backend) nGramMatch(op ops.NGramMatch) func() {
	n, hidden := op.Queries.Dim(1), op.Queries.Dim(2)
	return b.eachRow(op.Rows, n*hidden, func(w *worker, t int) {
		query, key := w.a.take(hidden), w.b.take(hidden)
		for j := range n {
			w.Widen(query, rowOf(bf16s(op.Queries), t*n+j, hidden))
			w.Widen(key, rowOf(bf16s(op.Keys), op.Dealt.Token(t)*n+j, hidden))
			var x float64
			for i, q := range query {
				x += float64(q * key[i])
			}
			if x != 0 {
				x = math.Copysign(math.Sqrt(max(math.Abs(x)/math.Sqrt(float64(hidden)), 1e-6)), x)
			}
			f32s(op.Out)[t*op.Out.Dim(1)+j] = float32(x)
		}
	})
}

func (b *Backend) nGramAdd(op ops.NGramAdd) func() {
	width := op.Streams.Dim(1)
	return b.eachRow(op.Rows, width, func(w *worker, t int) {
		sum, token := w.a.take(width), op.Dealt.Token(t)
		w.Widen(sum, rowOf(bf16s(op.Convolved), token, width))
		w.AddScaled(sum, rowOf(f32s(op.Values), token, width), 1)
		w.AddScaled(rowOf(f32s(op.Streams), t, width), sum, 1)
	})
}
