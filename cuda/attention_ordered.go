package cuda

import "github.com/shunt/shunt/ops"

// A block of kernels/attention_ordered.cu has so many warps, and a cluster as many blocks.
const orderedWarps = 8

// attendsInOrder reports whether a deterministic step has only decodes, and so few that all their clusters run at once.
// A norm over all heads would add in another order than attention_rope's.
func (t target) attendsInOrder(op ops.Attention, shape constants) bool {
	b := op.Batch
	_, tiled := wgmmaTiling(op)
	few := b.Decodes.Max*headTiles(op)*orderedWarps <= 2*t.multiprocessors
	return t.deterministic && t.wgmma && tiled && few && b.Chunks.Max == 0 && !op.Bidirectional && shape["kQKNorm"] != normAllHeads
}

func (p *planner) attentionOrdered(op ops.Attention, shape constants, args attentionArgs) {
	const padding, scoreBytes, weighingBytes = 16, 4 * decodeTileHeads, 3 << 10
	tiling, _ := wgmmaTiling(op)
	// A block has a tile of keys, as many bytes of values, all scores of a round, the queries, and the token's key and value.
	headBytes := 2*op.HeadDim() + padding
	shared := tiling.keys*(2*headBytes+orderedWarps*scoreBytes) + (decodeTileHeads+2)*headBytes + weighingBytes
	k := newKernel("attention_ordered", shape, constants{
		"kTileRows": decodeTileHeads, "kTileKeys": tiling.keys, "kWarps": orderedWarps, "kCluster": orderedWarps,
		"kSharedBytes": shared, "kEarly": !p.followsKVWrite(),
	})
	k.shared, k.carveout = shared, wholeCarveout
	p.add(launch{
		kernel: k, blocks: headTiles(op), blockRows: op.Batch.Decodes.Max * orderedWarps, clusterRows: orderedWarps,
		threads: 32 * orderedWarps, args: []any{args}, writesKV: true,
	})
}
