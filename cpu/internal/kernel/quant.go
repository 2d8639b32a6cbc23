package kernel

import (
	"unsafe"

	"github.com/shunt/shunt/ops"
)

// Quantised weights are read in the panels that ops.PanelRows describes. Each output has a lane of a vector to itself, and a
// kernel decodes a block of weights once for any number of inputs. The order is the same for every set.
const (
	// PanelRows is the number of weight rows in a panel.
	PanelRows = ops.PanelRows
	// BlockK is the number of channels in a block of integers. Every K is a multiple of it.
	BlockK = 32
	// floatBlockK is the number in a block of small floats.
	floatBlockK = ops.NVFP4Group
)

// Interleave makes a panel of elements of the given size from src, which has PanelRows rows of them.
func Interleave(dst, src []byte, size int) {
	switch size {
	case 1:
		interleave(dst, src)
	case 2:
		interleave(ops.Elems[uint16](dst), ops.Elems[uint16](src))
	default:
		interleave(ops.Elems[uint32](dst), ops.Elems[uint32](src))
	}
}

func interleave[T any](dst, src []T) {
	length := len(src) / PanelRows
	for r := range PanelRows {
		for i, word := range src[r*length:][:length] {
			dst[i*PanelRows+r] = word
		}
	}
}

// Repack makes a panel from PanelRows rows of weights. A word of integers has 4 bytes, which is what one lane
// of a dot product takes; one of small floats has 2, which shifts and a mask turn into a half-precision number.
func Repack(dst, src []byte, format ops.Format) {
	if !IsInteger(format) {
		Interleave(dst, src, 2)
		return
	}
	Interleave(dst, src, 4)
	if format == ops.QuantInt4 {
		// The low halves of a word's bytes get its first four channels, and the high halves the rest. With a digit
		// for each channel's four bits, the highest first:
		//
		//	published                     76 54 32 10
		//	the middle bytes swapped      76 32 54 10
		//	each half's middle swapped    73 62 51 40
		words := ops.Elems[uint32](dst[:len(src)])
		for i, word := range words {
			swap := (word ^ word>>8) & 0x0000ff00
			word ^= swap | swap<<8
			swap = (word ^ word>>4) & 0x00f000f0
			words[i] = word ^ (swap | swap<<4)
		}
	}
}

// IsInteger reports whether the vector kernels multiply a format as integers, and round its inputs to 8 bits.
func IsInteger(format ops.Format) bool {
	return format == ops.QuantInt4 || format == ops.QuantInt8 || format == ops.QuantBlocks
}

// blockLen returns the number of channels in a block of inputs.
func blockLen(format ops.Format) int {
	if IsInteger(format) {
		return BlockK
	}
	return floatBlockK
}

// quantized is a block of inputs to integer weights.
type quantized struct {
	values      [BlockK]int8
	scale       float32
	minusSum    int32    // of the values: times a zero point, it corrects a product of unsigned weights
	minusHalves [2]int32 // the same for each half of them
}

const quantizedLen = int(unsafe.Sizeof(quantized{}) / 4)

// leastMagnitude stands in for the largest input of a block that has none as large, so that its inverse is finite.
const leastMagnitude = 0x1p-100

// gain returns the factor by which a small float shrinks when its bits are read as a half-precision number.
// Staged inputs make up for it, unless they are BF16.
func gain(format ops.Format) float32 {
	if format == ops.QuantFP8 {
		return 1 << (15 - 7)
	}
	return 1 << (15 - 1)
}

// StagedLen returns the floats that one row of kDim channels takes among staged inputs.
func (s *Set) StagedLen(format ops.Format, kDim int) int {
	switch {
	case IsInteger(format):
		return kDim / BlockK * quantizedLen
	case s.pairs:
		return kDim / 2
	}
	return kDim
}

// Stage makes src, which it may overwrite, one of the rows of input to Panels: [blocks, rows, a block].
func (s *Set) Stage(x []float32, row, rows int, src []float32, format ops.Format) {
	size := s.StagedLen(format, blockLen(format))
	dst := x[row*size : rows*s.StagedLen(format, len(src))]
	switch {
	case IsInteger(format):
		s.quantize(dst, rows*size, src)
	case s.pairs:
		s.Narrow(ops.Elems[uint16](ops.Bytes(src)), src) // in place: no write overtakes the reads
		for i := 0; i < len(src)/2; i += floatBlockK / 2 {
			*(*[floatBlockK / 2]float32)(dst[i*rows:]) = [floatBlockK / 2]float32(src[i:])
		}
	default:
		s.Scale(src, gain(format))
		for i := 0; i < len(src); i += floatBlockK {
			*(*[floatBlockK]float32)(dst[i*rows:]) = [floatBlockK]float32(src[i:])
		}
	}
}

// Panels is quantised weights that a kernel reads side by side, a block from each in turn, unless they are GGML's.
type Panels struct {
	Format   ops.Format
	Type     ops.BlockType // of ops.QuantBlocks, which has no Group, Scales or Zeros
	K, Group int

	Count, Stride int // how many, and how many bytes apart
	Values        []byte
	Scales        []float32 // [Count, groups, PanelRows]
	Zeros         []uint32  // shaped as Scales; optional in int4 and, but for Expand, in int8
}

// usualZeros is a group's zero points in int4 that has none of its own.
var usualZeros = [PanelRows]uint32{8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8}

// Panels adds the product of staged inputs and panels to y, [p.Count, rows, PanelRows].
func (s *Set) Panels(y, x []float32, rows int, p *Panels) {
	_, _ = y[p.Count*rows*PanelRows-1], x[rows*s.StagedLen(p.Format, p.K)-1]
	if p.Format == ops.QuantBlocks {
		s.blocks[p.Type](y, x, rows, p.values(), p.Count, p.Stride, p.K/p.Type.Weights())
		return
	}
	n := blockLen(p.Format)
	scaleStride, zeros, zeroMask := p.groups()
	s.panels[p.Format](y, x, rows, p.values(), p.Count, p.Stride, p.K/n, p.Group/n, p.Scales, scaleStride, zeros, zeroMask)
	if p.Format == ops.QuantInt8 && p.Zeros != nil {
		p.addZeroPoints(y, x, rows)
	}
}

// addZeroPoints adds what the kernels of int8 leave out: for each group, (128 - zero) * scale * the sum of its inputs.
func (p *Panels) addZeroPoints(y, x []float32, rows int) {
	groups, groupBlocks := p.K/p.Group, p.Group/BlockK
	for row := range rows {
		for group := range groups {
			var minusSum float32
			for b := group * groupBlocks; b < (group+1)*groupBlocks; b++ {
				block := asQuantized(x[(b*rows+row)*quantizedLen:])
				minusSum += float32(block.minusSum) * block.scale
			}
			for panel := range p.Count {
				first, sums := (panel*groups+group)*PanelRows, y[(panel*rows+row)*PanelRows:]
				for c, zero := range p.Zeros[first:][:PanelRows] {
					sums[c] += float32(int32(zero)-128) * p.Scales[first+c] * minusSum
				}
			}
		}
	}
}

// Expand makes one panel's weights, scaled and rounded to BF16, half the rows of the paired operand of Tiles: [K/2, MatrixSide, 2].
// Only a set with a matrix unit needs to have it.
func (s *Set) Expand(paired []uint32, half int, p *Panels) {
	dst := paired[half*PanelRows : PairedLen(MatrixSide, p.K)]
	if p.Format == ops.QuantBlocks {
		s.expandBlocks[p.Type](dst, p.values(), p.K/p.Type.Weights())
		return
	}
	n := blockLen(p.Format)
	_, zeros, zeroMask := p.groups()
	s.expand[p.Format](dst, p.values(), p.K/n, p.Group/n, p.Scales, zeros, zeroMask)
}

// values and groups check the bounds that the assembly trusts.
func (p *Panels) values() []byte {
	if p.Format == ops.QuantBlocks {
		return p.Values[:(p.Count-1)*p.Stride+PanelRows*p.Type.Size(p.K)]
	}
	return p.Values[:(p.Count-1)*p.Stride+PanelRows*p.K*p.Format.Bits()/8]
}

func (p *Panels) groups() (scaleStride int, zeros []uint32, zeroMask int) {
	scaleStride = (p.K + p.Group - 1) / p.Group * PanelRows
	_ = p.Scales[p.Count*scaleStride-1]
	if p.Zeros == nil {
		return scaleStride, usualZeros[:], 0
	}
	return scaleStride, p.Zeros[:p.Count*scaleStride], -1
}

// A panelsFunc finds a group's zeros at the index of its scales, and-ed with zeroMask. All counts are positive.
type panelsFunc func(y, x []float32, rows int, w []byte, count, wStride, blocks, groupBlocks int,
	scales []float32, scaleStride int, zeros []uint32, zeroMask int)

type expandFunc func(dst []uint32, w []byte, blocks, groupBlocks int, scales []float32, zeros []uint32, zeroMask int)

// WidenHalves converts half-precision numbers, a multiple of PanelRows of them, to float32.
// It prefetches as many from behind src.
func (s *Set) WidenHalves(dst []float32, src []uint16) { s.widenHalves(dst[:len(src)], src) }

// WidenBytes sets dst to src << shift, for a multiple of PanelRows bytes. It prefetches as many from behind src.
func (s *Set) WidenBytes(dst []uint32, src []byte, shift uint32) {
	s.widenBytes(dst[:len(src)], src, shift)
}
