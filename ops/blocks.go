package ops

import "fmt"

// BlockType is one of GGML's encodings, under its number in a GGUF file. A row is a list of blocks, each of which holds
// some consecutive weights with their scales.
type BlockType uint32

// The block types. A block of a float type is one weight.
const (
	BlockF32   BlockType = 0
	BlockF16   BlockType = 1
	BlockQ40   BlockType = 2
	BlockQ41   BlockType = 3
	BlockQ50   BlockType = 6
	BlockQ51   BlockType = 7
	BlockQ80   BlockType = 8
	BlockQ2K   BlockType = 10
	BlockQ3K   BlockType = 11
	BlockQ4K   BlockType = 12
	BlockQ5K   BlockType = 13
	BlockQ6K   BlockType = 14
	BlockIQ4NL BlockType = 20
	BlockIQ4XS BlockType = 23
	BlockBF16  BlockType = 30
	BlockMXFP4 BlockType = 39
)

// superBlock is the number of weights in the largest blocks.
const superBlock = 256

// blockTypes has only the name of a type that is not implemented.
var blockTypes = [...]struct {
	name           string
	weights, bytes int
	decode         func(dst []float32, block []byte)
}{
	BlockF32:   {"F32", 1, 4, decodeF32},
	BlockF16:   {"F16", 1, 2, decodeF16},
	BlockBF16:  {"BF16", 1, 2, decodeBF16},
	BlockQ40:   {"Q4_0", 32, 18, decodeQ40},
	BlockQ41:   {"Q4_1", 32, 20, decodeQ41},
	BlockQ50:   {"Q5_0", 32, 22, decodeQ50},
	BlockQ51:   {"Q5_1", 32, 24, decodeQ51},
	BlockQ80:   {"Q8_0", 32, 34, decodeQ80},
	BlockIQ4NL: {"IQ4_NL", 32, 18, decodeIQ4NL},
	BlockMXFP4: {"MXFP4", 32, 17, decodeMXFP4},
	BlockQ2K:   {"Q2_K", superBlock, 84, decodeQ2K},
	BlockQ3K:   {"Q3_K", superBlock, 110, decodeQ3K},
	BlockQ4K:   {"Q4_K", superBlock, 144, decodeQ4K},
	BlockQ5K:   {"Q5_K", superBlock, 176, decodeQ5K},
	BlockQ6K:   {"Q6_K", superBlock, 210, decodeQ6K},
	BlockIQ4XS: {"IQ4_XS", superBlock, 136, decodeIQ4XS},

	9: {name: "Q8_1"}, 15: {name: "Q8_K"}, 16: {name: "IQ2_XXS"}, 17: {name: "IQ2_XS"}, 18: {name: "IQ3_XXS"},
	19: {name: "IQ1_S"}, 21: {name: "IQ3_S"}, 22: {name: "IQ2_S"}, 24: {name: "I8"}, 25: {name: "I16"}, 26: {name: "I32"},
	27: {name: "I64"}, 28: {name: "F64"}, 29: {name: "IQ1_M"}, 34: {name: "TQ1_0"}, 35: {name: "TQ2_0"},
	40: {name: "NVFP4"}, 41: {name: "Q1_0"},
}

// BlockTypes returns those that are implemented. Only String may be called on any other.
func BlockTypes() (types []BlockType) {
	for t, info := range blockTypes {
		if info.decode != nil {
			types = append(types, BlockType(t))
		}
	}
	return types
}

// String returns GGML's name, such as "Q4_K".
func (t BlockType) String() string {
	if t < BlockType(len(blockTypes)) && blockTypes[t].name != "" {
		return blockTypes[t].name
	}
	return fmt.Sprintf("number %d", uint32(t))
}

// Weights returns the number in a block.
func (t BlockType) Weights() int { return blockTypes[t].weights }

// Size returns the bytes of so many weights, which fill whole blocks.
func (t BlockType) Size(weights int) int { return weights / t.Weights() * blockTypes[t].bytes }

// Span returns the bytes of a row that hold count weights from first on: all the blocks that those touch.
func (t BlockType) Span(first, count int) (from, to int) {
	return t.Size(first), t.Size(first + count + t.Weights() - 1)
}

// Decode fills dst, which has room for whole blocks, with the weights at the start of src.
func (t BlockType) Decode(dst []float32, src []byte) {
	info := &blockTypes[t]
	for ; len(dst) > 0; dst, src = dst[info.weights:], src[info.bytes:] {
		info.decode(dst, src)
	}
}

// Blocks is the layout of a Matrix whose Format is QuantBlocks. Each slot holds the rows of one run after those of another,
// with no gaps. A matrix may have only some columns of the file's tensors; its rows are then each a BlockType.Span.
type Blocks struct {
	Runs                 [4]BlockRun // such as the projections of queries, keys, values and gates; the last may be empty
	FirstColumn, Columns int
}

// BlockRun is some consecutive rows of one type.
type BlockRun struct {
	Type BlockType
	Rows int
}

// Find returns a row's type, and its bytes within a slot. The row after the last starts where the slot's weights end.
func (b *Blocks) Find(row int) (t BlockType, offset, size int) {
	for _, run := range b.Runs {
		from, to := run.Type.Span(b.FirstColumn, b.Columns)
		if row < run.Rows {
			return run.Type, offset + row*(to-from), to - from
		}
		row, offset = row-run.Rows, offset+run.Rows*(to-from)
	}
	return 0, offset, 0
}

// row decodes one row of a slot.
func (b *Blocks) row(slot []byte, row int) []float32 {
	t, offset, size := b.Find(row)
	whole := make([]float32, size/blockTypes[t].bytes*t.Weights())
	t.Decode(whole, slot[offset:])
	return whole[b.FirstColumn%t.Weights():][:b.Columns]
}
