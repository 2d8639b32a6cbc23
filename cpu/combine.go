package cpu

import (
	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

func (b *Backend) combine(op ops.Combine) func() {
	in, ids, weights, out := bf16s(op.In), i32s(op.IDs), f32s(op.Weights), f32s(op.Out)
	topK, hidden := op.IDs.Dim(1), op.Out.Dim(1)
	return b.eachRow(op.Rows, topK*hidden, func(w *worker, t int) {
		sum, x := w.a.take(hidden), w.b.take(hidden)
		clear(sum)
		for k, id := range rowOf(ids, t, topK) {
			if id != ops.NoExpert {
				w.Widen(x, rowOf(in, host.OutputRow(op, t, k), hidden))
				w.AddScaled(sum, x, weights[t*topK+k])
			}
		}
		w.AddScaled(rowOf(out, host.ResultRow(op, t), hidden), sum, op.Scale)
	})
}
