package opstest

import (
	"math"
	"slices"

	vector "gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/ops"
)

// operand is the rows that a GEMM takes. Beside errors that are bounded by slack, and may all have one sign, they may
// have independent ones, whose variances add. Either may be nil.
type operand struct {
	estimate
	variance []float64
}

// slackThrough bounds x · weightᵀ.
func (x operand) slackThrough(weight ops.Matrix) []float64 {
	k := weight.K()
	weights, sizes := sizesOf(weight), absolute(x.want)
	vector.Scale(sumError(k), sizes)
	if x.slack != nil {
		vector.Add(sizes, x.slack)
	}
	slack := gemm(sizes, weights, k)
	if variance := x.varianceFor(weight); variance != nil {
		for i, v := range gemm(variance, squares(weights), k) {
			slack[i] += spread * math.Sqrt(v)
		}
	}
	return slack
}

// varianceFor adds to each input's variance that of the roundings which a matrix permits. It returns nil if there is none.
func (x operand) varianceFor(weight ops.Matrix) []float64 {
	relative := termDeviation(weight)
	if relative == 0 {
		return x.variance
	}
	variance := squares(x.want)
	if isInteger(weight.Format) || weight.Format == ops.QuantBlocks {
		groups := inputGroups(weight)
		for row := range slices.Chunk(variance, weight.K()) {
			largest := make([]float64, len(row)/32+2)
			for i, square := range row {
				largest[groups[i]] = max(largest[groups[i]], square)
			}
			for i, square := range row {
				// An input moves by up to half a step, and by no more than its size.
				halfStep := math.Sqrt(largest[groups[i]]) / 127 / 2
				row[i] = square*relative*relative + min(square, halfStep*halfStep/3)
			}
		}
	} else {
		vector.Scale(relative*relative, variance)
	}
	if x.variance != nil {
		vector.Add(variance, x.variance)
	}
	return variance
}

// inputGroups returns, for each input channel, the 32 stored columns with which it may be rounded to 8 bits.
func inputGroups(m ops.Matrix) []int {
	groups := make([]int, m.K())
	for column := range groups {
		channel := column
		if m.Order.Present() {
			channel = int(ints(m.Order)[column])
		}
		groups[channel] = (m.Blocks.FirstColumn%32 + column) / 32
	}
	return groups
}

// shortSum is the relative deviation that Hopper's FP8 tensor cores give each term. They cut the terms of a block 13 bits
// below the sum so far, which is up to 30 times their size.
const shortSum = 0x1p-9

// termDeviation returns the relative deviation of each term of a sum. FP8 rows meet the weights as they are stored. For BF16
// rows a weight may be rounded to BF16: its own rounding has a deviation of less than half the largest error, and its scale's
// counts in full, being the same for a whole block.
func termDeviation(m ops.Matrix) float64 {
	if m.CastsRows() {
		return shortSum
	}
	inexact := func(scale float32) bool { fraction, _ := math.Frexp(float64(scale)); return fraction != 0.5 }
	if isInteger(m.Format) || m.Format == ops.QuantBlocks || m.Format == ops.QuantFP8 && slices.ContainsFunc(floats(m.Scales), inexact) {
		return math.Hypot(halfBF16, halfBF16/2)
	}
	return 0
}

// sizesOf returns the magnitudes of a matrix's weights. A back end may take the zeros of 4-bit integers, and the minimums
// of GGML's blocks, off after its sums, so even a weight of 0 may leave a trace.
func sizesOf(m ops.Matrix) []float64 {
	if m.Format == ops.Unquantized {
		return magnitudes(m.Tensor)
	}
	sizes, weights := make([]float64, 0, m.Rows()*m.K()), make([]float32, m.K())
	groups := inputGroups(m)
	for i := range m.Rows() {
		m.Row(weights, i)
		largest := max(slices.Max(weights), -slices.Min(weights))
		for c, w := range weights {
			if w == 0 && m.Format == ops.QuantInt4 {
				w = float32(element(m.Scales, i*m.Scales.Dim(1)+32*groups[c]/m.Group) * halfBF16)
			} else if m.Format == ops.QuantBlocks {
				w = max(w, -w, largest*halfBF16)
			}
			sizes = append(sizes, math.Abs(float64(w)))
		}
	}
	return sizes
}

func (r *rig) verifyLinear(op ops.Linear) {
	op.Weight = r.beforeRepack(op.Weight)
	if b, _ := r.find(op.Out); b.hidden {
		consult(op)
	} else if rows := live(op.Rows); rows > 0 {
		if op.Weight.CastsRows() {
			op.In = restoredCast(op.In.Slice(0, rows))
		}
		r.expect(op.Out.Slice(0, rows), estimateLinear(op))
	}
	if op.Scratch.Present() {
		r.adopt(op.Scratch)
	}
}

// restoredCast returns BF16 rows cast to FP8, and back to F32.
func restoredCast(rows ops.Tensor) ops.Tensor {
	width := rows.Dim(1)
	restored, codes, scales := temporary(ops.F32, rows.Shape...), temporary(ops.U8, width), temporary(ops.F32, ops.ScaleBlocks(width))
	for t := range rows.Dim(0) {
		cast(codes, scales, rows.At(t), false)
		restore(restored.At(t), codes, scales)
	}
	return restored
}

// restore fills an F32 row from an FP8 one and its scales.
func restore(to, codes, scales ops.Tensor) {
	for i, v := range values(codes) {
		floats(to)[i] = float32(v) * floats(scales)[i/ops.ScaleBlock]
	}
}

// estimateLinear takes rows as the matrix meets them, which is after any cast.
func estimateLinear(op ops.Linear) estimate {
	rows, n, k := live(op.Rows), op.Weight.Rows(), op.Weight.K()
	plain := op
	plain.Activation, plain.Cap = ops.SiLU, 0
	plain.Mode, plain.Out, plain.Weight.WeightOnly = ops.Store, temporary(ops.F32, rows, n), true
	if op.Mode == ops.Accumulate {
		plain.Mode, plain.Out = op.Mode, clone(op.Out.Slice(0, rows))
	}
	// Partial sums may be added to the residual one by one.
	const partialSums = 16
	before := values(plain.Out)
	consult(plain)

	x := operand{estimate: estimate{want: values(op.In.Slice(0, rows))}}
	e := estimate{values(plain.Out), x.slackThrough(op.Weight)}
	for i, slack := range e.slack {
		if op.Bias.Present() {
			slack += math.Abs(element(op.Bias, i%n)) * sumError(k)
		}
		slack *= math.Abs(float64(op.Scale))
		if op.Gate.Present() {
			gate := element(op.Gate, i/n)
			slack = slack*sigmoid(gate) + math.Abs(e.want[i]-before[i])*sigmoidError(gate)
		}
		e.slack[i] = slack + math.Abs(before[i])*partialSums*ulp
	}
	switch {
	case op.Activation != ops.SiLU:
		return activated(e, n/2, op.Activation)
	case op.Cap != 0:
		return capped(e, float64(op.Cap))
	case op.Mode == ops.SwiGLU:
		return gated(e, n/2, float64(op.Limit), op.ClampOnly)
	}
	return e
}

// choice is one token's choice of an expert.
type choice struct{ source, token, k int }

// in returns the choice's row of Experts.Out.
func (c choice) in(out []ops.Tensor) ops.Tensor { return out[c.source].At(c.token).At(c.k) }

func (r *rig) verifyExperts(op ops.Experts) {
	op.GateUp, op.Down = r.beforeRepack(op.GateUp), r.beforeRepack(op.Down)
	hidden, width, topK := op.In.Dim(2), op.Down.K(), op.Slots.Dim(2)
	exact := op
	exact.Out, exact.Lone = nil, nil
	chosen := make([][]choice, op.GateUp.Dim(0))
	for s, count := range ints(op.Counts) {
		exact.Out = append(exact.Out, temporary(ops.F32, int(count), topK, hidden))
		for i, slot := range ints(op.Slots.At(s).Slice(0, int(count))) {
			if slot != ops.NoExpert {
				chosen[slot] = append(chosen[slot], choice{s, i / topK, i % topK})
			}
		}
	}
	consult(exact)

	for slot, choices := range chosen {
		if len(choices) == 0 {
			continue
		}
		slack := activationsOf(op, slot, choices).slackThrough(op.Down.At(slot))
		if op.DownBias.Present() {
			for i := range slack {
				slack[i] += math.Abs(element(op.DownBias, slot*hidden+i%hidden)) * sumError(width)
			}
		}
		for i, c := range choices {
			r.expect(op.OutputsOf(c.source, c.token).At(c.k), estimate{values(c.in(exact.Out)), row(slack, i, hidden)})
		}
	}
	r.adopt(op.Scratch)
	if op.Ordered.Present() {
		r.adopt(op.Ordered)
	}
}

// activationsOf returns what one expert's Down multiplies.
func activationsOf(op ops.Experts, slot int, choices []choice) operand {
	in := temporary(ops.F32, len(choices), op.In.Dim(2))
	for i, c := range choices {
		expertInput(in.At(i), op, c)
	}
	first := ops.Linear{Rows: fixed(len(choices)), In: in, Weight: op.GateUp.At(slot), Scale: 1}
	if op.GateUpBias.Present() {
		first.Bias = op.GateUpBias.At(slot)
	}
	inner := estimateLinear(first)
	if op.Activation == ops.SiLU {
		inner = gated(inner, op.Down.K(), float64(op.Limit), op.ClampOnly)
	} else {
		inner = activated(inner, op.Down.K(), op.Activation)
	}
	if termDeviation(first.Weight) == 0 {
		inner = inner.rounded()
		if op.Down.CastsRows() {
			forBlocks(len(inner.want), op.Down.K(), func(lo, hi int) { castBlock(inner.want[lo:hi], inner.slack[lo:hi]) })
		}
		return operand{estimate: inner}
	}
	// The slack is nearly all from independent errors, and so wide that most roundings may go either way.
	for i, v := range inner.want {
		inner.slack[i] = inner.slack[i]/spread + math.Abs(v)*halfBF16
	}
	x := operand{estimate{want: inner.want}, squares(inner.slack)}
	if op.Down.CastsRows() {
		forBlocks(len(x.want), op.Down.K(), func(lo, hi int) { addFlips(x.want[lo:hi], x.variance[lo:hi]) })
	}
	return x
}

// forBlocks visits the runs of channels that share a scale, in rows of some width and so many elements in all.
func forBlocks(elements, width int, visit func(lo, hi int)) {
	for start := 0; start < elements; start += width {
		for first := 0; first < width; first += ops.ScaleBlock {
			visit(start+first, start+min(first+ops.ScaleBlock, width))
		}
	}
}

// stepFP8 bounds the distance between FP8's values at some magnitude, in a block whose largest is given.
func stepFP8(size, largest float64) float64 { return max(size/8, max(largest, 1e-4)*0x1p-9/448) }

// castBlock casts a block of BF16 values to FP8 and restores them, in place. Their slack becomes that of the result.
func castBlock(want, slack []float64) {
	moved := func(sign float64) []float64 {
		x := fill(temporary(ops.BF16, 1, len(want)), func(i int) float64 { return want[i] + sign*slack[i] })
		return values(restoredCast(x))
	}
	low, cast, high := moved(-1), moved(0), moved(1)
	largest, openScale := slices.Max(absolute(want)), false
	for i, v := range want {
		openScale = openScale || slack[i] > 0 && math.Abs(v)+slack[i] >= largest
	}
	largest += slices.Max(slack)
	for i, v := range want {
		if openScale {
			slack[i] += stepFP8(math.Abs(v)+slack[i], largest)
		} else {
			slack[i] = high[i] - low[i]
		}
	}
	copy(want, cast)
}

// addFlips accounts for a cast to FP8 of a block whose values are uncertain. One that is off by d, against the block's scale,
// is rounded the other way with a probability of d / step, and is then off by a step. That adds a variance of d * step.
func addFlips(want, variance []float64) {
	sizes := absolute(want)
	top := vector.MaxIdx(sizes)
	scaleDeviation := math.Sqrt(variance[top]) / max(sizes[top], 1e-4)
	for i, size := range sizes {
		off := math.Hypot(math.Sqrt(variance[i]), size*scaleDeviation)
		variance[i] = off * (off + stepFP8(size, sizes[top]))
	}
}

// expertInput fills x with a token's row as GateUp meets it.
func expertInput(x ops.Tensor, op ops.Experts, c choice) {
	given := op.In.At(c.source).At(c.token)
	switch {
	case given.DType == ops.U8:
		restore(x, given, op.InScales.At(c.source).At(c.token))
	case op.GateUp.CastsRows():
		copy(x.Host, restoredCast(op.In.At(c.source).Slice(c.token, c.token+1)).Host)
	default:
		fill(x, func(i int) float64 { return element(given, i) })
	}
}
