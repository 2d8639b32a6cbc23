package cuda

import "github.com/shunt/shunt/ops"

// attentionTiling is the Shape of kernels/attention_pipeline.cuh.
type attentionTiling struct{ rows, keys, stages, heldDim, parts int }

func (t attentionTiling) shape() constants {
	return constants{"kTileRows": t.rows, "kTileKeys": t.keys, "kStages": t.stages, "kHeldDim": t.heldDim, "kParts": t.parts}
}

// launch returns a launch without its grid and its arguments.
func (t attentionTiling) launch(k kernel, keyDim, valueDim int) launch {
	k.shared = 2*(t.rows*keyDim+t.stages*t.keys*(keyDim+valueDim)) + panelAlignment
	return launch{kernel: k, threads: 2*t.rows + warpgroup}
}

// ticketCounter returns the counter from which the blocks of an attention pipeline draw their tiles.
func (p *planner) ticketCounter() uint64 { return p.scratch("attention tickets", 4) }

func partBytes(op ops.Attention, tileRows int) int {
	const weightBytes = 4 * 8 // a row's four lanes have a largest score and a sum each
	return tileRows * (partialChannelBytes*op.HeadDim() + weightBytes)
}

// partialSums returns PartialSums of kernels/attention_parts.cuh.
func (p *planner) partialSums(op ops.Attention, t attentionTiling) (sums struct{ partials, arrivals uint64 }) {
	if t.parts > 0 {
		const warpRows = 16
		sums.partials, sums.arrivals = p.scratch("partials", t.parts*partBytes(op, t.rows)), p.scratch("arrivals", 4*t.parts*t.rows/warpRows)
	}
	return sums
}
