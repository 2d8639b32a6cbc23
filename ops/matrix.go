package ops

import (
	"math"
	"slices"
)

// Format says how a Matrix stores its weights.
type Format uint8

// The formats. Those of 4 bits hold two weights in a byte, the even channel in its low half.
const (
	// Unquantized is BF16, with no scales.
	Unquantized Format = iota
	// QuantFP8 is e4m3. Scales are F32, and Group is ScaleBlock.
	QuantFP8
	// QuantMXFP4 is e2m1. Scales are U8, each standing for 2^(scale-127), and Group is 32.
	QuantMXFP4
	// QuantInt4 is integers from 0 to 15, less the group's entry of Zeros, or less 8 without those. Scales are F16 or BF16.
	QuantInt4
	// QuantInt8 is signed integers, from -128 to 127. With Zeros, 128 is added and the group's entry taken away. Scales are F16 or BF16.
	QuantInt8
	// QuantBlocks is GGML's blocks, which hold their own scales, as a matrix's Blocks say.
	QuantBlocks
	// QuantNVFP4 is e2m1. Scales are U8, each an e4m3 number, Group is NVFP4Group, and there are RowScales.
	QuantNVFP4
	// QuantMXFP8 is e4m3, with scales and groups as in QuantMXFP4. It multiplies BF16 rows.
	QuantMXFP8
)

// NVFP4Group is the number of channels that share a scale in QuantNVFP4.
const NVFP4Group = 16

// Bits returns the size of a weight, without its scale, in any format but QuantBlocks.
func (f Format) Bits() int {
	return [...]int{Unquantized: 16, QuantFP8: 8, QuantMXFP4: 4, QuantInt4: 4, QuantInt8: 8, QuantNVFP4: 4, QuantMXFP8: 8}[f]
}

// String returns a short name, such as "mxfp4".
func (f Format) String() string {
	return [...]string{
		Unquantized: "bf16", QuantFP8: "fp8", QuantMXFP4: "mxfp4", QuantInt4: "int4", QuantInt8: "int8",
		QuantBlocks: "GGML blocks", QuantNVFP4: "nvfp4", QuantMXFP8: "mxfp8",
	}[f]
}

// Matrix is the weights of a GEMM, [rows, K], or with a first axis for slots.
//
// In a quantised one, a weight is its stored value times the scale of its block: Band rows by Group channels. Its K and its
// Group (but NVFP4's) are multiples of 32, and only FP8 may end in a shorter block. A back end may round a weight, and its scale, to BF16,
// but for NVFP4's. For the integer formats and GGML's blocks it may also round the inputs of each 32 channels to 8 bits of their largest.
// Where rows are FP8, it may round each value times its scale to BF16.
type Matrix struct {
	Tensor // BF16 [..., rows, K] if Unquantized, and otherwise U8 [..., rows, K * Bits / 8]
	Format Format

	Band, Group int    // Band is 1 but in FP8, where it divides 128, and the half of a matrix of gates and ups
	Scales      Tensor // [..., ceil(rows/Band), ceil(K/Group)]
	Zeros       Tensor // U8, shaped as Scales; optional
	RowScales   Tensor // F32 [..., rows]: a second factor of each row's weights, in NVFP4 alone
	Order       Tensor // I32 [..., K]: the input channel that each column multiplies, for GPTQ's act-order; optional in the integer formats

	WeightOnly bool // an FP8 matrix multiplies BF16 rows as they are

	// Blocks takes the place of those in QuantBlocks. The tensor's last axis is then the bytes of a mean row, rounded up.
	Blocks Blocks
}

// CastsRows reports whether the matrix multiplies FP8 rows. BF16 ones are first cast, each ScaleBlock channels as by ToFP8
// without powerOfTwo.
func (m Matrix) CastsRows() bool { return m.Format == QuantFP8 && !m.WeightOnly }

// Rows returns the number of outputs.
func (m Matrix) Rows() int { return m.Dim(-2) }

// K returns the number of inputs.
func (m Matrix) K() int {
	if m.Format == QuantBlocks {
		return m.Blocks.Columns
	}
	return m.Dim(-1) * m.DType.Size() * 8 / m.Format.Bits()
}

// At returns the matrix in one slot.
func (m Matrix) At(slot int) Matrix {
	for _, t := range m.Tensors() {
		*t = t.At(slot)
	}
	return m
}

// Tensors returns those that the matrix has.
func (m *Matrix) Tensors() []*Tensor {
	return slices.DeleteFunc([]*Tensor{&m.Tensor, &m.Scales, &m.Zeros, &m.RowScales, &m.Order}, func(t *Tensor) bool { return !t.Present() })
}

// Row fills dst, which has K elements, with one row of a matrix that is in host memory, has no slots, and is not repacked.
func (m Matrix) Row(dst []float32, row int) {
	if m.Format == QuantBlocks {
		copy(dst, m.Blocks.row(m.Host, row))
		return
	}
	values := m.Tensor.At(row).Host
	if m.Format == Unquantized {
		for i, b := range Elems[BFloat16](values) {
			dst[i] = b.Float32()
		}
		return
	}
	for first := 0; first < len(dst); first += m.Group {
		scale, zero := m.block(row/m.Band*m.Scales.Dim(1) + first/m.Group)
		if m.RowScales.Present() {
			scale *= Elems[float32](m.RowScales.Host)[row]
		}
		for i := first; i < min(first+m.Group, len(dst)); i++ {
			dst[m.channel(i)] = (m.Format.value(values, i) - zero) * scale
		}
	}
}

func (m Matrix) channel(column int) int {
	if m.Order.Present() {
		return int(Elems[int32](m.Order.Host)[column])
	}
	return column
}

func (m Matrix) block(i int) (scale, zero float32) {
	switch m.Scales.DType {
	case U8:
		scale = float32(math.Ldexp(1, int(m.Scales.Host[i])-127))
		if m.Format == QuantNVFP4 {
			scale = FP8(m.Scales.Host[i]).Float32()
		}
	case F16:
		scale = Elems[Float16](m.Scales.Host)[i].Float32()
	case BF16:
		scale = Elems[BFloat16](m.Scales.Host)[i].Float32()
	default:
		scale = Elems[float32](m.Scales.Host)[i]
	}
	switch {
	case m.Zeros.Present() && m.Format == QuantInt8:
		zero = float32(m.Zeros.Host[i]) - 128
	case m.Zeros.Present():
		zero = float32(m.Zeros.Host[i])
	case m.Format == QuantInt4:
		zero = 8
	}
	return scale, zero
}

var e2m1 = [16]float32{0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6}

// value returns what is stored for channel i of a quantised row.
func (f Format) value(row []byte, i int) float32 {
	switch f {
	case QuantFP8, QuantMXFP8:
		return FP8(row[i]).Float32()
	case QuantInt8:
		return float32(int8(row[i]))
	}
	half := row[i/2] >> (i % 2 * 4) & 15
	if f == QuantMXFP4 || f == QuantNVFP4 {
		return e2m1[half]
	}
	return float32(half)
}

// Repack rewrites a quantised matrix, in place, from the order that Matrix describes to the one that the back end reads
// fastest; PanelRows gives the CPU's. It must run once whenever a matrix, or one slot of it, has been filled.
type Repack struct{ Matrix Matrix }

func (Repack) op() {}
