package opstest

import (
	"math"

	vector "gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/ops"
)

// estimate is the reference's result before its last rounding, and how far from each element float32 arithmetic
// may land. An infinite slack means that the contract leaves the element open.
type estimate struct{ want, slack []float64 }

// around returns an estimate with no slack yet.
func around(want ops.Tensor) estimate { return estimate{values(want), make([]float64, want.Len())} }

func (e estimate) row(i, width int) estimate {
	return estimate{row(e.want, i, width), row(e.slack, i, width)}
}

const (
	// ulp is the relative error of one float32 operation that truncates, as tensor cores do.
	ulp = 0x1p-23
	// halfBF16 is the relative error of rounding to BF16.
	halfBF16 = 0x1p-8
	// tiny covers results that are flushed to zero, and exponentials that stop at the smallest normal number.
	tiny = 1e-30
)

// rounding returns how far storing a value of some magnitude may move it.
func rounding(dtype ops.DType, magnitude float64) float64 {
	switch dtype {
	case ops.BF16:
		const exponent = 0x7ff << 52
		return math.Float64frombits(math.Float64bits(magnitude)&exponent)*halfBF16 + magnitude*ulp + tiny
	case ops.F32:
		return magnitude*ulp + tiny
	default:
		return 0
	}
}

// sumError bounds the error of a sum of n terms, relative to the sum of their magnitudes. It allows a truncation
// for every eight terms, whose errors all have one sign. Rounding to nearest after each term stays within that,
// since those errors grow as √n.
func sumError(n int) float64 { return float64(n/8+16) * ulp }

// expError bounds the relative error of exp(x) computed as a hardware 2^(x·log₂e).
func expError(x float64) float64 { return (8 + 2*math.Abs(x)) * ulp }

// normError bounds the relative error of a root-mean-square norm over n channels: half that of the sum of
// squares, an approximate inverse root, and the products.
func normError(n int) float64 { return sumError(n)/2 + 8*ulp }

// flip returns how far apart the BF16 roundings of two values within slack of v can be: nearly always zero.
func flip(v, slack float64) float64 {
	slack += math.Abs(v) * ulp
	return float64(ops.ToBF16(float32(v+slack)).Float32() - ops.ToBF16(float32(v-slack)).Float32())
}

func magnitudes(t ops.Tensor) []float64 {
	v := values(t)
	for i := range v {
		v[i] = math.Abs(v[i])
	}
	return v
}

// product returns x · weightᵀ for rows of k elements.
func product(x, weight []float64, k int) []float64 {
	rows, n := len(x)/k, len(weight)/k
	y := make([]float64, rows*n)
	for j := range n {
		for i := range rows {
			y[i*n+j] = vector.Dot(row(x, i, k), row(weight, j, k))
		}
	}
	return y
}

// gated bounds silu(gate) * up, given estimates for rows of gates and then ups.
func gated(e estimate, width int) []float64 {
	const steepest = 1.1 // silu's slope
	slack := make([]float64, len(e.want)/2)
	for i := range slack {
		g := i/width*2*width + i%width
		gate, up := e.want[g], math.Abs(e.want[g+width])
		sigmoid := 1 / (1 + math.Exp(-gate))
		silu := math.Abs(gate) * sigmoid
		siluSlack := steepest*e.slack[g] + silu*((1-sigmoid)*expError(gate)+4*ulp)
		slack[i] = siluSlack*(up+e.slack[g+width]) + silu*e.slack[g+width]
	}
	return slack
}
