package kernel

import (
	"sync"

	"github.com/shunt/shunt/ops"
)

// blockTypes is one more than the largest type of GGML's blocks.
const blockTypes = ops.BlockMXFP4 + 1

// A blocksFunc is a panelsFunc for GGML's blocks, which hold their own scales. It counts blocks of its type's size, and
// reads one panel after another.
type blocksFunc func(y, x []float32, rows int, w []byte, count, wStride, blocks int)

// An expandBlocksFunc is an expandFunc for them.
type expandBlocksFunc func(dst []uint32, w []byte, blocks int)

// RepackBlocks makes a panel from PanelRows rows of GGML's blocks.
func RepackBlocks(dst, src []byte, t ops.BlockType) {
	rowSize, blockSize := len(src)/PanelRows, t.Size(t.Weights())
	for block := 0; block < rowSize; block += blockSize {
		for offset, size := range t.Pieces() {
			from, to := src[block+offset:], dst[PanelRows*(block+offset):][:PanelRows*size]
			for r := range PanelRows {
				switch size { // a copy of a fixed size is one move
				case 4:
					*(*[4]byte)(to[4*r:]) = [4]byte(from[r*rowSize:])
				case 2:
					*(*[2]byte)(to[2*r:]) = [2]byte(from[r*rowSize:])
				default:
					to[r] = from[r*rowSize]
				}
			}
		}
	}
}

// rowBlock is room for one row's block, as the file had it and decoded.
type rowBlock struct {
	bytes   [256]byte
	weights [256]float32
}

var rowBlocks = sync.Pool{New: func() any { return new(rowBlock) }}

// decode returns the weights of one row in a panel's block.
func (b *rowBlock) decode(t ops.BlockType, w []byte, row int) []float32 {
	for offset, size := range t.Pieces() {
		copy(b.bytes[offset:], w[PanelRows*offset+size*row:][:size])
	}
	t.Decode(b.weights[:t.Weights()], b.bytes[:])
	return b.weights[:t.Weights()]
}

func blocksGo(t ops.BlockType) blocksFunc {
	parts, size := t.Weights()/BlockK, PanelRows*t.Size(t.Weights())
	return func(y, x []float32, rows int, w []byte, count, wStride, blocks int) {
		room := rowBlocks.Get().(*rowBlock)
		defer rowBlocks.Put(room)
		for b := range blocks {
			for c := range count * PanelRows {
				p := c / PanelRows
				weights, column := room.decode(t, w[p*wStride+b*size:], c%PanelRows), y[p*rows*PanelRows+c%PanelRows:]
				for part := range parts {
					addQuantized(column, x[(b*parts+part)*rows*quantizedLen:], rows, weights[part*BlockK:], 1)
				}
			}
		}
	}
}

func expandBlocksGo(t ops.BlockType) expandBlocksFunc {
	size := PanelRows * t.Size(t.Weights())
	return func(dst []uint32, w []byte, blocks int) {
		room := rowBlocks.Get().(*rowBlock)
		defer rowBlocks.Put(room)
		for b := range blocks {
			for c := range PanelRows {
				writePairs(dst[b*t.Weights()/2*MatrixSide+c:], room.decode(t, w[b*size:], c), 1)
			}
		}
	}
}
