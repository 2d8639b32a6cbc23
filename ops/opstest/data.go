package opstest

import (
	"math"

	"github.com/shunt/shunt/ops"
)

func ints(t ops.Tensor) []int32     { return ops.Elems[int32](t.Host) }
func floats(t ops.Tensor) []float32 { return ops.Elems[float32](t.Host) }

func live(c ops.Count) int       { return int(ints(c.Live)[0]) }
func setLive(c ops.Count, n int) { ints(c.Live)[0] = int32(n) }

// row returns row i of a dense matrix.
func row[T any](matrix []T, i, width int) []T { return matrix[i*width : (i+1)*width] }

// temporary returns a zeroed tensor that mirrors none.
func temporary(dtype ops.DType, shape ...int) ops.Tensor {
	t := ops.Tensor{DType: dtype, Shape: shape}
	t.Host = make([]byte, t.Size())
	return t
}

func clone(t ops.Tensor) ops.Tensor {
	c := temporary(t.DType, t.Shape...)
	copy(c.Host, t.Host)
	return c
}

func clones(tensors []ops.Tensor) []ops.Tensor {
	copies := make([]ops.Tensor, len(tensors))
	for i, t := range tensors {
		copies[i] = clone(t)
	}
	return copies
}

// fixed returns a count for the reference alone.
func fixed(n int) ops.Count {
	c := ops.Count{Live: temporary(ops.I32, 1), Max: n}
	setLive(c, n)
	return c
}

// element returns element i of a tensor. Of a U64, which is a flag, it returns round + count/1e6.
func element(t ops.Tensor, i int) float64 {
	switch t.DType {
	case ops.BF16:
		return float64(ops.Elems[ops.BFloat16](t.Host)[i].Float32())
	case ops.F16:
		return float64(ops.Elems[ops.Float16](t.Host)[i].Float32())
	case ops.F32:
		return float64(floats(t)[i])
	case ops.I32:
		return float64(ints(t)[i])
	case ops.U64:
		flag := ops.Elems[uint64](t.Host)[i]
		return float64(flag>>32) + float64(uint32(flag))/1e6
	default:
		return float64(t.Host[i])
	}
}

// values returns a tensor's elements. It takes bytes as FP8.
func values(t ops.Tensor) []float64 {
	v := make([]float64, t.Len())
	switch t.DType {
	case ops.BF16:
		for i, x := range ops.Elems[ops.BFloat16](t.Host) {
			v[i] = float64(x.Float32())
		}
	case ops.F32:
		for i, x := range floats(t) {
			v[i] = float64(x)
		}
	case ops.U8:
		for i, x := range t.Host {
			v[i] = float64(ops.FP8(x).Float32())
		}
	default:
		for i := range v {
			v[i] = element(t, i)
		}
	}
	return v
}

// set rounds a value into element i of a tensor. It takes bytes as FP8.
func set(t ops.Tensor, i int, v float64) {
	switch t.DType {
	case ops.BF16:
		ops.Elems[ops.BFloat16](t.Host)[i] = ops.ToBF16(float32(v))
	case ops.F16:
		ops.Elems[ops.Float16](t.Host)[i] = ops.ToF16(float32(v))
	case ops.F32:
		floats(t)[i] = float32(v)
	case ops.U8:
		t.Host[i] = byte(ops.RoundFP8(float32(v)))
	default:
		ints(t)[i] = int32(v)
	}
}

// fill sets each element of a tensor to a function of its index.
func fill(t ops.Tensor, f func(i int) float64) ops.Tensor {
	for i := range t.Len() {
		set(t, i, f(i))
	}
	return t
}

// oneHot makes one element 1, and the others 0.
func oneHot(t ops.Tensor, i int) {
	clear(t.Host)
	set(t, i, 1)
}

// repeat fills memory with copies of a pattern.
func repeat(memory []byte, pattern ...byte) {
	for n := copy(memory, pattern); n < len(memory); n *= 2 {
		copy(memory[n:], memory[:n])
	}
}

// blank marks outputs as not written. Numbers become about -102,000. Integers become 1, which is harmless as
// an index: a wild one would end every other case on a GPU.
func blank(tensors ...ops.Tensor) {
	for _, t := range tensors {
		if t.DType == ops.I32 {
			repeat(t.Host, 1, 0, 0, 0)
		} else {
			repeat(t.Host, 0xc7)
		}
	}
}

// poison fills BF16, F32 or FP8 tensors with NaN.
func poison(tensors ...ops.Tensor) {
	for _, t := range tensors {
		if t.DType == ops.U8 {
			repeat(t.Host, 0x7f)
		} else {
			repeat(t.Host, 0xc1, 0x7f)
		}
	}
}

func (r *rig) count(most int) ops.Count {
	return ops.Count{Live: r.zeros("Live", ops.I32, 1), Max: most}
}

func (r *rig) zeros(name string, dtype ops.DType, shape ...int) ops.Tensor {
	t := r.alloc(name, dtype, shape...)
	clear(t.Host)
	return t
}

func (r *rig) normal(t ops.Tensor, deviation float64) ops.Tensor {
	return fill(t, func(int) float64 { return deviation * r.NormFloat64() })
}

// below fills a tensor with integers from 0 to n-1.
func (r *rig) below(t ops.Tensor, n int) ops.Tensor {
	return fill(t, func(int) float64 { return float64(r.IntN(n)) })
}

// matrix returns weights that keep the size of their inputs.
func (r *rig) matrix(name string, shape ...int) ops.Tensor {
	t, seed := r.alloc(name, ops.BF16, shape...), r.Uint64()
	weights, deviation := ops.Elems[ops.BFloat16](t.Host), float32(1/math.Sqrt(float64(t.Dim(-1))))
	for i := range weights {
		weights[i] = ops.ToBF16(deviation * ops.Noise(seed, uint64(i)))
	}
	return t
}

// gains returns the weights of a norm.
func (r *rig) gains(name string, n int) ops.Tensor {
	return fill(r.alloc(name, ops.F32, n), func(int) float64 { return 0.5 + r.Float64() })
}

const outlier = 1000

// activations fills a replay's rows with noise, and those after them with NaN.
func (r *rig) activations(t ops.Tensor, p replay) {
	poison(t)
	width := t.Dim(-1)
	first, second := r.IntN(width), r.IntN(width)
	fill(t.Slice(0, p.live), func(i int) float64 {
		if p.outliers && (i%width == first || i%width == second) {
			return outlier * r.NormFloat64()
		}
		return r.NormFloat64()
	})
}

// residual is activations for a tensor that is added to. Its other rows hold numbers, since NaN would hide a sum.
func (r *rig) residual(t ops.Tensor, p replay) {
	r.activations(t, p)
	r.normal(t.Slice(p.live, t.Dim(0)), 1)
}

func activationType(fp8 bool) ops.DType {
	if fp8 {
		return ops.U8
	}
	return ops.BF16
}
