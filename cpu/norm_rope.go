package cpu

import (
	"math"

	"github.com/shunt/shunt/ops"
)

func (b *Backend) normRoPE(op ops.NormRoPE) func() {
	width, dim := op.Heads*op.HeadDim, op.HeadDim
	return b.eachRow(op.Batch.Tokens, width, func(w *worker, t int) {
		given := rowOf(bf16s(op.In), t, op.In.Dim(1))[op.First:][:width]
		x := w.a.take(dim)
		for h := range op.Heads {
			w.Widen(x, rowOf(given, h, dim))
			w.normalizeHead(x, &op)
			applyRotation(x, op.RoPE, int(i32s(op.Batch.Positions)[t]))
			switch {
			case op.Cache.Present():
				w.putRow(op.Cache, int(i32s(op.Batch.SlotMapping)[t])*op.Heads+h, x)
			case op.Out.Present():
				heads := op.Heads / op.Out.Dim(0)
				w.Narrow(rowOf(bf16s(op.Out), (h/heads*op.Out.Dim(1)+t)*heads+h%heads, dim), x)
			default:
				w.Narrow(rowOf(given, h, dim), x)
			}
		}
	})
}

func (w *worker) normalizeHead(x []float32, op *ops.NormRoPE) {
	if op.Norm == ops.LayerNorm {
		var sum float64
		for _, v := range x {
			sum += float64(v)
		}
		for i := range x {
			x[i] -= float32(sum / float64(len(x)))
		}
	}
	if op.Norm != ops.NoNorm {
		w.Scale(x, w.inverseRMS(x, op.Eps))
	}
	if op.Weight.Present() {
		w.Multiply(x, f32s(op.Weight))
	}
	w.AddScaled(x, f32s(op.Bias), 1)
}

// inverseRMS returns the factor that normalises x.
func (w *worker) inverseRMS(x []float32, eps float32) float32 {
	return float32(1 / math.Sqrt(float64(w.SumSquares(x))/float64(len(x))+float64(eps)))
}

// applyRotation is RoPE for one head.
func applyRotation(head []float32, r ops.Rotation, position int) {
	if !r.Table.Present() {
		return
	}
	angles := rowOf(f32s(r.Table), position, r.Table.Dim(1))
	if r.Trailing {
		head = head[len(head)-len(angles):]
	}
	half := len(angles) / 2
	for i, cos := range angles[:half] {
		a, b, sin := i, i+half, angles[half+i]
		if r.Interleaved {
			a, b = 2*i, 2*i+1
		}
		if r.Inverse {
			sin = -sin
		}
		head[a], head[b] = head[a]*cos-head[b]*sin, head[b]*cos+head[a]*sin
	}
}

// putRow writes one row of a BF16 or FP8 cache, whose rows are taken to be as long as x.
func (w *worker) putRow(cache ops.Tensor, row int, x []float32) {
	if cache.DType == ops.BF16 {
		w.Narrow(rowOf(bf16s(cache), row, len(x)), x)
		return
	}
	for i, v := range x {
		cache.Host[row*len(x)+i] = byte(ops.RoundFP8(ops.ToBF16(v).Float32()))
	}
}

// getRow is the inverse of putRow, as BF16.
func (w *worker) getRow(dst []uint16, cache *ops.Tensor, row int) {
	if cache.DType == ops.BF16 {
		copy(dst, rowOf(bf16s(*cache), row, len(dst)))
		return
	}
	w.WidenFP8(dst, rowOf(cache.Host, row, len(dst)))
}
