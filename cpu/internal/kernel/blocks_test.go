package kernel

import (
	"math"
	"slices"
	"testing"

	"github.com/shunt/shunt/ops"
)

func eachBlockType(t *testing.T, test func(t *testing.T, s *Set, random source, kind ops.BlockType)) {
	eachSet(t, func(t *testing.T, s *Set, random source) {
		for _, kind := range ops.BlockTypes() {
			if kind.Weights() > 1 {
				test(t, s, random, kind)
			}
		}
	})
}

// blocks returns count panels with a gap between them, and their weights, [count * PanelRows, K]. Every bit is random but for
// the exponents of scales, and for the first row, whose codes are as large as any can be.
func (s source) blocks(kind ops.BlockType, count, kDim int) (*Panels, []float32) {
	size, blockSize := PanelRows*kind.Size(kDim), kind.Size(kind.Weights())
	p := &Panels{Format: ops.QuantBlocks, Type: kind, K: kDim, Count: count, Stride: size + lineBytes}
	p.Values = make([]byte, count*p.Stride)
	weights := make([]float32, count*PanelRows*kDim)
	for i := range count {
		rows := s.bytes(size)
		copy(rows, slices.Repeat([]byte{0xff}, kind.Size(kDim)))
		for block := range slices.Chunk(rows, blockSize) {
			for offset, size := range kind.Pieces() {
				if size == 1 {
					block[offset] = 120 + block[offset]%8
				} else if size == 2 && (kind != ops.BlockIQ4XS || offset == 0) {
					block[offset+1] = block[offset+1]&0x8f | 0x20
				}
			}
		}
		kind.Decode(weights[i*PanelRows*kDim:][:PanelRows*kDim], rows)
		RepackBlocks(p.Values[i*p.Stride:], rows, kind)
	}
	return p, weights
}

// An input with one channel that is not zero reads one weight of each row.
func TestBlocksHaveTheirOwnWeights(t *testing.T) {
	eachBlockType(t, func(t *testing.T, s *Set, random source, kind ops.BlockType) {
		kDim := kind.Weights()
		p, weights := random.blocks(kind, 1, kDim)
		in := make([]float32, kDim*kDim)
		for k := range kDim {
			in[k*kDim+k] = 127
		}
		for i, got := range multiplyPanels(s, in, p)[:kDim*PanelRows] {
			row := weights[i%PanelRows*kDim:][:kDim]
			if want := 127 * row[i/PanelRows]; !near(got, want, 2*ulp*127*largest(row)) {
				t.Fatalf("%v: weight %d of row %d is %v, want %v", kind, i/PanelRows, i%PanelRows, got/127, want/127)
			}
		}
	})
}

func TestBlocksMultiplyWholeInputs(t *testing.T) {
	eachBlockType(t, func(t *testing.T, s *Set, random source, kind ops.BlockType) {
		for _, c := range []struct{ rows, count, blocks int }{{1, 1, 1}, {2, 4, 2}, {7, 2, 3}} {
			kDim := c.blocks * kind.Weights()
			p, weights := random.blocks(kind, c.count, kDim)
			in := make([]float32, c.rows*kDim)
			for block := range slices.Chunk(in, BlockK) {
				step := float32(int(1) << random.IntN(4))
				for k := range block {
					block[k] = step * float32(random.IntN(255)-127)
				}
				block[random.IntN(BlockK)] = step * 127
			}
			copy(in, slices.Repeat([]float32{-127}, BlockK)) // the largest sums that a block can give
			got := multiplyPanels(s, in, p)
			for r := range c.rows {
				x := in[r*kDim:][:kDim]
				for col, alone := range multiplyPanels(s, x, p)[:c.count*PanelRows] {
					var want, size float64
					for k, weight := range weights[col*kDim:][:kDim] {
						term := float64(weight) * float64(x[k])
						want, size = want+term, size+math.Abs(term)
					}
					if y := got[(col/PanelRows*c.rows+r)*PanelRows+col%PanelRows]; y != alone || !near(y, float32(want), 4*ulp*size) {
						t.Fatalf("%v, %+v: y[%d, %d] = %v, and alone %v, want %v", kind, c, r, col, y, alone, want)
					}
				}
			}
			if got[len(got)-1] != 0 {
				t.Fatalf("%v, %+v: the kernel writes past its sums", kind, c)
			}
		}
	})
}

func TestBlocksExpandExactly(t *testing.T) {
	eachBlockType(t, func(t *testing.T, s *Set, random source, kind ops.BlockType) {
		if s.expandBlocks[kind] != nil {
			p, weights := random.blocks(kind, 1, 3*kind.Weights())
			checkExpansion(t, s, p, weights)
		}
	})
}
