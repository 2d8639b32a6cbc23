package opstest

import (
	"fmt"
	"slices"

	"github.com/shunt/shunt/ops"
)

// extras is what a GEMM has beyond BF16 weights.
type extras struct {
	packing
	gate            bool    // of a Linear
	biases, fp8Rows bool    // of Experts
	limit           float32 // of a SwiGLU
	clampOnly       bool

	activation ops.Activation
	cap        float32 // of a Linear

	// castsOnly, for Experts, leaves one matrix that casts its rows: "up" or "down". With both, the bounds on the second
	// cast are too wide to show a fault in either.
	castsOnly string
}

func (x extras) String() string {
	return when(x.format == ops.QuantFP8, fmt.Sprint("_band=", x.band)+when(x.powers, "_powers")+when(x.weightOnly, "_weightonly")) +
		when(isInteger(x.format), fmt.Sprintf("_group=%d_%v", x.group, x.scales)) + when(x.zeros, "_zeros") +
		x.blocksName() +
		when(x.gate, "_gate") + when(x.biases, "_biases") + when(x.fp8Rows, "_fp8rows") + when(x.limit != 0, "_limit") +
		when(x.clampOnly, "_clamp") + when(x.activation == ops.GELU, "_gelu") + when(x.activation == ops.SquaredReLU, "_relu2") +
		when(x.activation == ops.UngatedSiLU, "_silu") + when(x.cap != 0, "_cap") + when(x.castsOnly != "", "_casts="+x.castsOnly)
}

// quantMaxima has a few, some and many rows in each set. Shapes take turns, so that each format meets every count.
var quantMaxima = [][]int{{1, 16, 64}, {2, 17, 130}, {8, 33, largest}}

var quantLinearShapes = []linearShape{
	{ops.Store, ops.F32, 37, 10944, false, 1, extras{packing: fp8(128, true)}},
	{ops.Store, ops.BF16, 264, 96, true, 0.75, extras{packing: fp8(32, false)}},
	{ops.Accumulate, ops.F32, 136, 416, false, 0.22, extras{packing: fp8(1, true), gate: true}},
	{ops.Accumulate, ops.F32, 328, 256, true, 1, extras{packing: fp8(128, false)}},
	{ops.SwiGLU, ops.BF16, 192, 160, true, 1.5, extras{packing: fp8(32, true)}},
	{ops.SwiGLU, ops.BF16, 256, 256, false, 1, extras{packing: fp8(128, false)}},

	{ops.Store, ops.F32, 37, 2880, true, 1, extras{packing: mxfp4}},
	{ops.Accumulate, ops.F32, 264, 32, true, 0.22, extras{packing: mxfp4, gate: true}},
	{ops.SwiGLU, ops.BF16, 144, 352, false, 1, extras{packing: mxfp4}},

	{ops.Store, ops.F32, 37, 2880, false, 1, extras{packing: int4s(64, ops.F16, true)}},
	{ops.Store, ops.BF16, 264, 96, true, 0.75, extras{packing: int4s(32, ops.BF16, false)}},
	{ops.Accumulate, ops.F32, 136, 384, false, 0.22, extras{packing: int4s(128, ops.BF16, true), gate: true}},
	{ops.Accumulate, ops.F32, 328, 32, true, 1, extras{packing: int4s(32, ops.F16, true)}},
	{ops.SwiGLU, ops.BF16, 144, 96, true, 1.5, extras{packing: int4s(96, ops.F16, false)}},
	{ops.SwiGLU, ops.BF16, 256, 256, false, 1, extras{packing: int4s(128, ops.F16, false)}},

	{ops.Store, ops.F32, 37, 2880, true, 1, extras{packing: int8s(32)}},
	{ops.Accumulate, ops.F32, 264, 192, true, 0.22, extras{packing: int8s(64), gate: true}},
	{ops.SwiGLU, ops.BF16, 144, 256, false, 1, extras{packing: int8s(128)}},

	{ops.Store, ops.F32, 17003, 32, false, 1, extras{packing: int8s(32)}}, // more tiles than a GPU has multiprocessors
	{ops.Accumulate, ops.F32, 136, 1032, true, 0.22, extras{gate: true}},

	{ops.Accumulate, ops.F32, 72, 5248, true, 1, extras{packing: int4s(128, ops.F16, true)}},
	{ops.Store, ops.BF16, 17000, 64, false, 1, extras{packing: int4s(32, ops.BF16, false)}},
	{ops.SwiGLU, ops.BF16, 80, 2880, true, 1, extras{packing: mxfp4}},
	{ops.Store, ops.F32, 40, 1536, false, 1, extras{packing: int4s(512, ops.F16, true)}},
	{ops.SwiGLU, ops.BF16, 72, 192, false, 1, extras{packing: int4s(64, ops.F16, true)}},

	{ops.SwiGLU, ops.BF16, 192, 160, true, 1.5, extras{packing: weightOnlyFP8(32, true)}},
	{ops.Store, ops.F32, 37, 10944, false, 1, extras{packing: weightOnlyFP8(128, true)}},
	{ops.Store, ops.BF16, 264, 96, true, 0.75, extras{packing: weightOnlyFP8(32, false)}},
	{ops.Accumulate, ops.F32, 136, 416, false, 0.22, extras{packing: weightOnlyFP8(1, true), gate: true}},

	{ops.Store, ops.F32, 37, 2880, true, 1, extras{packing: nvfp4}},
	{ops.Accumulate, ops.F32, 136, 1056, true, 0.22, extras{packing: nvfp4, gate: true}},
	{ops.SwiGLU, ops.BF16, 144, 352, true, 1.5, extras{packing: nvfp4}},
	{ops.SwiGLU, ops.BF16, 72, 96, false, 1, extras{packing: nvfp4}},
	{ops.Store, ops.BF16, 37, 1056, true, 0.75, extras{packing: mxfp8}},
	{ops.SwiGLU, ops.BF16, 144, 352, false, 1, extras{packing: mxfp8}},
	{ops.Store, ops.F32, 37, 1152, true, 1, extras{packing: actOrder(128, true)}},
	{ops.SwiGLU, ops.BF16, 144, 192, false, 1, extras{packing: actOrder(32, false)}},
	{ops.Store, ops.BF16, 72, 160, true, 1, extras{packing: packing{format: ops.QuantInt8, band: 1, group: 160, scales: ops.BF16}}},
	{ops.SwiGLU, ops.BF16, 72, 96, false, 1, extras{packing: packing{format: ops.QuantInt8, band: 1, group: 32, scales: ops.BF16}}},
	{ops.Store, ops.F32, 40, 160, false, 1, extras{packing: actOrder(160, true)}},
}

var quantExpertsShapes = []expertsShape{
	{2880, 32, 3, 3, 2, 1, extras{packing: fp8(32, false)}},
	{160, 96, 4, 12, 3, 3, extras{packing: fp8(1, false), fp8Rows: true, biases: true}},
	{256, 128, 4, 4, 2, 1, extras{packing: fp8(128, false)}},
	{384, 256, 3, 6, 2, 2, extras{packing: fp8(128, true), fp8Rows: true}},
	{96, 160, 4, 12, 3, 3, extras{packing: fp8(32, true), biases: true, limit: 1.5}},
	{32, 32, 32, 32, 4, 1, extras{packing: fp8(1, false)}},

	{2880, 32, 3, 3, 2, 1, extras{packing: mxfp4, biases: true, limit: 7}},
	{160, 96, 4, 12, 3, 3, extras{packing: mxfp4, biases: true, limit: 1.5}},
	{256, 128, 4, 4, 2, 1, extras{packing: mxfp4}},

	{32, 1440, 3, 3, 1, 1, extras{packing: int4s(32, ops.BF16, false)}},
	{192, 64, 4, 12, 3, 3, extras{packing: int4s(64, ops.BF16, true), biases: true, limit: 1.5}},
	{256, 128, 4, 4, 2, 1, extras{packing: int4s(128, ops.F16, true)}},

	{256, 128, 4, 4, 2, 1, extras{packing: int8s(128)}},
	{160, 96, 4, 12, 3, 3, extras{packing: int8s(32), biases: true}},
	{64, 64, 8, 8, 2, 1, extras{packing: int8s(64), limit: 1.5}},
	{64, 64, 8, 8, 2, 1, extras{packing: mxfp4, limit: 1.5, clampOnly: true}},

	{136, 72, 4, 12, 3, 3, extras{biases: true, limit: 1.5}},
	{256, 128, 4, 4, 2, 1, extras{biases: true, limit: 7}},

	{160, 96, 4, 12, 3, 3, extras{packing: weightOnlyFP8(1, false), biases: true}},
	{256, 128, 4, 4, 2, 1, extras{packing: weightOnlyFP8(128, true)}},
	{256, 160, 4, 4, 2, 1, extras{packing: fp8(32, true), castsOnly: "down"}},
	{256, 128, 4, 4, 2, 1, extras{packing: fp8(128, false), castsOnly: "up"}},
	{256, 128, 4, 4, 2, 1, extras{packing: fp8(128, true), castsOnly: "down"}},

	{256, 128, 4, 4, 2, 1, extras{packing: nvfp4}},
	{2880, 32, 3, 3, 2, 1, extras{packing: nvfp4}},
	{160, 96, 4, 12, 3, 3, extras{packing: nvfp4, biases: true, limit: 1.5}},
	{256, 128, 4, 4, 2, 1, extras{packing: actOrder(64, true)}},
	{160, 96, 4, 12, 3, 3, extras{packing: mxfp8, biases: true}},
	{96, 160, 4, 12, 3, 3, extras{packing: actOrder(32, false), biases: true}},
}

// chainedExperts have whole ranks to themselves, so a back end may fuse them with their neighbours.
var chainedExperts = []expertsShape{
	{160, 96, 6, 6, 2, 1, extras{packing: fp8(32, false)}},
	{160, 96, 6, 6, 2, 1, extras{packing: mxfp4, biases: true, limit: 1.5}},
	{128, 64, 6, 6, 2, 1, extras{packing: int4s(64, ops.F16, true)}},
	{128, 64, 6, 6, 2, 1, extras{packing: int8s(32)}},
	{160, 96, 6, 6, 2, 1, extras{packing: nvfp4}},
	{128, 64, 6, 6, 2, 1, extras{packing: actOrder(32, true)}},
	{160, 96, 6, 6, 2, 1, extras{packing: blocks(ops.BlockQ41, ops.BlockIQ4NL)}},
}

// manyExperts has enough tiles to fill a GPU with its widest.
var manyExperts = expertsShape{544, 288, 48, 48, 8, 1, extras{packing: fp8(32, false), biases: true}}

// longAWQExperts has zero points, and more channels than a GPU's widest tiles hold in shared memory at once.
var longAWQExperts = expertsShape{1280, 128, 3, 3, 1, 1, extras{packing: int4s(128, ops.F16, true)}}

// tallExperts have about 225 rows each at the most tokens, which fill a GPU's tallest tiles.
var tallExperts = expertsShape{352, 96, 4, 4, 3, 1, extras{packing: mxfp4, biases: true, limit: 1.5}}

// These have 8 bits with zero points, and groups shorter and no shorter than a GPU's stage.
var (
	asymmetricLinear  = linearShape{ops.SwiGLU, ops.BF16, 72, 192, true, 1, extras{packing: asymmetricInt8s(32, false)}}
	asymmetricExperts = expertsShape{256, 128, 4, 4, 2, 1, extras{packing: asymmetricInt8s(128, true)}}
)

// shortLinear is so short that a GPU finds the rows of its output in the midst of its multiplications.
var shortLinear = linearShape{ops.Accumulate, ops.F32, 64, 64, false, 1, extras{packing: int8s(32)}}

func quantName(x extras, rest string) string {
	if x.format == ops.QuantBlocks {
		return "Quantised/blocks/" + rest
	}
	return fmt.Sprintf("Quantised/%v%s/%s", x.format, when(x.ordered, "-ordered"), rest)
}

func quantCases() []testCase {
	cases := []testCase{{"Quantised/Random", testRandomBits}}
	linear := func(s linearShape, maxima ...int) {
		cases = append(cases, forMaxima(quantName(s.extras, s.String()), maxima, func(r *rig, most int) { testLinear(r, s, most, replays(most)) })...)
	}
	experts := func(s expertsShape, maxima ...int) {
		cases = append(cases, forMaxima(quantName(s.extras, "Experts/"+s.String()), maxima, func(r *rig, most int) { testExperts(r, most, s) })...)
	}
	for i, s := range slices.Concat(quantLinearShapes, blockLinearShapes) {
		linear(s, quantMaxima[i%3]...)
	}
	for i, s := range slices.Concat(quantExpertsShapes, blockExpertsShapes) {
		experts(s, quantMaxima[i%3]...)
	}
	experts(manyExperts, 32, largest)
	experts(longAWQExperts, 16)
	experts(tallExperts, largest)
	linear(asymmetricLinear, quantMaxima[1]...)
	experts(asymmetricExperts, quantMaxima[2]...)
	linear(shortLinear, 8)
	for _, s := range chainedExperts {
		cases = append(cases, forMaxima(quantName(s.extras, "Chain"), []int{1, 8}, func(r *rig, most int) {
			r.sharedChain(most, s).test(r)
			r.moeChain(most, s).test(r)
		})...)
	}
	return cases
}

// sharedChain is a gated shared expert.
func (r *rig) sharedChain(most int, s expertsShape) *chain {
	c, x := r.newChain(most, s.hidden), extras{packing: s.packing}
	norm, up := c.project(r, "gate and up", linearShape{mode: ops.SwiGLU, out: ops.BF16, n: 2 * s.width, scale: 1, extras: x})
	gate := r.linear("gate's ", linearShape{out: ops.F32, n: 1, k: s.hidden, scale: 1}, c.rows, norm.Out)
	c.add(gate, gate.Out)
	down := ops.Linear{
		Rows: c.rows, In: up.Out, Weight: r.weights("down's Weight", s.packing, s.hidden, s.width), Gate: gate.Out,
		Scale: 1, Mode: ops.Accumulate, Out: c.residual, Scratch: up.Scratch,
	}
	c.add(down)
	return c
}

func testRandomBits(r *rig) {
	r.check("once", r.record(
		ops.Random{Seed: 3, Mean: 1e-4, Deviation: 1e-4, Out: r.alloc("Out", ops.F16, 1003)},
		ops.Random{Seed: 1<<63 + 4, Mask: 0xff, Out: r.alloc("Out", ops.U8, 37, 2881)},
		ops.Random{Seed: 5, Set: 0x78, Mask: 0x83, Out: r.alloc("Out", ops.U8, 3)}))
}
