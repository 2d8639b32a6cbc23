package opstest

import (
	"fmt"
	"math"
	"slices"

	vector "gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/ops"
	"github.com/shunt/shunt/ops/reference"
)

func streamsCases() (cases []testCase) {
	for _, s := range []struct {
		streams, hidden, iterations int
		maxima                      []int
	}{{4, 72, 20, []int{2, 16, 256}}, {3, 4104, 2, []int{2, 16}}} {
		name := fmt.Sprintf("Streams/streams=%d_hidden=%d", s.streams, s.hidden)
		cases = append(cases, forMaxima(name, s.maxima, func(r *rig, most int) { testStreams(r, most, s.streams, s.hidden, s.iterations) })...)
	}
	return cases
}

// testStreams has the operation with and without its optional parts.
func testStreams(r *rig, most, n, hidden, iterations int) {
	rows, logits := capacity(most), (2+n)*n
	whole := ops.HyperConnection{
		Rows: r.count(most), In: r.alloc("In", ops.F32, rows, hidden), Streams: r.alloc("Streams", ops.F32, rows, n, hidden),
		Gains: r.alloc("Gains", ops.F32, rows, n), Mixes: r.alloc("Mixes", ops.F32, rows, n, n),
		Weight: r.matrix("Weight", logits, n*hidden), Scale: r.gains("Scale", 3), Bias: r.normal(r.alloc("Bias", ops.F32, logits), 1),
		Norm: r.gains("Norm", hidden), Eps: 1e-2, NormEps: 1e-3, Iterations: iterations,
		Scratch: r.alloc("Scratch", ops.BF16, rows, n*hidden), Logits: r.alloc("Logits", ops.F32, rows, logits), Out: r.alloc("Out", ops.BF16, rows, hidden),
	}
	first, last := whole, whole
	first.In = ops.Tensor{}
	last.Weight, last.Scale, last.Bias = whole.Weight.Slice(0, n), whole.Scale.Slice(0, 1), whole.Bias.Slice(0, n)
	last.Logits, last.Norm, last.Out = r.alloc("last Logits", ops.F32, rows, n), ops.Tensor{}, whole.In
	mean := last
	mean.Weight, mean.Scale, mean.Bias, mean.Logits = ops.Tensor{}, ops.Tensor{}, ops.Tensor{}, ops.Tensor{}
	programs := []program{r.record(first), r.record(whole), r.record(last), r.record(mean)}
	for _, run := range replays(most) {
		setLive(whole.Rows, run.live)
		for _, p := range programs {
			r.activations(whole.In, run)
			r.activations(whole.Streams, run)
			r.check(run, p)
		}
	}
}

// nearEach returns an estimate whose slack is a share of each element of sizes.
func nearEach(want, sizes ops.Tensor, share float64) estimate {
	e := estimate{values(want), magnitudes(sizes)}
	for i := range e.slack {
		e.slack[i] *= share
	}
	return e
}

// verifyHyperConnection checks each step on what the back end has made of the one before.
func (r *rig) verifyHyperConnection(op ops.HyperConnection) {
	rows := live(op.Rows)
	if rows == 0 {
		return
	}
	if op.In.Present() {
		r.verifyMixing(op)
	}
	if op.Weight.Present() {
		projection := op.Projection()
		projection.In = temporary(ops.BF16, rows, op.Scratch.Dim(1))
		fill(projection.In, func(i int) float64 { return element(op.Streams, i) })
		r.verifyLinear(projection)
	}
	r.adopt(op.Scratch)
	r.verifyCollapse(op)
}

func (r *rig) verifyMixing(op ops.HyperConnection) {
	streams := op.Streams.Slice(0, live(op.Rows))
	op.Weight, op.Out = ops.Tensor{}, clone(op.Out)
	exact, sizes := op, op
	exact.Streams, sizes.In, sizes.Streams = clone(streams), unsigned(op.In), unsigned(streams)
	consult(sizes) // gains and mixes are positive
	consult(exact) // which clears In
	r.expect(streams, nearEach(exact.Streams, sizes.Streams, sumError(streams.Dim(1))))
}

func (r *rig) verifyCollapse(op ops.HyperConnection) {
	n, hidden := op.Streams.Dim(1), op.Streams.Dim(2)
	exact := op
	exact.Out, exact.Gains, exact.Mixes = temporary(ops.F32, op.Out.Shape...), clone(op.Gains), clone(op.Mixes)
	sum, sizes := exact, exact
	sum.Norm, sum.Out = ops.Tensor{}, clone(exact.Out)
	sizes.Norm, sizes.Out, sizes.Streams = ops.Tensor{}, clone(exact.Out), unsigned(op.Streams)
	for _, variant := range []ops.HyperConnection{sizes, sum, exact} {
		reference.Collapse(variant)
	}
	for t := range live(op.Rows) {
		share := sumError(n)
		if op.Weight.Present() {
			size := vector.Norm(values(op.Streams.At(t)), 2) / math.Sqrt(float64(n*hidden))
			reach := slices.Max(magnitudes(op.Logits.At(t))) / size * slices.Max(magnitudes(op.Scale))
			share += 2*expError(2*(reach+slices.Max(magnitudes(op.Bias)))) + 2*reach*normError(n*hidden)
		}
		out := nearEach(exact.Out.At(t), sizes.Out.At(t), share)
		if op.Norm.Present() { // the errors of the sum also move the norm's factor
			length := vector.Norm(values(sum.Out.At(t)), 2)
			moved := vector.Norm(out.slack, 2)/length + normError(hidden)
			for i, gain := range magnitudes(op.Norm) {
				out.slack[i] = out.slack[i]*gain*math.Sqrt(float64(hidden))/length + math.Abs(out.want[i])*moved
			}
		}
		r.expect(op.Out.At(t), out)
		if op.LogitCount() > n {
			r.expect(op.Gains.At(t), nearEach(exact.Gains.At(t), exact.Gains.At(t), share))
			r.expect(op.Mixes.At(t), nearEach(exact.Mixes.At(t), exact.Mixes.At(t), share*float64(1+op.Iterations)))
		}
	}
}
