package weights

import (
	"cmp"
	"fmt"
	"math"

	"github.com/shunt/shunt/ops"
)

// A layout finds a module's tensors, and returns the function that puts them in the order of an ops.Matrix.
type layout func(*finder) func() (ops.Matrix, error)

// asScales widens powers of two, and leaves other scales as they are.
func asScales(t Tensor) ops.Tensor {
	if t.DType != F8E8M0 {
		return view(t.Data, map[DType]ops.DType{BF16: ops.BF16, F16: ops.F16, F32: ops.F32}[t.DType], t.Shape...)
	}
	scales := Host(ops.F32, t.Shape...)
	for i, exponent := range t.Data {
		setScale(scales, i, float32(math.Ldexp(1, int(exponent)-127)))
	}
	return scales
}

// group returns the channels that share a scale, and the number of such groups in a row.
func (f *finder) group() (size, groups int) {
	size = cmp.Or(f.scheme.Packing.Group, f.Columns)
	return size, ceilDiv(f.Columns, size)
}

// asStored returns the shape that a matrix has in the file of a module that may be Transposed, and upright undoes that.
func (f *finder) asStored(rows, columns int) []int {
	if f.Transposed {
		return []int{columns, rows}
	}
	return []int{rows, columns}
}

func (f *finder) upright(t ops.Tensor) ops.Tensor {
	if f.Transposed {
		return Transpose(t)
	}
	return t
}

func plainLayout(f *finder) func() (ops.Matrix, error) {
	shape := f.asStored(f.Rows, f.Columns)
	if f.Columns == 0 {
		shape = []int{f.Rows}
	}
	dtypes := floats
	if f.Integers {
		dtypes = []DType{I32, I64}
	}
	t := f.need(f.weightSuffix(), dtypes, shape...)
	return func() (ops.Matrix, error) {
		data, err := t.asBF16()
		if err != nil {
			return ops.Matrix{}, err
		}
		return ops.Matrix{Tensor: f.upright(view(data, ops.BF16, shape...))}, nil
	}
}

// deepseekScales is the suffix of the scales in DeepSeek-V4's files.
const deepseekScales = ".scale"

// fp8Layout has a byte for each weight. Its scales multiply, whatever their name says, and are transposed if the weights are.
func fp8Layout(scaleSuffix string) layout {
	return func(f *finder) func() (ops.Matrix, error) {
		band := f.scheme.Packing.Band
		group, groups := f.group()
		values := f.need(f.weightSuffix(), []DType{F8E4M3}, f.asStored(f.Rows, f.Columns)...)
		suffix := f.weightSuffix() + scaleSuffix
		if f.has(deepseekScales) {
			suffix = deepseekScales
		}
		scales := f.need(suffix, []DType{F32, BF16, F16, F8E8M0}, f.asStored(ceilDiv(f.Rows, band), groups)...)
		return func() (ops.Matrix, error) {
			return ops.Matrix{
				Tensor: f.upright(view(values.Data, ops.U8, values.Shape...)), Format: ops.QuantFP8, Band: band, Group: group,
				Scales: f.upright(asScales(scales)),
			}, nil
		}
	}
}

func mxfp4Layout(f *finder) func() (ops.Matrix, error) {
	group, groups := f.wholeGroups()
	return f.mxfp4(f.need("_blocks", []DType{U8}, f.Rows, groups, group/2), f.need("_scales", []DType{U8, F8E8M0}, f.Rows, groups))
}

// deepseekFP4Layout has the same bytes as mxfp4Layout, under other names.
func deepseekFP4Layout(f *finder) func() (ops.Matrix, error) {
	_, groups := f.wholeGroups()
	return f.mxfp4(f.need(".weight", []DType{"I8", U8}, f.Rows, f.Columns/2), f.need(deepseekScales, []DType{F8E8M0, U8}, f.Rows, groups))
}

func (f *finder) mxfp4(values, scales Tensor) func() (ops.Matrix, error) {
	group, groups := f.group()
	return func() (ops.Matrix, error) {
		return ops.Matrix{
			Tensor: view(values.Data, ops.U8, f.Rows, f.Columns/2), Format: ops.QuantMXFP4, Band: 1, Group: group,
			Scales: view(scales.Data, ops.U8, f.Rows, groups),
		}, nil
	}
}

// wholeGroups is group for all formats but FP8, which have no shorter last group.
func (f *finder) wholeGroups() (size, groups int) {
	size, groups = f.group()
	if f.Columns%size != 0 || size%8 != 0 {
		f.err = fmt.Errorf("%s has %d inputs, which groups of %d do not divide", f.Name, f.Columns, size)
	}
	return size, groups
}

// The integer layouts hold eight weights in a word, or four. An order gives, for each of them, its place from the low end.
var (
	words    = []DType{I32}
	awqOrder = []int{0, 4, 1, 5, 2, 6, 3, 7}
)

func naturalOrder(bits int) []int { return []int{0, 1, 2, 3, 4, 5, 6, 7}[:32/bits] }

// unpackColumns turns [n, ceil(rows/len(order))] words, each with so many rows' values, into U8 [rows, n].
func unpackColumns(packed ops.Tensor, rows int, order []int) ops.Tensor {
	n, perWord := packed.Dim(0), len(order)
	bits := 32 / perWord
	out, in := Host(ops.U8, rows, n), ops.Elems[uint32](Transpose(packed).Host)
	for row := range rows {
		dst, shift := out.Host[row*n:][:n], bits*order[row%perWord]
		for i, word := range in[row/perWord*n:][:n] {
			dst[i] = byte(word >> shift & (1<<bits - 1))
		}
	}
	return out
}

// compressedLayout packs unsigned weights along the columns, as ops.Matrix does, and zero points along the rows.
func compressedLayout(f *finder) func() (ops.Matrix, error) {
	packing := f.scheme.Packing
	group, groups := f.wholeGroups()
	bits := packing.Format.Bits()
	rowBytes := f.Columns * bits / 8
	values, scales := f.need(".weight_packed", words, f.Rows, rowBytes/4), f.need(".weight_scale", floats, f.Rows, groups)
	var zeros, groupOf Tensor
	if packing.ActOrder {
		groupOf = f.need(".weight_g_idx", words, f.Columns)
	}
	if packing.Zeros {
		zeros = f.need(".weight_zero_point", words, ceilDiv(f.Rows, 32/bits), groups)
	}
	if f.has(".weight_shape") {
		f.need(".weight_shape", []DType{I32, I64}, 2)
	}
	return func() (ops.Matrix, error) {
		m := ops.Matrix{Tensor: view(values.Data, ops.U8, f.Rows, rowBytes), Format: packing.Format, Band: 1, Group: group, Scales: asScales(scales)}
		if m.Format == ops.QuantInt8 {
			m.Tensor = lessHalfRange(m.Tensor)
		}
		if packing.Zeros {
			m.Zeros = unpackColumns(Transpose(view(zeros.Data, ops.I32, zeros.Shape...)), f.Rows, naturalOrder(bits))
		}
		if packing.ActOrder {
			return sortByGroup(m, groupOf)
		}
		return m, nil
	}
}

// signedBytesLayout is int8 as ops.Matrix has it.
func signedBytesLayout(f *finder) func() (ops.Matrix, error) {
	group, groups := f.wholeGroups()
	values, scales := f.need(".weight", []DType{"I8"}, f.Rows, f.Columns), f.need(".weight_scale", floats, f.Rows, groups)
	return func() (ops.Matrix, error) {
		return ops.Matrix{Tensor: view(values.Data, ops.U8, f.Rows, f.Columns), Format: ops.QuantInt8, Band: 1, Group: group, Scales: asScales(scales)}, nil
	}
}

// awqLayout is transposed, and packs both weights and zero points along the rows.
func awqLayout(f *finder) func() (ops.Matrix, error) {
	group, groups := f.wholeGroups()
	values, zeros := f.need(".qweight", words, f.Columns, ceilDiv(f.Rows, 8)), f.need(".qzeros", words, groups, ceilDiv(f.Rows, 8))
	scales := f.need(".scales", floats, groups, f.Rows)
	return func() (ops.Matrix, error) {
		in, out := ops.Elems[uint32](Transpose(view(values.Data, ops.I32, values.Shape...)).Host), Host(ops.U8, f.Rows, f.Columns/2)
		for row := range f.Rows {
			src, dst, shift := in[row/8*f.Columns:][:f.Columns], out.Host[row*f.Columns/2:][:f.Columns/2], 4*awqOrder[row%8]
			for i := range dst {
				dst[i] = byte(src[2*i]>>shift)&15 | byte(src[2*i+1]>>shift)<<4
			}
		}
		m := ops.Matrix{Tensor: out, Format: ops.QuantInt4, Band: 1, Group: group, Scales: Transpose(asScales(scales))}
		m.Zeros = unpackColumns(view(zeros.Data, ops.I32, zeros.Shape...), f.Rows, awqOrder)
		return m, nil
	}
}
