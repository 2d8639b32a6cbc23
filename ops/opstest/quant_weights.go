package opstest

import (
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

// weights returns a matrix, repacked, that keeps the size of its inputs. An even number of slots is repacked one at a time.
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
		r.check("repacking "+name, r.record(op))
	}
	return m
}

// scaledWeights returns a matrix whose scales lie apart, before it is repacked.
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

// verifyRepack accepts any order, and keeps the published one for the reference.
func (r *rig) verifyRepack(op ops.Repack) {
	for _, t := range op.Matrix.Tensors() {
		b, offset := r.find(*t)
		if b.published == nil {
			b.published = make([]byte, len(b.mirror))
		}
		copy(b.published[offset:], t.Host)
		r.adopt(*t)
	}
}

// beforeRepack returns a matrix as it was before Repack.
func (r *rig) beforeRepack(m ops.Matrix) ops.Matrix {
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
