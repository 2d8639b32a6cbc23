package opstest

import (
	"fmt"
	"math"
	"slices"

	"github.com/shunt/shunt/ops"
)

// packing says how weights are stored. The zero value is BF16.
type packing struct {
	format      ops.Format
	band, group int
	scales      ops.DType
	zeros       bool
	powers      bool // the scales are powers of two, so that no rounding of a weight can excuse an error
	weightOnly  bool
	ordered     bool // the matrix has an Order
	types       []ops.BlockType
	firstColumn int
}

func fp8(band int, powers bool) packing {
	return packing{format: ops.QuantFP8, band: band, group: ops.ScaleBlock, scales: ops.F32, powers: powers}
}

func weightOnlyFP8(band int, powers bool) packing {
	p := fp8(band, powers)
	p.weightOnly = true
	return p
}

func int4s(group int, scales ops.DType, zeros bool) packing {
	return packing{format: ops.QuantInt4, band: 1, group: group, scales: scales, zeros: zeros}
}

func actOrder(group int, zeros bool) packing {
	p := int4s(group, ops.F16, zeros)
	p.ordered = true
	return p
}

func int8s(group int) packing {
	return packing{format: ops.QuantInt8, band: 1, group: group, scales: ops.F16}
}

func asymmetricInt8s(group int, ordered bool) packing {
	p := int8s(group)
	p.zeros, p.ordered = true, ordered
	return p
}

var (
	mxfp4 = packing{format: ops.QuantMXFP4, band: 1, group: 32, scales: ops.U8}
	mxfp8 = packing{format: ops.QuantMXFP8, band: 1, group: 32, scales: ops.U8}
	nvfp4 = packing{format: ops.QuantNVFP4, band: 1, group: ops.NVFP4Group, scales: ops.U8}
)

func isInteger(f ops.Format) bool { return f == ops.QuantInt4 || f == ops.QuantInt8 }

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

func quantName(x extras, rest string) string {
	if x.format == ops.QuantBlocks {
		return "Quantised/blocks/" + rest
	}
	return fmt.Sprintf("Quantised/%v%s/%s", x.format, when(x.ordered, "-ordered"), rest)
}

func quantCases() []testCase {
	cases := []testCase{{"Quantised/Random", testRandomBits}}
	for i, s := range slices.Concat(quantLinearShapes, blockLinearShapes) {
		cases = append(cases, forMaxima(quantName(s.extras, s.String()), quantMaxima[i%3], func(r *rig, most int) {
			testLinear(r, s, most, replays(most))
		})...)
	}
	for i, s := range slices.Concat(quantExpertsShapes, blockExpertsShapes) {
		cases = append(cases, forMaxima(quantName(s.extras, "Experts/"+s.String()), quantMaxima[i%3], func(r *rig, most int) {
			testExperts(r, most, s)
		})...)
	}
	cases = append(cases, forMaxima(quantName(manyExperts.extras, "Experts/"+manyExperts.String()), []int{32, largest}, func(r *rig, most int) {
		testExperts(r, most, manyExperts)
	})...)
	cases = append(cases, forMaxima(quantName(longAWQExperts.extras, "Experts/"+longAWQExperts.String()), []int{16}, func(r *rig, most int) {
		testExperts(r, most, longAWQExperts)
	})...)
	cases = append(cases, forMaxima(quantName(tallExperts.extras, "Experts/"+tallExperts.String()), []int{largest}, func(r *rig, most int) {
		testExperts(r, most, tallExperts)
	})...)
	cases = append(cases, forMaxima(quantName(asymmetricLinear.extras, asymmetricLinear.String()), quantMaxima[1], func(r *rig, most int) {
		testLinear(r, asymmetricLinear, most, replays(most))
	})...)
	cases = append(cases, forMaxima(quantName(asymmetricExperts.extras, "Experts/"+asymmetricExperts.String()), quantMaxima[2], func(r *rig, most int) {
		testExperts(r, most, asymmetricExperts)
	})...)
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

// weights returns a matrix, arranged, that keeps the size of its inputs. An even number of slots is arranged one at a time.
func (r *rig) weights(name string, p packing, shape ...int) ops.Matrix {
	var m ops.Matrix
	switch p.format {
	case ops.Unquantized:
		return ops.Matrix{Tensor: r.matrix(name, shape...)}
	case ops.QuantBlocks:
		m = r.blockWeights(name, p, shape...)
	default:
		m = r.scaledWeights(name, p, shape...)
	}
	list := []ops.Op{ops.Repack{Matrix: m}}
	if len(shape) > 2 && shape[0]%2 == 0 {
		list = nil
		for _, slot := range r.Perm(shape[0]) {
			list = append(list, ops.Repack{Matrix: m.At(slot)})
		}
	}
	for _, op := range list {
		r.check("arranging "+name, r.record(op))
	}
	return m
}

// scaledWeights returns a matrix whose scales lie apart, before it is arranged.
func (r *rig) scaledWeights(name string, p packing, shape ...int) ops.Matrix {
	slots, rows, k := shape[:len(shape)-2], shape[len(shape)-2], shape[len(shape)-1]
	blocks := slices.Concat(slots, []int{(rows + p.band - 1) / p.band, (k + p.group - 1) / p.group})
	m := ops.Matrix{
		Tensor:     r.alloc(name, ops.U8, slices.Concat(slots, []int{rows, k * p.format.Bits() / 8})...),
		WeightOnly: p.weightOnly, Format: p.format, Band: p.band, Group: p.group, Scales: r.alloc(name+"'s Scales", p.scales, blocks...),
	}
	if p.zeros {
		m.Zeros = r.alloc(name+"'s Zeros", ops.U8, blocks...)
	}
	r.pack(m, p.powers)
	if p.format == ops.QuantNVFP4 {
		m.RowScales = r.alloc(name+"'s RowScales", ops.F32, shape[:len(shape)-1]...)
		r.scaleNVFP4(m)
	}
	if p.ordered {
		m.Order = r.alloc(name+"'s Order", ops.I32, slices.Concat(slots, []int{k})...)
		for order := range slices.Chunk(ints(m.Order), k) {
			for column, channel := range r.Perm(k) {
				order[column] = int32(channel)
			}
		}
	}
	return m
}

// scaleNVFP4 gives each row scales within 16 of e4m3's codes, of either sign, and a factor that makes up for their size.
// Row 0 has the lowest, zero and the subnormals, and row 1 the highest.
func (r *rig) scaleNVFP4(m ops.Matrix) {
	const spread, highest = 16, 0x7e
	for i := range m.RowScales.Len() {
		least := [...]int{0, highest + 1 - spread, r.IntN(highest + 2 - spread)}[min(i%m.Rows(), 2)]
		scales := row(m.Scales.Host, i, m.Scales.Dim(-1))
		for j := range scales {
			scales[j] = byte(least + r.IntN(spread) | r.IntN(4)/3<<7)
		}
		typical := 3 * float64(ops.FP8(least+spread/2).Float32())
		set(m.RowScales, i, math.Exp2(2*r.Float64()-1)/typical/math.Sqrt(float64(m.K())))
	}
}

// pack fills a quantised matrix. Neighbouring scales differ up to fourfold, and in the integer formats in their signs.
// A quarter of FP8's blocks are all subnormal.
func (r *rig) pack(m ops.Matrix, powers bool) {
	// The root mean squares of the stored values.
	typical := [...]float64{
		ops.QuantFP8: 256, ops.QuantMXFP4: 3, ops.QuantInt4: 5, ops.QuantInt8: 73, ops.QuantNVFP4: 3, ops.QuantMXFP8: 256,
	}[m.Format]
	e4m3 := m.Format == ops.QuantFP8 || m.Format == ops.QuantMXFP8
	subnormal := make([]bool, m.Scales.Len())
	for i := range subnormal {
		scale := math.Exp2(2*r.Float64()-1) / typical / math.Sqrt(float64(m.K()))
		if r.IntN(4) == 0 && e4m3 {
			scale, subnormal[i] = scale*0x1p15, true
		} else if r.IntN(4) == 0 && isInteger(m.Format) {
			scale = -scale
		}
		exponent := math.Round(math.Log2(scale))
		switch {
		case m.Scales.DType == ops.U8: // scaleNVFP4 replaces that format's
			m.Scales.Host[i] = byte(127 + exponent)
		case powers:
			set(m.Scales, i, math.Exp2(exponent))
		default:
			set(m.Scales, i, scale)
		}
		if m.Zeros.Present() && m.Format == ops.QuantInt8 {
			m.Zeros.Host[i] = byte(r.IntN(256))
		} else if m.Zeros.Present() {
			m.Zeros.Host[i] = byte(r.IntN(17)) // GPTQ stores one less, in four bits
		}
	}
	seed, rows, width := r.Uint64(), m.Rows(), m.Dim(-1)
	for i := range m.Size() / width {
		blocks := row(subnormal, i/rows*m.Scales.Dim(-2)+i%rows/m.Band, m.Scales.Dim(-1))
		for j := range width {
			n := uint64(i*width + j)
			b := byte(ops.Hash(seed, n))
			switch {
			case e4m3 && blocks[j/m.Group]:
				b &= 0x87
			case e4m3:
				b = byte(ops.RoundFP8(256 * ops.Noise(seed, n)))
			}
			m.Host[n] = b
		}
	}
}

// verifyArrange accepts any order, and keeps the published one for the reference.
func (r *rig) verifyArrange(op ops.Repack) {
	for _, t := range op.Matrix.Tensors() {
		b, offset := r.find(*t)
		if b.published == nil {
			b.published = make([]byte, len(b.mirror))
		}
		copy(b.published[offset:], t.Host)
		r.adopt(*t)
	}
}

// unarranged returns a matrix as it was before Repack.
func (r *rig) unarranged(m ops.Matrix) ops.Matrix {
	for _, t := range m.Tensors() {
		if b, offset := r.find(*t); b.published != nil {
			t.Host = b.published[offset:][:t.Size()]
		}
	}
	return m
}

// cast rounds a BF16 row to FP8, with its scales.
func cast(to, scales, from ops.Tensor, powerOfTwo bool) {
	for i := range scales.Len() {
		lo, hi := i*ops.ScaleBlock, min((i+1)*ops.ScaleBlock, from.Len())
		floats(scales)[i] = ops.ToFP8(ops.Elems[ops.FP8](to.Host)[lo:hi], ops.Elems[ops.BFloat16](from.Host)[lo:hi], powerOfTwo)
	}
}
