package opstest

import (
	"fmt"
	"math"
	"slices"

	"github.com/shunt/shunt/ops"
)

// expertsShape describes one rank's experts.
type expertsShape struct {
	hidden, width, slots, total, topK, sources int
	extras
}

func (s expertsShape) String() string {
	return fmt.Sprintf("hidden=%d_width=%d_slots=%dof%d_top=%d_sources=%d%v", s.hidden, s.width, s.slots, s.total, s.topK, s.sources, s.extras)
}

var (
	wholeExperts  = expertsShape{256, 128, 8, 8, 2, 1, extras{}}
	raggedExperts = expertsShape{136, 72, 12, 12, 3, 1, extras{}}
	sharedExperts = expertsShape{136, 72, 4, 12, 3, 3, extras{}}
	longExperts   = expertsShape{2880, 40, 3, 3, 2, 1, extras{}}
	busyExperts   = expertsShape{136, 72, 72, 72, 16, 1, extras{biases: true}} // enough rows and experts for a GPU's widest tiles
)

func moeCases() []testCase {
	var cases []testCase
	for _, c := range []struct {
		shape  expertsShape
		maxima []int
	}{
		{wholeExperts, maxima}, {raggedExperts, maxima}, {sharedExperts, maxima},
		{longExperts, []int{1, 16, 64}},
		{busyExperts, []int{350}},
		{expertsShape{24, 1416, 3, 3, 1, 1, extras{}}, []int{1, 64}},
		{expertsShape{64, 64, 128, 128, 8, 1, extras{}}, []int{1, 32, 128}},
		{expertsShape{64, 24, 40, 40, 32, 1, extras{}}, []int{1, 32}},
		{expertsShape{64, 64, 2, 256, 8, 8, extras{}}, []int{2, 64}}, // far more rows than Total suggests
	} {
		cases = append(cases, forMaxima("Experts/"+c.shape.String(), c.maxima, func(r *rig, most int) { testExperts(r, most, c.shape) })...)
	}
	for _, c := range []struct {
		hidden, topK int
		maxima       []int
	}{{136, 3, maxima}, {2880, 8, []int{1, 16}}, {64, 1, []int{8}}, {64, 32, []int{8}}} {
		name := fmt.Sprintf("Combine/hidden=%d_top=%d", c.hidden, c.topK)
		cases = append(cases, forMaxima(name, c.maxima, func(r *rig, most int) { testCombine(r, most, c.hidden, c.topK) })...)
	}
	return cases
}

// experts returns an Experts with new weights and outputs, over the given inputs.
func (r *rig) experts(s expertsShape, most int, counts, in, slots ops.Tensor) ops.Experts {
	rows, upRows := in.Dim(1), 2*s.width
	if s.activation == ops.SquaredReLU {
		upRows = s.width
	}
	op := ops.Experts{
		Counts: counts, MaxRows: most, Total: s.total, In: in, Slots: slots, Limit: s.limit, ClampOnly: s.clampOnly, Activation: s.activation,
		GateUp:  r.weights("GateUp", s.packing, s.slots, upRows, s.hidden),
		Down:    r.weights("Down", s.packing, s.slots, s.hidden, s.width),
		Scratch: r.alloc("Scratch", ops.BF16, s.sources*rows*min(s.topK, s.slots), s.width),
		Touched: r.alloc("Touched", ops.I32, 1),
	}
	if s.ordered {
		op.Ordered = r.alloc("Ordered", ops.BF16, op.Scratch.Dim(0), max(s.hidden, s.width))
	}
	if s.castsOnly != "" {
		op.GateUp.WeightOnly, op.Down.WeightOnly = s.castsOnly != "up", s.castsOnly != "down"
	}
	for source := range s.sources {
		op.Out = append(op.Out, r.alloc(fmt.Sprintf("experts' Out[%d]", source), ops.BF16, rows, s.topK, s.hidden))
	}
	if s.biases {
		op.GateUpBias = r.normal(r.alloc("GateUpBias", ops.F32, s.slots, upRows), 0.5)
		op.DownBias = r.normal(r.alloc("DownBias", ops.F32, s.slots, s.hidden), 0.5)
	}
	if s.fp8Rows {
		op.InScales = r.alloc("InScales", ops.F32, s.sources, rows, ops.ScaleBlocks(s.hidden))
	}
	poison(op.Scratch)
	ints(op.Touched)[0] = math.MaxInt32 - 1
	return op
}

// loneExperts returns an Experts with inputs of its own.
func (r *rig) loneExperts(s expertsShape, most int) ops.Experts {
	return r.experts(s, most, r.zeros("Counts", ops.I32, s.sources),
		r.alloc("In", activationType(s.fp8Rows), s.sources, capacity(most), s.hidden), r.alloc("Slots", ops.I32, s.sources, capacity(most), s.topK))
}

// choose fills a token's choices with distinct experts of total, and makes those from slots on NoExpert.
// If skewed, it always has expert 1 and, where others are left to choose, never expert 0.
func (r *rig) choose(choices []int32, slots, total int, skewed bool) {
	order := r.Perm(total)
	if skewed {
		order = append(slices.Insert(slices.DeleteFunc(order, func(e int) bool { return e < 2 }), r.IntN(min(len(choices), total-1)), 1), 0)
	}
	for k := range choices {
		choices[k] = ops.NoExpert
		if order[k] < slots {
			choices[k] = int32(order[k])
		}
	}
}

// deliver puts a BF16 row among the inputs, as a dispatch would.
func deliver(op ops.Experts, source, token int, x ops.Tensor, powerOfTwo bool) {
	to := op.In.At(source).At(token)
	switch {
	case to.DType != ops.U8:
		copy(to.Host, x.Host)
	case math.IsNaN(element(x, 0)):
		poison(to, op.InScales.At(source).At(token))
	default:
		cast(to, op.InScales.At(source).At(token), x, powerOfTwo)
	}
}

func testExperts(r *rig, most int, s expertsShape) {
	op := r.loneExperts(s, most)
	for source := 0; source < s.sources && s.sources > 1; source++ {
		op.Lone = append(op.Lone, r.alloc(fmt.Sprintf("Lone[%d]", source), ops.BF16, op.Out[source].Shape...))
	}
	p := r.record(op)
	for _, run := range replays(most) {
		skewed := run.live == most && !run.outliers
		for source := range s.sources {
			// The last source is full, the one before it is empty, and the others lie between.
			part := run
			if source == s.sources-2 {
				part.live = 0
			} else if source < s.sources-2 {
				part.live -= r.IntN(run.live/2 + 1)
			}
			ints(op.Counts)[source] = int32(part.live)
			in := temporary(ops.BF16, op.In.Shape[1:]...)
			r.activations(in, part)
			for t := range in.Dim(0) {
				choices := ints(op.Slots.At(source).At(t))
				r.choose(choices, s.slots, s.total, skewed)
				if slices.Max(choices) == ops.NoExpert {
					poison(in.At(t))
				}
				deliver(op, source, t, in.At(t), t%2 == 0)
			}
		}
		blank(slices.Concat(op.Out, op.Lone)...)
		r.check(fmt.Sprintf("counts=%v outliers=%t skewed=%t", ints(op.Counts), run.outliers, skewed), p)
	}
}

func (r *rig) combine(most, hidden, topK int) ops.Combine {
	rows := capacity(most)
	return ops.Combine{
		Rows: r.count(most), In: r.alloc("In", ops.BF16, rows, topK, hidden), IDs: r.alloc("IDs", ops.I32, rows, topK),
		Weights: r.alloc("Weights", ops.F32, rows, topK), Scale: 0.22, Out: r.alloc("Out", ops.F32, rows, hidden),
	}
}

func testCombine(r *rig, most, hidden, topK int) {
	op := r.combine(most, hidden, topK)
	p := r.record(op)
	for _, run := range replays(most) {
		setLive(op.Rows, run.live)
		r.activations(op.In, run)
		r.residual(op.Out, run)
		fill(op.Weights, func(int) float64 { return r.Float64() })
		fill(op.IDs, func(i int) float64 {
			if i > 0 && (r.IntN(4) == 0 || i/topK == 2) {
				poison(op.In.At(i / topK).At(i % topK))
				return ops.NoExpert
			}
			return float64(i % topK)
		})
		r.check(run, p)
	}
	if topK >= 3 { // Only the order of k loses the 1 and keeps the rest.
		setLive(op.Rows, 1)
		clear(op.Out.Host)
		fill(op.IDs, func(i int) float64 { return float64(i % topK) })
		fill(op.Weights, func(int) float64 { return 1 })
		fill(op.In.At(0), func(i int) float64 { return [...]float64{1, 0x1p60, -0x1p60, 0}[min(i/hidden, 3)] })
		r.check("sum in the order of k", p)
		r.expectBits(op.Out.At(0), temporary(ops.F32, hidden))
		r.report("1 + 2⁶⁰ - 2⁶⁰")
	}
}
