package cuda

import "github.com/shunt/shunt/ops"

// A step's sequences and their caches, as the kernels of attention and of the recurrences take them.

// batchArgs is Batch in kernels/batch.cuh.
type batchArgs struct {
	tokens, decodes, chunks                                       uint64
	positions, slotMapping, starts, blockTableStarts, blockTables uint64
}

func newBatchArgs(b ops.Batch) batchArgs {
	return batchArgs{
		b.Tokens.Live.Addr, b.Decodes.Live.Addr, b.Chunks.Live.Addr,
		b.Positions.Addr, b.SlotMapping.Addr, b.Starts.Addr, b.BlockTableStarts.Addr, b.BlockTables.Addr,
	}
}

// stateBatchArgs is StateBatch in kernels/state_batch.cuh.
type stateBatchArgs struct {
	batchArgs
	sequenceSlots, drafts, snapshotPositions, snapshotSlots uint64
}

func newStateBatchArgs(b ops.Batch) stateBatchArgs {
	return stateBatchArgs{newBatchArgs(b), b.SequenceSlots.Addr, b.Drafts.Addr, b.SnapshotPositions.Addr, b.SnapshotSlots.Addr}
}

func mostSequences(b ops.Batch) int { return min(b.Decodes.Max+b.Chunks.Max, b.Tokens.Max) }

// wantsPromptForm reports whether a program needs the kernels for long chunks, which pay from so many tokens on.
func (t target) wantsPromptForm(b ops.Batch, leastTokens int) bool {
	if t.deterministic {
		return b.Prompts.Max > 0
	}
	return b.Chunks.Max > 0 && !b.Verifies() && b.Tokens.Max >= leastTokens
}

// asDecodes presents each token of a batch that verifies drafts as a sequence of its own, for split-KV attention over a cache
// that has all their keys already. The blocks of a sequence's tokens run side by side, and can share its pages in the L2 cache.
// The counts change places, since such a batch has no decodes.
func asDecodes(b ops.Batch) ops.Batch {
	b.Decodes, b.Chunks, b.BlockTableStarts = b.Tokens, ops.Count{Live: b.Decodes.Live}, b.TokenTableStarts
	return b
}

// cacheShape returns the constants of kernels/kv_cache.cuh.
func (t target) cacheShape(cache ops.Tensor, heads, kvHeads, window int) constants {
	return constants{
		"kHeads": heads, "kKVHeads": kvHeads, "kPageSize": ops.PageSize, "kWindow": window,
		"kFP8Cache": cache.DType == ops.U8, "kPortable": t.portable,
	}
}
