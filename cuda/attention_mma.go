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

// attentionMMA returns the prefill attention that any card can run.
func (p *planner) attentionMMA(op ops.Attention, shape constants, args attentionArgs) (l launch, rotatesQueries bool) {
	l, _, rows := p.mmaAttention(op, shape, 0)
	l.blocks, l.blockRows, l.args = queryTiles(op, rows), valueSlices(op), []any{args, uint64(0)}
	return l, false
}

// mmaAttention returns a launch without its grid and its arguments, and the constants and the rows of its tile.
func (p *planner) mmaAttention(op ops.Attention, shape constants, parts int) (l launch, tile constants, rows int) {
	s := p.tileMMAAttention(op, parts)
	tile = constants{"kTileRows": s.rows, "kTileKeys": s.keys, "kParts": parts}
	k := newKernel("attention_mma", shape, tile, s.shape(), constants{"kDecodesToo": p.deterministic, "kBidirectional": op.Bidirectional})
	k.shared = s.sharedBytes(op.HeadDim())
	return launch{kernel: k, threads: 2 * s.rows / s.slabs}, tile, s.rows
}
