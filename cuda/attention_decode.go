package cuda

import "github.com/shunt/shunt/ops"

// The layout of Partial in kernels/attention_decode.cuh: for each head of a tile, its channels as float32, 16 bytes of
// padding, its largest score and its sum of weights.
const decodeTileHeads, partialChannelBytes, partialHeadBytes = 8, 4, 16 + 8

// attentionDecode plans split-KV attention. A column of its grid is a tile of heads, and a row is a part of a context.
func (p *planner) attentionDecode(op ops.Attention, shape constants, args attentionArgs) {
	early := p.pdl && !p.followsKVWrite()
	s, sequences := p.splitDecodes(op, early), op.Batch.Decodes.Max
	columns, rows := headTiles(op)*valueSlices(op), s.parts+sequences-1 // each sequence but one may round its share up

	partialSize := decodeTileHeads * (partialChannelBytes*op.HeadDim()/valueSlices(op) + partialHeadBytes)
	shared := (s.warps+min(s.cluster-1, 1))*partialSize + (decodeTileHeads+2)*(2*op.HeadDim()+64) // the queries, the key and the value
	k := newKernel("attention_decode", shape, constants{
		"kWarps": s.warps, "kResident": s.resident, "kCluster": s.cluster, "kParts": s.parts, "kSharedBytes": shared,
		"kRotated": rotatesFirst(op), "kEarly": early,
	})
	k.shared = shared
	if sequences == 1 {
		k = p.amongFewRows(k)
	}
	p.add(launch{
		kernel: k, blocks: columns, blockRows: rows * s.cluster, clusterRows: s.cluster, threads: 32 * s.warps, writesKV: true,
		args: []any{args, int32(sequences), p.scratch("partials", rows*columns*partialSize), p.scratch("arrivals", rows*s.cluster*columns*4)},
	})
}
