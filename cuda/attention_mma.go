package cuda

import "github.com/shunt/shunt/ops"

// mmaAttentionTiling is the shape of a block of attention_mma.
type mmaAttentionTiling struct {
	rows, keys, slabs       int
	sharedQueries, twoTiles bool
}

func (s mmaAttentionTiling) shape() constants {
	return constants{"kSlabs": s.slabs, "kSharedQueries": s.sharedQueries, "kTwoTiles": s.twoTiles}
}

func (s mmaAttentionTiling) sharedBytes(headDim int) int {
	rows := 2 * s.keys
	if s.twoTiles {
		rows *= 2
	}
	if s.sharedQueries {
		rows += s.rows
	}
	return rows * (2*headDim + 16)
}

// tileMMAAttention takes the parts of a context, or 0 for a prefill. A prefill's keys depend on the head's size alone, so
// that a row has the same bits in any batch.
func (t target) tileMMAAttention(op ops.Attention, parts int) mmaAttentionTiling {
	dim := op.HeadDim()
	s := mmaAttentionTiling{rows: 64, keys: 64, slabs: 1, sharedQueries: dim > 128, twoTiles: parts > 0}
	switch {
	case valueSlices(op) > 1 && parts == 0 && t.wideHeadRows < s.rows:
		s.keys = 16 // one tile leaves room for four warps' queries
	case valueSlices(op) > 1:
		s.rows, s.keys, s.twoTiles = t.wideHeadRows, 16, true
	case dim > 128 && parts > 0:
		s.keys = 32
	case dim <= 128 && parts == 0 && op.Batch.Chunks.Max > 0:
		// Two slabs halve a warp's reading of keys and values. Its softmax must then overlap with another block's GEMMs.
		tall := mmaAttentionTiling{rows: 128, keys: s.keys, slabs: 2, sharedQueries: true}
		if op.Batch.Tokens.Max*op.Heads >= tall.rows*t.multiprocessors && tall.sharedBytes(dim) <= t.pairedShared {
			return tall
		}
	}
	return s
}
