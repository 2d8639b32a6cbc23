package opstest

import (
	"fmt"
	"slices"

	"github.com/shunt/shunt/ops"
)

// linearShape describes a Linear.
type linearShape struct {
	mode  ops.LinearMode
	out   ops.DType
	n, k  int
	bias  bool
	scale float32
	extras
}

func (s linearShape) String() string {
	mode := [...]string{ops.Store: "store", ops.Accumulate: "accumulate", ops.SwiGLU: "swiglu"}[s.mode]
	return fmt.Sprintf("Linear/%s_%v_n=%d_k=%d%v", mode, s.out, s.n, s.k, s.extras)
}

// linearShapes has each mode in a shape that fills whole tiles, and in one that leaves parts of them.
var linearShapes = []linearShape{
	{ops.Store, ops.BF16, 256, 256, false, 1, extras{}},
	{ops.Store, ops.BF16, 200, 136, true, 0.75, extras{}},
	{ops.Store, ops.F32, 1003, 72, false, 1.0 / 6, extras{}},
	{ops.Store, ops.F32, 37, 2880, true, 1, extras{}},
	{ops.Accumulate, ops.F32, 128, 512, false, 1, extras{}},
	{ops.Accumulate, ops.F32, 2880, 24, true, 0.22, extras{}},
	{ops.SwiGLU, ops.BF16, 256, 256, false, 1, extras{}},
	{ops.SwiGLU, ops.BF16, 144, 264, true, 1.5, extras{}},
}

// largeLinearShapes have more tiles than a GPU has multiprocessors, or sums long enough to split.
var largeLinearShapes = []linearShape{
	{ops.Store, ops.F32, 49155, 8, true, 1, extras{}},
	{ops.Accumulate, ops.F32, 328, 2880, true, 0.22, extras{}},
	{ops.SwiGLU, ops.BF16, 272, 2880, true, 1, extras{}},
}

// With manyRows, wideLinearShapes get a GPU's largest tiles, and more of them than it has multiprocessors.
const manyRows = 2200

var wideLinearShapes = []linearShape{
	{ops.Store, ops.BF16, 3528, 72, true, 0.75, extras{}},
	{ops.Store, ops.F32, 1672, 24, false, 1, extras{}},
	{ops.Accumulate, ops.F32, 1672, 328, false, 0.22, extras{gate: true}},
	{ops.Store, ops.BF16, 312, 136, true, 0.75, extras{}}, // on a small GPU
	{ops.SwiGLU, ops.BF16, 3472, 72, true, 1.5, extras{}},
	{ops.Store, ops.BF16, 3528, 160, true, 0.75, extras{packing: fp8(128, false)}},
	{ops.Accumulate, ops.F32, 1672, 672, false, 0.22, extras{packing: fp8(1, false), gate: true}},
	{ops.SwiGLU, ops.BF16, 3456, 160, true, 1.5, extras{packing: fp8(64, false)}},
}

func denseCases() []testCase {
	cases := []testCase{{"Random", testRandom}}
	for _, hidden := range []int{72, 2880} {
		cases = slices.Concat(cases,
			forMaxima(fmt.Sprint("Embed/hidden=", hidden), []int{1, 16, largest}, func(r *rig, most int) { testEmbed(r, most, hidden) }),
			forMaxima(fmt.Sprint("Norm/hidden=", hidden), maxima, func(r *rig, most int) { testNorm(r, most, hidden, false) }),
			forMaxima(fmt.Sprint("AddNorm/hidden=", hidden), []int{2, 32}, func(r *rig, most int) { testAddNorm(r, most, hidden, most > 2) }),
			forMaxima(fmt.Sprint("Norm/pick_hidden=", hidden), []int{1, 32}, func(r *rig, most int) { testNorm(r, most, hidden, true) }))
	}
	for _, s := range linearShapes {
		cases = append(cases, forMaxima(s.String(), maxima, func(r *rig, most int) { testLinear(r, s, most, replays(most)) })...)
	}
	for _, x := range []extras{{limit: 1.5}, {limit: 1.5, clampOnly: true}} {
		s := linearShape{ops.SwiGLU, ops.BF16, 144, 136, false, 1, x}
		cases = append(cases, forMaxima(s.String(), []int{2, 64}, func(r *rig, most int) { testLinear(r, s, most, replays(most)) })...)
	}
	for _, s := range largeLinearShapes {
		cases = append(cases, forMaxima(s.String(), []int{1, 16, 128}, func(r *rig, most int) {
			testLinear(r, s, most, []replay{{live: min(most, 9)}, {most/2 + 1, true}})
		})...)
	}
	for _, s := range wideLinearShapes {
		cases = append(cases, forMaxima(s.String(), []int{manyRows}, func(r *rig, most int) {
			testLinear(r, s, most, []replay{{most - 250, true}, {live: 1}})
		})...)
	}
	return cases
}

func testRandom(r *rig) {
	r.check("once", r.record(
		ops.Random{Seed: 1<<63 + 5, Mean: 1, Deviation: 0.1, Out: r.alloc("Out", ops.F32, 1003)},
		ops.Random{Seed: 7, Deviation: 0.02, Out: r.alloc("Out", ops.BF16, 37, 2880)},
		ops.Random{Seed: 8, Mean: -3, Deviation: 2, Out: r.alloc("Out", ops.BF16, 3)}))
}

const embedVocab, embedSeqSlots = 101, 7

func (r *rig) embed(most, hidden int) ops.Embed {
	return ops.Embed{
		Rows: r.count(most), Tokens: r.alloc("Tokens", ops.I32, capacity(most)), Last: r.alloc("Last", ops.I32, embedSeqSlots),
		Table: r.matrix("Table", embedVocab, hidden), Scale: 12.3, Out: r.alloc("Out", ops.F32, capacity(most), hidden),
	}
}

func testEmbed(r *rig, most, hidden int) {
	op := r.embed(most, hidden)
	p := r.record(op)
	for i, run := range replays(most) {
		setLive(op.Rows, run.live)
		r.below(op.Last, embedVocab)
		fill(op.Tokens, func(int) float64 { return float64(r.IntN(embedVocab+embedSeqSlots) - embedSeqSlots) })
		ints(op.Tokens)[0] = [...]int32{^0, 0, embedVocab - 1, ^(embedSeqSlots - 1)}[i]
		blank(op.Out)
		r.check(run, p)
	}
}

// norm returns a Norm of a residual stream.
func (r *rig) norm(rows ops.Count, in ops.Tensor) ops.Norm {
	return ops.Norm{
		Rows: rows, In: in, Weight: r.gains("norm's Weight", in.Dim(1)), Eps: 1e-5,
		Out: r.alloc("norm's Out", ops.BF16, capacity(rows.Max), in.Dim(1)),
	}
}

func testNorm(r *rig, most, hidden int, pick bool) {
	op := r.norm(r.count(most), r.alloc("In", ops.F32, 2*capacity(most), hidden))
	if pick {
		op.Pick = r.alloc("Pick", ops.I32, capacity(most))
	}
	p := r.record(op)
	for _, run := range replays(most) {
		setLive(op.Rows, run.live)
		filled := run
		if pick {
			filled.live = op.In.Dim(0)
			r.below(op.Pick, filled.live)
		}
		r.activations(op.In, filled)
		if run.live > 2 { // rows in which Eps decides
			r.normal(op.In.At(1), 1e-3)
			clear(op.In.At(2).Host)
		}
		blank(op.Out)
		r.check(run, p)
	}
}

func testAddNorm(r *rig, most, hidden int, gain bool) {
	op := ops.AddNorm{
		Rows: r.count(most), In: r.alloc("In", ops.F32, capacity(most), hidden), Weight: r.gains("Weight", hidden), Eps: 1e-2,
		Out: r.alloc("Out", ops.F32, capacity(most), hidden),
	}
	if gain {
		op.Gain = r.gains("Gain", 1)
	}
	p := r.record(op)
	for _, run := range replays(most) {
		setLive(op.Rows, run.live)
		r.activations(op.In, run)
		r.residual(op.Out, run)
		r.check(run, p)
	}
}

// linear returns a Linear with new weights and a new output.
func (r *rig) linear(name string, s linearShape, rows ops.Count, in ops.Tensor) ops.Linear {
	width := s.n
	if s.mode == ops.SwiGLU {
		width /= 2
	}
	op := ops.Linear{
		Rows: rows, In: in, Weight: r.weights(name+"Weight", s.packing, s.n, s.k), Scale: s.scale, Mode: s.mode,
		Limit: s.limit, ClampOnly: s.clampOnly,
		Activation: s.activation, Cap: s.cap,
		Out: r.alloc(name+"Out", s.out, capacity(rows.Max), width),
	}
	if op.Weight.CastsRows() {
		op.Scratch = r.alloc(name+"Scratch", ops.U8, capacity(rows.Max), ops.CastBytes(s.k))
	} else if s.ordered {
		op.Scratch = r.alloc(name+"Scratch", ops.BF16, capacity(rows.Max), s.k)
	}
	if s.bias {
		op.Bias = r.normal(r.alloc(name+"Bias", ops.F32, s.n), 1)
	}
	if s.gate {
		op.Gate = r.normal(r.alloc(name+"Gate", ops.F32, capacity(rows.Max), 1), 3)
	}
	return op
}

func testLinear(r *rig, s linearShape, most int, runs []replay) {
	op := r.linear("", s, r.count(most), r.alloc("In", ops.BF16, capacity(most), s.k))
	p := r.record(op)
	stage := func(run replay) {
		setLive(op.Rows, run.live)
		r.activations(op.In, run)
		blank(op.Out)
		if s.mode == ops.Accumulate {
			r.residual(op.Out, run)
		}
	}
	if s.format != ops.Unquantized { // Each output shows one weight.
		stage(replay{live: most})
		for t := range most {
			oneHot(op.In.At(t), (s.k-1+37*t)%s.k)
		}
		r.check("row t is 1 in channel 37t-1", p)
	}
	for _, run := range runs {
		stage(run)
		r.check(run, p)
	}
}
