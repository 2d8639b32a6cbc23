package cpu

import (
	"math"
	"slices"

	"github.com/shunt/shunt/ops"
)

func (b *Backend) hyperConnection(op ops.HyperConnection) (func(), error) {
	expand, project, collapse := b.expand(op), func() {}, b.collapse(op)
	var err error
	if op.Weight.Present() {
		project, err = b.linear(op.Projection())
	}
	return func() {
		expand()
		project()
		collapse()
	}, err
}

// expand does step 1, and rounds the streams into the scratch.
func (b *Backend) expand(op ops.HyperConnection) func() {
	n, hidden := op.Streams.Dim(1), op.Streams.Dim(2)
	return b.eachRow(op.Rows, n*hidden, func(w *worker, t int) {
		streams := rowOf(f32s(op.Streams), t, n*hidden)
		if op.In.Present() {
			in, next := rowOf(f32s(op.In), t, hidden), w.a.take(n*hidden)
			for j := range n {
				stream := rowOf(next, j, hidden)
				copy(stream, in)
				w.Scale(stream, f32s(op.Gains)[t*n+j])
				for i := range n {
					w.AddScaled(stream, rowOf(streams, i, hidden), f32s(op.Mixes)[(t*n+i)*n+j])
				}
			}
			clear(in)
			copy(streams, next)
		}
		w.Narrow(rowOf(bf16s(op.Scratch), t, n*hidden), streams)
	})
}

// collapse does steps 3 and 4.
func (b *Backend) collapse(op ops.HyperConnection) func() {
	n, hidden, count, scale, bias := op.Streams.Dim(1), op.Streams.Dim(2), op.LogitCount(), f32s(op.Scale), f32s(op.Bias)
	return b.eachRow(op.Rows, n*hidden, func(w *worker, t int) {
		streams, both, sum := rowOf(f32s(op.Streams), t, n*hidden), w.a.take(2*count), w.b.take(hidden)
		logits, shares, factor := both[:count], both[count:], w.inverseRMS(streams, op.NormEps)
		for i, logit := range rowOf(f32s(op.Logits), t, count) {
			logits[i] = logit*factor*scale[min(i/n, 2)] + bias[i]
		}
		w.sigmoid(shares, logits)
		clear(sum)
		for i := range n {
			share := 1 / float32(n)
			if count > 0 {
				share = shares[i] + op.Eps
			}
			w.AddScaled(sum, rowOf(streams, i, hidden), share)
		}
		if op.Norm.Present() {
			w.normalize(sum, f32s(op.Norm), op.NormEps)
			w.Narrow(rowOf(bf16s(op.Out), t, hidden), sum)
		} else {
			copy(rowOf(f32s(op.Out), t, hidden), sum)
		}
		if count <= n {
			return
		}
		for i := range n {
			f32s(op.Gains)[t*n+i] = 2 * shares[n+i]
		}
		sinkhorn(rowOf(f32s(op.Mixes), t, n*n), logits[2*n:], n, op.Iterations, op.Eps)
	})
}

// sinkhorn fills mixes, [n, n], from their logits.
func sinkhorn(mixes, logits []float32, n, iterations int, eps float32) {
	// divide scales the lines that start at multiples of one stride, and go on by the other.
	divide := func(across, along int, eps float32) {
		for line := range n {
			sum := eps
			for i := range n {
				sum += mixes[line*across+i*along]
			}
			for i := range n {
				mixes[line*across+i*along] /= sum
			}
		}
	}
	for i, logit := range logits {
		mixes[i] = float32(math.Exp(float64(logit - slices.Max(rowOf(logits, i/n, n)))))
	}
	divide(n, 1, 0)
	for i := range mixes {
		mixes[i] += eps
	}
	divide(1, n, eps)
	for range iterations - 1 {
		divide(n, 1, eps)
		divide(1, n, eps)
	}
}
