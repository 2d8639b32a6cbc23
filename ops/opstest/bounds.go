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

func (e estimate) from(i int) estimate { return estimate{e.want[i:], e.slack[i:]} }

// rounded rounds e to BF16, in place. What slack is left is that of roundings that may go either way.
func (e estimate) rounded() estimate {
	for i, v := range e.want {
		e.want[i] = float64(ops.ToBF16(float32(v)).Float32())
		if e.want[i] != v || e.slack[i] != 0 {
			e.slack[i] = flip(v, e.slack[i])
		}
	}
	return e
}

const (
	// ulp is the relative error of one float32 operation that truncates, as tensor cores do.
	ulp = 0x1p-23
	// halfBF16 is the relative error of rounding to BF16.
	halfBF16 = 0x1p-8
	// tiny covers results that are flushed to zero, and exponentials that stop at the smallest normal number.
	tiny = 1e-30
	// spread is how many deviations a sum of independent errors may stray. By Hoeffding's inequality, it strays
	// further less than once in 10¹⁰ times. Their worst case would hide a missing block.
	spread = 7
	// steepest is silu's largest slope.
	steepest = 1.1
)

// rounding returns how far storing a value of some magnitude may move it.
func rounding(dtype ops.DType, magnitude float64) float64 {
	switch dtype {
	case ops.BF16:
		const exponent = 0x7ff << 52
		return math.Float64frombits(math.Float64bits(magnitude)&exponent)*halfBF16 + magnitude*ulp + tiny
	case ops.F16:
		return max(magnitude, 0x1p-14) * (0x1p-11 + ulp)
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

func sigmoid(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

func softplus(x float64) float64 { return max(x, 0) + math.Log1p(math.Exp(-math.Abs(x))) }

// sigmoidError bounds the relative error of a product with sigmoid(x).
func sigmoidError(x float64) float64 { return sigmoid(-x)*expError(min(x, 100)) + 4*ulp }

// normError bounds the relative error of a root-mean-square norm over n channels: half that of the sum of
// squares, an approximate inverse root, and the products.
func normError(n int) float64 { return sumError(n)/2 + 8*ulp }

// flip returns how far apart the BF16 roundings of two values within slack of v can be: nearly always zero.
func flip(v, slack float64) float64 {
	slack += math.Abs(v) * ulp
	return float64(ops.ToBF16(float32(v+slack)).Float32() - ops.ToBF16(float32(v-slack)).Float32())
}

func magnitudes(t ops.Tensor) []float64 { return absolute(values(t)) }

func absolute(x []float64) []float64 {
	y := make([]float64, len(x))
	for i, v := range x {
		y[i] = math.Abs(v)
	}
	return y
}

func squares(x []float64) []float64 { return vector.MulTo(make([]float64, len(x)), x, x) }

// gemm returns x · weightᵀ for rows of k elements.
func gemm(x, weight []float64, k int) []float64 {
	rows, n := len(x)/k, len(weight)/k
	y := make([]float64, rows*n)
	for j := range n {
		for i := range rows {
			y[i*n+j] = vector.Dot(row(x, i, k), row(weight, j, k))
		}
	}
	return y
}

// gated returns the SwiGLU of rows of gates and then ups, with a limit as in ops.Experts.
func gated(e estimate, width int, limit float64, clampOnly bool) estimate {
	y := estimate{make([]float64, len(e.want)/2), make([]float64, len(e.want)/2)}
	for i := range y.want {
		g := i/width*2*width + i%width
		gate, gateSlack, up, upSlack, steepness := e.want[g], e.slack[g], e.want[g+width], e.slack[g+width], 1.0
		if limit != 0 {
			gateSlack, upSlack = max(0, gateSlack-max(0, gate-limit)), max(0, upSlack-max(0, math.Abs(up)-limit))
			gate, up = min(gate, limit), min(max(up, -limit), limit)
		}
		if limit != 0 && !clampOnly {
			up, steepness = up+1, 1.702
		}
		silu := gate * sigmoid(steepness*gate)
		siluSlack := steepest*gateSlack + math.Abs(silu)*sigmoidError(steepness*gate)
		y.want[i], y.slack[i] = silu*up, siluSlack*(math.Abs(up)+upSlack)+math.Abs(silu)*upSlack
	}
	return y
}
