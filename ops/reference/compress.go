package reference

import (
	"gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

func compress(op ops.Compress) {
	ratio, series, dim := op.Out.Ratio, op.Series(), op.Out.Dim(2)
	for t, position := range ints(op.Batch.Positions)[:host.Live(op.Batch.Tokens)] {
		end := int(position) + 1
		if end%ratio != 0 {
			continue
		}
		values, gates := matrix{cols: dim}, matrix{cols: dim}
		first := end - series*ratio
		for p := max(first, 0); p < end; p++ {
			row, s := matrix{dim, load(entryOf(op.WindowBatch, t, ops.EntryCache{Tensor: op.Recent, Ratio: 1}, p)).data}, (p-first)/ratio
			if op.Bias.Present() {
				floats.Add(row.row(series+s), load(op.Bias.At(p % ratio)).data[s*dim:][:dim])
			} else {
				row.data = append(row.data, make([]float64, dim)...)
			}
			values.data, gates.data = append(values.data, row.row(s)...), append(gates.data, row.row(series+s)...)
		}
		pooled := evaluate(func(g *graph) node {
			return matmul(mul(g.softmax(gates.transposed()), g.input(values.transposed())), g.filled(values.rows(), 1, 1))
		})
		entry := pooled.data
		if op.Norm.Present() {
			entry = normalize(pooled.transposed(), op.Norm, op.Eps).data
		}
		applyRotation(entry, op.RoPE, end-ratio)
		store(entryOf(op.Batch, t, op.Out, end/ratio-1), entry)
	}
}
