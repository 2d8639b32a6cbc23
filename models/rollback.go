package models

import "github.com/shunt/shunt/ops"

// A recurrent state cannot be cut back. So a pass that verifies drafts stores no state, and keeps the inputs of each recurrence.
// Once it is known how many tokens were right, the recurrences alone take those in. No GEMM and no expert runs twice, and a
// drafted token costs the memory of a few activations, not that of a state.

// keptAlignment is that of each kept tensor, in bytes.
const keptAlignment = 256

// keeps declares the buffers that are a recurrence's inputs.
func (s scope) keeps(inputs ...buffer) { s.model.needs.kept = append(s.model.needs.kept, inputs...) }

// Rollback is the memory in which a shard keeps the inputs of its recurrences. It is empty if there are none.
type Rollback struct{ memory ops.Tensor }

// NewRollback makes room for passes of so many tokens.
func (s *Shard) NewRollback(a *ops.Arena, tokens int) Rollback {
	size, passes := 0, 1
	if s.halves != nil {
		tokens, passes = HalfTokens(tokens, s.model.place.ranks), 2
	}
	for _, b := range s.model.needs.kept {
		size += passes * (tokens*b.width*b.dtype.Size() + keptAlignment)
	}
	if size == 0 {
		return Rollback{}
	}
	return Rollback{a.New(ops.U8, size)}
}

// Split takes a Forward whose batch verifies drafts. It returns the same with the inputs kept, and the operations that bring the
// states up to date afterwards. Both read the batch's Drafts, which are all tokens for the first, and the wrong ones for the second.
// After a ForwardInHalves, the second must follow a Recut.
func (r Rollback) Split(forward []ops.Op) (keeping, replay []ops.Op) {
	used := 0
	room := func(tokens ops.Count, like ops.Tensor) ops.Tensor {
		kept := r.memory.View(used, like.DType, tokens.Max, like.Dim(1))
		used += (kept.Size() + keptAlignment - 1) / keptAlignment * keptAlignment
		return kept
	}
	keep := func(tokens ops.Count, inputs ...*ops.Tensor) {
		op := ops.CopyRun{Rows: tokens}
		for _, in := range inputs {
			kept := room(tokens, *in)
			op.In, op.Out, *in = append(op.In, in.Slice(0, tokens.Max)), append(op.Out, kept), kept
		}
		keeping = append(keeping, op)
	}
	// redirect has the last projections write some inputs where they are kept. Nothing but the recurrence may read those.
	redirect := func(tokens ops.Count, inputs ...*ops.Tensor) {
		for i, in := range inputs {
			at := len(keeping) - len(inputs) + i
			projection := keeping[at].(ops.Linear)
			*in = room(tokens, *in)
			projection.Out = *in
			keeping[at] = projection
		}
	}
	for _, original := range forward {
		switch op := original.(type) {
		case ops.GatedDeltaRule:
			redirect(op.Batch.Tokens, &op.Rates, &op.In)
			verifying := op
			verifying.AllDrafts, op.StateOnly = true, true
			original, replay = verifying, append(replay, op)
		case ops.Convolution: // which gives a scan its In again
			keep(op.Batch.Tokens, &op.In)
			replay = append(replay, op)
		case ops.StateSpaceScan:
			keep(op.Batch.Tokens, &op.Steps)
			replay = append(replay, op)
		case ops.DeltaScan:
			keep(op.Batch.Tokens, &op.Steps, &op.Rates)
			replay = append(replay, op)
		case ops.NGramEmbed:
			replay = append(replay, op)
		}
		keeping = append(keeping, original)
	}
	return keeping, replay
}
