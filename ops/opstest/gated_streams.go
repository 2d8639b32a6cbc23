package opstest

import (
	"fmt"

	vector "gonum.org/v1/gonum/floats"

	"github.com/shunt/shunt/ops"
)

func gatedStreamsCases() (cases []testCase) {
	for _, s := range []struct{ streams, hidden, most int }{{4, 72, 2}, {3, 4104, 16}} {
		name := fmt.Sprintf("GatedStreams/streams=%d_hidden=%d", s.streams, s.hidden)
		cases = append(cases, forMaxima(name, []int{s.most}, func(r *rig, most int) { testGatedStreams(r, most, s.streams, s.hidden) })...)
	}
	return cases
}

func testGatedStreams(r *rig, most, n, hidden int) {
	rows, live := capacity(most), r.count(most)
	inject := ops.Inject{
		Rows: live, In: r.alloc("In", ops.F32, rows, hidden), Logits: r.alloc("Logits", ops.F32, rows, n+1),
		Streams: r.alloc("Streams", ops.F32, rows, n, hidden),
	}
	first := ops.Inject{Rows: live, In: inject.In, Replace: true, Streams: inject.Streams}
	norm := ops.GatedNorm{
		Rows: live, In: inject.Streams.View(0, ops.F32, rows, n*hidden), Run: hidden, Weight: r.gains("Weight", n*hidden), Eps: 1e-3,
		Out: r.alloc("Normed", ops.BF16, rows, n*hidden),
	}
	blend := ops.Blend{Rows: live, In: norm.Out, Gates: r.alloc("Gates", ops.BF16, rows, 8+n*hidden), Out: r.alloc("Out", ops.BF16, rows, hidden)}
	inPlace := ops.Blend{Rows: live, In: blend.Out, Gates: blend.Gates, Out: blend.Out}
	logits := ops.Linear{
		Rows: live, In: norm.Out, Weight: ops.Matrix{Tensor: r.matrix("Projection", n, n*hidden)}, Scale: 0.25, Out: r.alloc("next Logits", ops.F32, rows, n),
	}
	programs := []program{r.record(first), r.record(norm), r.record(inject, norm, blend, logits), r.record(inPlace)}
	for _, run := range replays(most) {
		setLive(live, run.live)
		poison(inject.Streams)
		r.activations(inject.Logits, replay{live: run.live})
		r.activations(blend.Gates, run)
		for _, p := range programs {
			r.activations(inject.In, run)
			r.check(run, p)
		}
	}
}

func (r *rig) verifyBlend(op ops.Blend) {
	out, all, width := op.Out.Slice(0, live(op.Rows)), op.In.Dim(1), op.Out.Dim(1)
	op.Out = temporary(ops.F32, out.Shape...)
	consult(op)
	e := around(op.Out)
	for i, size := range magnitudes(op.In.Slice(0, out.Dim(0))) {
		gate := element(op.Gates, (i/all+1)*op.Gates.Dim(1)-all+i%all)
		e.slack[i/all*width+i%width] += size * sigmoid(gate) * (sigmoidError(gate) + sumError(all/width))
	}
	r.expect(out, e)
}

func (r *rig) verifyInject(op ops.Inject) {
	streams, n, hidden := op.Streams.Slice(0, live(op.Rows)), op.Streams.Dim(1), op.Streams.Dim(2)
	sizes := magnitudes(op.In)
	op.Streams = clone(streams)
	consult(op) // which clears In
	e := around(op.Streams)
	for i := range streams.Dim(0) * n {
		var logit float64
		if op.Logits.Present() {
			logit = element(op.Logits.At(i/n), i%n)
		}
		vector.AddScaled(e.row(i, hidden).slack, 2*sigmoid(logit)*sigmoidError(logit), row(sizes, i/n, hidden))
	}
	r.expect(streams, e)
}
