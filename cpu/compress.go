package cpu

import (
	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

func (b *Backend) compress(op ops.Compress) func() {
	ratio, dim := op.Out.Ratio, op.Out.Dim(2)
	return b.eachRow(op.Batch.Tokens, op.Recent.Dim(2), func(w *worker, t int) {
		if end := int(i32s(op.Batch.Positions)[t]) + 1; end%ratio == 0 {
			entry := w.a.take(dim)
			w.poolGroup(entry, &op, host.BlockTableOf(op.WindowBatch, t), end)
			if op.Norm.Present() {
				w.normalize(entry, f32s(op.Norm), op.Eps)
			}
			applyRotation(entry, op.RoPE, end-ratio)
			w.putRow(op.Out.Tensor, host.BlockTableOf(op.Batch, t).Row(end/ratio-1, ratio), entry)
		}
	})
}

// poolGroup averages the group that ends before a position. It uses w.b.
func (w *worker) poolGroup(entry []float32, op *ops.Compress, table host.BlockTable, end int) {
	ratio, series, dim := op.Out.Ratio, op.Series(), len(entry)
	memory, first := w.b.take(4*dim), end-series*ratio
	gates, values, largest, total := rowOf(memory, 0, dim), rowOf(memory, 1, dim), rowOf(memory, 2, dim), rowOf(memory, 3, dim)
	load := func(position int) {
		row, s := rowOf(bf16s(op.Recent), table.Row(position, 1), op.Recent.Dim(2)), (position-first)/ratio
		w.Widen(values, rowOf(row, s, dim))
		if !op.Bias.Present() {
			clear(gates)
			return
		}
		w.Widen(gates, rowOf(row, series+s, dim))
		w.AddScaled(gates, rowOf(f32s(op.Bias), position%ratio*series+s, dim), 1)
	}
	load(end - 1)
	copy(largest, gates)
	for position := max(first, 0); position < end-1; position++ {
		load(position)
		for i, gate := range gates {
			largest[i] = max(largest[i], gate)
		}
	}
	clear(entry)
	clear(total)
	for position := max(first, 0); position < end; position++ {
		load(position)
		w.AddScaled(gates, largest, -1)
		w.Exp(gates, gates, 0, 1)
		w.Multiply(values, gates)
		w.AddScaled(entry, values, 1)
		w.AddScaled(total, gates, 1)
	}
	for i, sum := range total {
		entry[i] /= sum
	}
}
