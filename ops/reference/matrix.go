package reference

import (
	"math"

	"github.com/shunt/shunt/ops"
)

// matrix is a row-major array of values.
type matrix struct {
	cols int
	data []float64
}

func (m matrix) rows() int { return len(m.data) / m.cols }

func (m matrix) row(i int) []float64 { return m.data[i*m.cols : (i+1)*m.cols] }

// columns returns a copy of columns lo to hi-1.
func (m matrix) columns(lo, hi int) matrix {
	part := matrix{cols: hi - lo}
	for i := range m.rows() {
		part.data = append(part.data, m.row(i)[lo:hi]...)
	}
	return part
}

func (m matrix) transposed() matrix {
	t := matrix{m.rows(), make([]float64, len(m.data))}
	for i := range t.cols {
		for j, v := range m.row(i) {
			t.data[j*t.cols+i] = v
		}
	}
	return t
}

// load returns a BF16 or F32 tensor as a matrix whose rows are its last axis.
func load(t ops.Tensor) matrix {
	m := matrix{t.Dim(-1), make([]float64, t.Len())}
	if t.DType == ops.BF16 {
		for i, v := range ops.Elems[ops.BFloat16](t.Host) {
			m.data[i] = float64(v.Float32())
		}
		return m
	}
	for i, v := range ops.Elems[float32](t.Host) {
		m.data[i] = float64(v)
	}
	return m
}

// store rounds values into the start of a BF16 or F32 tensor.
func store(t ops.Tensor, values []float64) {
	halves, singles := ops.Elems[ops.BFloat16](t.Host), ops.Elems[float32](t.Host)
	for i, v := range values {
		if t.DType == ops.BF16 {
			halves[i] = ops.ToBF16(float32(roundBF16(v)))
		} else {
			singles[i] = float32(v)
		}
	}
}

// roundBF16 rounds to eight significant bits, ties to even. Going through float32 would round twice.
func roundBF16(v float64) float64 {
	fraction, exponent := math.Frexp(v)
	return math.Ldexp(math.RoundToEven(fraction*256), exponent-8)
}

// rounded rounds m to BF16 in place.
func rounded(m matrix) matrix {
	for i, v := range m.data {
		m.data[i] = roundBF16(v)
	}
	return m
}

func ints(t ops.Tensor) []int32 { return ops.Elems[int32](t.Host) }
