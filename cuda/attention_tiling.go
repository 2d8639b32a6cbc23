package cuda

import "github.com/shunt/shunt/ops"

// The choice of tiles for grouped-query attention, and of the parts into which it splits a context.

// valueSlices returns how many blocks divide a head's output channels, so that each has its share in registers.
func valueSlices(op ops.Attention) int { return ceilDiv(op.HeadDim(), 256) }

// headTiles returns the tiles of query heads that a decode has.
func headTiles(op ops.Attention) int {
	return op.KVHeads() * ceilDiv(op.Heads/op.KVHeads(), decodeTileHeads)
}

// queryTiles returns the most tiles that a step can need. A row is a token's query head, and each sequence may end in a partial tile.
func queryTiles(op ops.Attention, tileRows int) int {
	rows := op.Batch.Tokens.Max * (op.Heads / op.KVHeads())
	return (rows/tileRows + mostSequences(op.Batch)) * op.KVHeads()
}

func tooShortToSplit(op ops.Attention) bool { return op.Window > 0 && op.Window <= 16*ops.PageSize }

// decodeSplit is how attention_decode shares out a step: its kWarps, kResident, kCluster and kParts.
type decodeSplit struct{ warps, resident, cluster, parts int }

// splitDecodes gives each part of a lone sequence's context a cluster of blocks, where the card has room and they can start early.
// Several long sequences are faster without.
func (t target) splitDecodes(op ops.Attention, early bool) decodeSplit {
	const mostParts = 64
	columns, sequences := headTiles(op)*valueSlices(op), op.Batch.Decodes.Max
	short := tooShortToSplit(op)
	s := decodeSplit{warps: 8, resident: 1, cluster: 1}
	switch {
	case valueSlices(op) > 1:
		s.warps = 4
	case op.HeadDim() > 128:
		s.warps = 5 // as many as shared memory holds
	case short && columns*sequences > 2*t.multiprocessors:
		s.warps = 3 // a block mostly waits to start and to end, so many should run at once
	}
	if op.HeadDim() <= 128 {
		s.resident = 16 / s.warps // as far as registers go
	}
	s.parts = max(1, min(16/s.warps*t.multiprocessors/columns, mostParts))
	clusters, wave := t.multiprocessors/(columns*t.largestCluster), s.resident*t.multiprocessors/columns
	switch {
	case short:
		s.parts = 1
	case early && t.largestCluster > 1 && sequences == 1 && clusters > 0:
		s.cluster, s.parts = t.largestCluster, clusters
	case s.parts <= wave && 4*sequences <= wave:
		// Shares that are rounded up must fit one wave too: a few blocks in a second would take long, on an idle card.
		s.parts = min(s.parts, wave-(sequences-1))
	}
	return s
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

// wgmmaTiling returns the tiling that is fastest on an H100, if the heads have one of the usual sizes.
func wgmmaTiling(op ops.Attention) (_ attentionTiling, ok bool) {
	const shortWindow = 1024
	switch dim := op.HeadDim(); {
	case dim == 64 && op.Window > 0 && op.Window <= shortWindow:
		return attentionTiling{rows: 128, keys: 128, stages: 4, heldDim: dim}, true
	case dim == 64:
		return attentionTiling{rows: 192, keys: 128, stages: 4}, true
	case dim == 128:
		return attentionTiling{rows: 128, keys: 128, stages: 3, heldDim: dim}, true
	case dim == 256:
		return attentionTiling{rows: 128, keys: 80, stages: 2}, true
	}
	return attentionTiling{}, false
}

// mostPartialBytes bounds the sums that the parts of a split attention leave.
const mostPartialBytes = 32 << 20

// keyParts returns kParts of kernels/attention_parts.cuh. It is 0 where every step has enough tiles as it is: a program's steps have
// over half of its tokens.
func (t target) keyParts(op ops.Attention, tileRows int) int {
	parts := min(2*t.multiprocessors, mostPartialBytes/partBytes(op, tileRows))
	leastTiles := (op.Batch.Tokens.Max/2 - op.Batch.Decodes.Max) * op.Heads / tileRows
	if t.deterministic || op.Window > 0 || 3*leastTiles > parts {
		return 0
	}
	return parts
}
