package opstest

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/shunt/shunt/ops"
)

// blocks returns the packing of a matrix whose rows are shared equally by some of GGML's types.
func blocks(types ...ops.BlockType) packing { return packing{format: ops.QuantBlocks, types: types} }

// from returns the packing of a rank's columns, which may start within a block.
func (p packing) from(firstColumn int) packing {
	p.firstColumn = firstColumn
	return p
}

func (p packing) blocksName() string {
	var name strings.Builder
	for _, t := range p.types {
		fmt.Fprint(&name, "_", t)
	}
	return name.String() + when(p.firstColumn > 0, fmt.Sprint("_from=", p.firstColumn))
}

// blockLinearShapes have every type, rows that start at odd bytes, and runs that end within a tile.
var blockLinearShapes = []linearShape{
	{ops.Store, ops.F32, 37, 2816, true, 1, extras{packing: blocks(ops.BlockQ6K)}},
	{ops.Store, ops.BF16, 264, 512, true, 0.75, extras{packing: blocks(ops.BlockQ4K, ops.BlockQ4K, ops.BlockQ6K)}},
	{ops.SwiGLU, ops.BF16, 144, 768, true, 1.5, extras{packing: blocks(ops.BlockQ2K, ops.BlockQ3K)}},
	{ops.Accumulate, ops.F32, 72, 5120, false, 0.22, extras{packing: blocks(ops.BlockQ5K, ops.BlockIQ4XS), gate: true}},
	{ops.Accumulate, ops.F32, 75, 352, true, 1, extras{packing: blocks(ops.BlockMXFP4, ops.BlockQ40, ops.BlockBF16, ops.BlockQ41)}},
	{ops.Store, ops.BF16, 139, 96, false, 1, extras{packing: blocks(ops.BlockQ50, ops.BlockQ51, ops.BlockIQ4NL, ops.BlockQ80)}},
	{ops.SwiGLU, ops.BF16, 74, 256, false, 1, extras{packing: blocks(ops.BlockQ6K, ops.BlockBF16)}},
	{ops.Accumulate, ops.F32, 40, 384, false, 1, extras{packing: blocks(ops.BlockQ4K).from(448)}},
	{ops.Accumulate, ops.F32, 40, 136, true, 1, extras{packing: blocks(ops.BlockQ80).from(56)}},
	{ops.Store, ops.BF16, 17000, 32, false, 1, extras{packing: blocks(ops.BlockQ80)}}, // enough tiles for a GPU's widest
}

var blockExpertsShapes = []expertsShape{
	{2880, 32, 3, 3, 2, 1, extras{packing: blocks(ops.BlockMXFP4), biases: true, limit: 7}},
	{160, 96, 4, 12, 3, 3, extras{packing: blocks(ops.BlockQ80, ops.BlockQ50), biases: true}},
	{512, 256, 4, 4, 2, 1, extras{packing: blocks(ops.BlockQ4K)}},
	{256, 256, 3, 6, 2, 2, extras{packing: blocks(ops.BlockQ3K, ops.BlockQ6K)}},
}

// blockWeights returns a matrix in GGML's blocks, before it is repacked.
func (r *rig) blockWeights(name string, p packing, shape ...int) ops.Matrix {
	slots, rows, k := shape[:len(shape)-2], shape[len(shape)-2], shape[len(shape)-1]
	m := ops.Matrix{Format: ops.QuantBlocks, Blocks: ops.Blocks{FirstColumn: p.firstColumn, Columns: k}}
	for i, t := range p.types {
		m.Blocks.Runs[i] = ops.BlockRun{Type: t, Rows: (i+1)*rows/len(p.types) - i*rows/len(p.types)}
	}
	_, size, _ := m.Blocks.Find(rows)
	m.Tensor = r.alloc(name, ops.U8, slices.Concat(slots, []int{rows, (size + rows - 1) / rows})...)
	for slot := range slices.Chunk(m.Host, rows*m.Dim(-1)) {
		for row := range rows {
			t, offset, size := m.Blocks.Find(row)
			for block := range slices.Chunk(slot[offset:][:size], t.Size(t.Weights())) {
				r.fillBlock(block, t, math.Exp2(2*r.Float64()-1)/math.Sqrt(float64(k)))
			}
		}
	}
	return m
}

// blockScales has the places of each type's F16 scales: that of its codes, and any of its minimums or offsets.
var blockScales = map[ops.BlockType][]int{
	ops.BlockQ40: {0}, ops.BlockQ41: {0, 2}, ops.BlockQ50: {0}, ops.BlockQ51: {0, 2}, ops.BlockQ80: {0}, ops.BlockIQ4NL: {0},
	ops.BlockQ2K: {80, 82}, ops.BlockQ3K: {108}, ops.BlockQ4K: {0, 2}, ops.BlockQ5K: {0, 2}, ops.BlockQ6K: {208}, ops.BlockIQ4XS: {0},
}

// fillBlock draws a block's bytes, and gives it the scales, of either sign, that make its weights about so large.
func (r *rig) fillBlock(block []byte, t ops.BlockType, size float64) {
	for i := range block {
		block[i] = byte(r.Uint32())
	}
	switch t {
	case ops.BlockBF16:
		copy(block, ops.Bytes([]ops.BFloat16{ops.ToBF16(float32(size * r.NormFloat64()))}))
		return
	case ops.BlockMXFP4:
		block[0] = byte(127 + math.Round(math.Log2(size/3)))
		return
	}
	scales := [...]float64{float64(1 - 2*r.IntN(2)), 5 * r.NormFloat64()}
	setScales := func(factor float64) {
		for i, at := range blockScales[t] {
			copy(block[at:], ops.Bytes([]ops.Float16{ops.ToF16(float32(factor * scales[i]))}))
		}
	}
	setScales(1)
	weights, squares := make([]float32, t.Weights()), 0.0
	t.Decode(weights, block)
	for _, w := range weights {
		squares += float64(w * w)
	}
	setScales(size / math.Sqrt(squares/float64(len(weights))))
}
