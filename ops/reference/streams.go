package reference

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/internal/host"
	"github.com/shunt/shunt/ops"
)

func hyperConnection(op ops.HyperConnection) {
	for t := range host.Live(op.Rows) {
		if op.In.Present() {
			store(op.Streams.At(t), evaluate(func(g *graph) node {
				return add(matmul(g.input(load(op.Gains.At(t)).transposed()), g.input(load(op.In.At(t)))),
					matmul(g.input(load(op.Mixes.At(t)).transposed()), g.input(load(op.Streams.At(t)))))
			}).data)
			clear(op.In.At(t).Host)
		}
		store(op.Scratch.At(t), load(op.Streams.At(t)).data)
	}
	if op.Weight.Present() {
		linear(op.Projection())
	}
	Collapse(op)
}

// Collapse does steps 3 and 4 of a HyperConnection alone, with the Streams and the Logits that it finds.
func Collapse(op ops.HyperConnection) {
	n, eps := op.Streams.Dim(1), float64(op.Eps)
	for t := range host.Live(op.Rows) {
		streams, shares := load(op.Streams.At(t)), matrix{n, slices.Repeat([]float64{1 / float64(n)}, n)}
		logits := scaledLogits(op, t)
		for i := range min(n, len(logits)) {
			shares.data[i] = sigmoid(logits[i]) + eps
		}
		sum := project(shares, streams.transposed())
		if op.Norm.Present() {
			sum = normalize(sum, op.Norm, op.NormEps)
		}
		store(op.Out.At(t), sum.data)
		if len(logits) <= n {
			continue
		}
		for i := range n {
			shares.data[i] = 2 * sigmoid(logits[n+i])
		}
		store(op.Gains.At(t), shares.data)
		mixes := evaluate(func(g *graph) node { return g.softmax(matrix{n, logits[2*n:]}) })
		floats.AddConst(eps, mixes.data)
		store(op.Mixes.At(t), sinkhorn(mixes, op.Iterations, eps).data)
	}
}

// scaledLogits returns a token's logits after step 3.
func scaledLogits(op ops.HyperConnection, t int) []float64 {
	if !op.Weight.Present() {
		return nil
	}
	streams, logits, scale := load(op.Streams.At(t)).data, load(op.Logits.At(t)).data, load(op.Scale).data
	size := math.Sqrt(floats.Dot(streams, streams)/float64(len(streams)) + float64(op.NormEps))
	for i, bias := range load(op.Bias).data {
		logits[i] = logits[i]/size*scale[min(i/op.Streams.Dim(1), 2)] + bias
	}
	return logits
}

// sinkhorn scales columns and rows by turns, so that each comes close to a sum of 1.
func sinkhorn(m matrix, iterations int, eps float64) matrix {
	for range 2*iterations - 1 {
		m = m.transposed()
		for row := range slices.Chunk(m.data, m.cols) {
			floats.Scale(1/(floats.Sum(row)+eps), row)
		}
	}
	return m.transposed()
}
