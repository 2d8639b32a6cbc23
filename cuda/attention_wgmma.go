package cuda

import "github.com/shunt/shunt/ops"

// attentionWGMMA is attentionMMA for Hopper, which has a kernel of its own for the usual sizes of a head.
func (p *planner) attentionWGMMA(op ops.Attention, shape constants, args attentionArgs) (l launch, rotatesQueries bool) {
	tiling, ok := wgmmaTiling(op)
	if !ok {
		return p.attentionMMA(op, shape, args)
	} else if op.HeadDim() == 128 && op.Keys.DType == ops.U8 {
		return p.attentionWGMMAFP8(op, shape, args, tiling.keys), false
	}
	// Rotating a head in registers saves a pass over the queries. A norm over all heads needs that pass, and so does one that must add
	// as attention_ordered's does.
	rotatesQueries = tiling.heldDim == op.HeadDim() && (shape["kQKNorm"] == noNorm || shape["kQKNorm"] == normEachHead && !p.deterministic)
	tiling.parts = p.keyParts(op, tiling.rows)
	k := newKernel("attention_wgmma", shape, tiling.shape(), constants{"kDecodesToo": p.deterministic, "kRotates": rotatesQueries})
	l = tiling.launch(k, op.HeadDim(), op.HeadDim())
	l.blocks = min(max(queryTiles(op, tiling.rows), tiling.parts), p.multiprocessors)
	l.args = []any{args, mapMatrix(op.Keys, ops.PageSize), mapMatrix(op.Values, ops.PageSize), p.ticketCounter(), p.partialSums(op, tiling)}
	return l, rotatesQueries
}

func (p *planner) attentionWGMMAFP8(op ops.Attention, shape constants, args attentionArgs, keys int) launch {
	const rows, stages = 192, 2
	k := newKernel("attention_wgmma_fp8", shape, constants{"kTileRows": rows, "kTileKeys": keys, "kStages": stages, "kDecodesToo": p.deterministic})
	k.shared = (rows+2*stages*keys)*2*op.HeadDim() + panelAlignment
	return launch{kernel: k, blocks: queryTiles(op, rows), threads: 2*rows + warpgroup, args: []any{args}}
}
