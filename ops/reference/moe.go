package reference

import (
	"slices"

	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

func experts(op ops.Experts) {
	for slot := range op.GateUp.Dim(0) {
		x := matrix{cols: op.In.Dim(2)} // the tokens that chose this expert
		var outs []ops.Tensor           // where the result of each goes
		for s, count := range ints(op.Counts) {
			for t := range int(count) {
				if k := slices.Index(ints(op.Slots.At(s).At(t)), int32(slot)); k >= 0 {
					x.data = append(x.data, expertInput(op, s, t)...)
					outs = append(outs, op.OutputsOf(s, t).At(k))
				}
			}
		}
		if len(outs) == 0 {
			continue
		}
		layer := func(x matrix, weight ops.Matrix, bias ops.Tensor) matrix {
			if bias.Present() {
				bias = bias.At(slot)
			}
			return affine(x, weight.At(slot), bias)
		}
		y := layer(x, op.GateUp, op.GateUpBias)
		if op.Activation == ops.SiLU {
			y = swiglu(y, op.Limit, op.ClampOnly)
		} else {
			y = activate(y, op.Activation)
		}
		y = layer(inputFor(op.Down, rounded(y)), op.Down, op.DownBias)
		for i, out := range outs {
			store(out, y.row(i))
		}
		ints(op.Touched)[0]++
	}
}

// expertInput returns a token's row as GateUp meets it.
func expertInput(op ops.Experts, source, token int) []float64 {
	row := op.In.At(source).At(token)
	if row.DType != ops.U8 {
		return inputFor(op.GateUp, load(row)).data
	}
	x, scales := load(row).data, ops.Elems[float32](op.InScales.At(source).At(token).Host)
	for i := range x {
		x[i] *= float64(scales[i/ops.ScaleBlock])
	}
	return x
}

func combine(op ops.Combine) {
	hidden := op.In.Dim(-1)
	in := op.In.View(0, ops.BF16, op.In.Len()/hidden, hidden)
	for t := range host.Live(op.Rows) {
		weights, outputs, out := load(op.Weights.At(t)), zeros(op.IDs.Dim(1), hidden), op.Out.At(host.ResultRow(op, t))
		for k, id := range ints(op.IDs.At(t)) {
			if id == ops.NoExpert {
				weights.data[k] = 0
			} else {
				copy(outputs.row(k), load(in.At(host.OutputRow(op, t, k))).data)
			}
		}
		store(out, evaluate(func(g *graph) node {
			sum := matmul(g.input(weights), g.input(outputs))
			return add(g.input(load(out)), g.scale(sum, op.Scale))
		}).data)
	}
}
