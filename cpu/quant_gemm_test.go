package cpu

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/shunt/shunt/cpu/internal/kernel"
	"github.com/shunt/shunt/ops"
)

// packing is a way to store weights.
type packing struct {
	name        string
	format      ops.Format
	scales      ops.DType
	band, group int
	zeros       bool
	types       [2]ops.BlockType // of GGML's blocks: a third of the rows, and the rest
	firstColumn int
}

func inBlocks(first, rest ops.BlockType, firstColumn int) packing {
	return packing{name: first.String() + "+" + rest.String(), format: ops.QuantBlocks, types: [2]ops.BlockType{first, rest}, firstColumn: firstColumn}
}

var (
	plain    = packing{name: "bf16"}
	packings = []packing{
		{name: "int8", format: ops.QuantInt8, scales: ops.F16, band: 1, group: 32},
		{name: "int4", format: ops.QuantInt4, scales: ops.F16, band: 1, group: 32},
		{name: "awq", format: ops.QuantInt4, scales: ops.BF16, band: 1, group: 64, zeros: true},
		{name: "fp8", format: ops.QuantFP8, scales: ops.F32, band: 8, group: ops.ScaleBlock},
		{name: "mxfp4", format: ops.QuantMXFP4, scales: ops.U8, band: 1, group: 32},
		{name: "nvfp4", format: ops.QuantNVFP4, scales: ops.U8, band: 1, group: ops.NVFP4Group},
		{name: "mxfp8", format: ops.QuantMXFP8, scales: ops.U8, band: 1, group: 32},
		inBlocks(ops.BlockQ6K, ops.BlockQ4K, 0),
	}
	// cutBlocks have columns that start and end within blocks, and types that differ in their size.
	cutBlocks = []packing{
		inBlocks(ops.BlockQ80, ops.BlockQ5K, 160), inBlocks(ops.BlockQ2K, ops.BlockQ51, 40), inBlocks(ops.BlockMXFP4, ops.BlockBF16, 8),
		inBlocks(ops.BlockF16, ops.BlockIQ4XS, 448),
	}
)

// bytes returns a tensor of random values, each of which has been through fix.
func (b *builder) bytes(dtype ops.DType, shape []int, fix func(uint32) uint32) ops.Tensor {
	t := b.New(dtype, shape...)
	data := make([]byte, min(t.Size(), 4*largeWrite))
	for i := 0; i < len(data); i += dtype.Size() {
		copy(data[i:], ops.Bytes([]uint32{fix(b.rng.Uint32())})[:dtype.Size()])
	}
	for at := 0; at < t.Size() && b.Err == nil; at += len(data) {
		n := min(len(data), t.Size()-at)
		b.Fill(t.View(at, ops.U8, n), data[:n])
	}
	return t
}

// matrix returns random weights, [..., rows, K], that are not repacked.
func (b *builder) matrix(p packing, shape ...int) ops.Matrix {
	if p == plain {
		return ops.Matrix{Tensor: b.random(ops.BF16, shape...)}
	}
	rows, kDim := shape[len(shape)-2], shape[len(shape)-1]
	inSlots := func(rows, cols int) []int { return slices.Concat(shape[:len(shape)-2], []int{rows, cols}) }
	if p.format == ops.QuantBlocks {
		layout := ops.Blocks{FirstColumn: p.firstColumn, Columns: kDim}
		layout.Runs[0], layout.Runs[1] = ops.BlockRun{Type: p.types[0], Rows: rows / 3}, ops.BlockRun{Type: p.types[1], Rows: rows - rows/3}
		if p.types[0] == p.types[1] {
			layout.Runs = [4]ops.BlockRun{{Type: p.types[0], Rows: rows}}
		}
		_, size, _ := layout.Find(rows)
		finite := func(v uint32) uint32 { return v&0x8f | 0x30 } // as the high byte of any scale or float
		return ops.Matrix{Tensor: b.bytes(ops.U8, inSlots(rows, ceilDiv(size, rows)), finite), Format: p.format, Blocks: layout}
	}
	m, blocks := ops.Matrix{Format: p.format, Band: p.band, Group: p.group}, inSlots(ceilDiv(rows, p.band), ceilDiv(kDim, p.group))
	m.Tensor = b.bytes(ops.U8, inSlots(rows, kDim*p.format.Bits()/8), func(v uint32) uint32 {
		if (p.format == ops.QuantFP8 || p.format == ops.QuantMXFP8) && v&0x7f == 0x7f {
			return 0
		}
		return v
	})
	m.Scales = b.bytes(p.scales, blocks, func(v uint32) uint32 {
		scale := float32(int32(v)) * 0x1p-38
		switch p.scales {
		case ops.F16:
			return uint32(ops.ToF16(scale))
		case ops.BF16:
			return uint32(ops.ToBF16(scale))
		case ops.U8:
			return 120 + v%4
		default:
			return math.Float32bits(scale)
		}
	})
	if p.format == ops.QuantNVFP4 {
		m.RowScales = b.bytes(ops.F32, shape[:len(shape)-1], func(v uint32) uint32 { return math.Float32bits(float32(v) * 0x1p-46) })
	}
	if p.zeros {
		m.Zeros = b.bytes(ops.U8, blocks, func(v uint32) uint32 { return v % 17 })
	}
	return m
}

func (b *builder) repacked(m ops.Matrix) ops.Matrix {
	b.record(ops.Repack{Matrix: m})()
	return m
}

// The shared suite must allow for inputs rounded to 8 bits. These inputs lose nothing by that, so the bound is tight.
func TestQuantizedGEMMsOfWholeInputs(t *testing.T) {
	eachSet(t, func(t *testing.T, kernels *kernel.Set) {
		for _, p := range slices.Concat(packings, cutBlocks) {
			newBuilder(t, 2, kernels).multiplyWholeInputs(p, 3, false)
			if kernels.HasMatrix(kernel.BlockK) {
				newBuilder(t, 2, kernels).multiplyWholeInputs(p, kernel.MatrixSide+5, true)
			}
		}
	})
}

func (b *builder) multiplyWholeInputs(p packing, rows int, expanded bool) {
	const kDim, cols = 192, spanCols + 5*kernel.PanelRows + 6
	op := ops.Linear{Rows: b.count(rows), In: b.New(ops.BF16, rows, kDim), Weight: b.matrix(p, cols, kDim), Scale: 1, Out: b.New(ops.F32, rows, cols)}
	in, weights := ops.Elems[ops.BFloat16](op.In.Host), make([]float32, cols*kDim)
	largest, drawn := 127, 127
	if op.Weight.CastsRows() {
		largest, drawn = 448, 16 // FP8 holds these, with a scale of 1
	}
	for i := range in {
		in[i] = ops.ToBF16(float32(b.rng.IntN(2*drawn+1) - drawn))
		if i%8 == 0 { // wherever a block starts
			in[i] = ops.ToBF16(float32(largest))
		}
	}
	for c := range cols {
		row := rowOf(weights, c, kDim)
		op.Weight.Row(row, c)
		kind, _, _ := op.Weight.Blocks.Find(c)
		if expanded && p.format != ops.QuantNVFP4 || kind == ops.BlockF16 { // NVFP4 fits BF16 until the row's scale comes
			for k, weight := range row {
				row[k] = ops.ToBF16(weight).Float32()
			}
		}
	}
	b.repacked(op.Weight)
	b.record(op)()
	for i, got := range f32s(op.Out) {
		var want, size float64
		for k, weight := range rowOf(weights, i%cols, kDim) {
			term := float64(weight) * float64(in[i/cols*kDim+k].Float32())
			want, size = want+term, size+math.Abs(term)
		}
		if !(math.Abs(float64(got)-want) <= 0x1p-21*size) {
			b.Fatalf("%s, %d rows: y[%d, %d] = %v, want %v", p.name, rows, i/cols, i%cols, got, want)
		}
	}
}

func TestNaNInFP8RowsReachesTheOutputs(t *testing.T) {
	eachSet(t, func(t *testing.T, kernels *kernel.Set) {
		const hidden = 160
		b := newBuilder(t, 1, kernels)
		fp8 := packings[slices.IndexFunc(packings, func(p packing) bool { return p.format == ops.QuantFP8 })]
		op := b.experts(fp8, expertsShape{hidden: hidden, width: 32, experts: 1, topK: 1}, 3)
		op.In, op.InScales = b.New(ops.U8, 1, 3, hidden), b.random(ops.F32, 1, 3, ops.ScaleBlocks(hidden))
		op.In.Host[hidden+7], op.In.Host[3*hidden-1] = 0x7f, 0xff
		b.record(op)()
		for i, y := range ops.Elems[ops.BFloat16](op.Out[0].Host) {
			if math.IsNaN(float64(y.Float32())) != (i >= hidden) {
				t.Fatalf("row %d gives %v", i/hidden, y.Float32())
			}
		}
	})
}

func TestRecordRefusesPackingsThatKernelsCannotTake(t *testing.T) {
	b := newBuilder(t, 1, kernel.Supported()[0])
	for want, spoil := range map[string]func(*ops.Matrix){
		"multiples of 32":           func(m *ops.Matrix) { m.Group = 16 },
		"its own scales":            func(m *ops.Matrix) { m.Band = 2 },
		"must be one of [f16 bf16]": func(m *ops.Matrix) { m.Scales.DType = ops.F32 },
		"each block needs one":      func(m *ops.Matrix) { m.Group = 64 },
		"a byte for each scale":     func(m *ops.Matrix) { m.Zeros = b.New(ops.U8, 4, 3) },
	} {
		op := b.linear(packings[0], 1, 64, 4)
		spoil(&op.Weight)
		if _, err := b.Backend.Record(op); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
