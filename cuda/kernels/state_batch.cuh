// A batch as the recurrences read it. Each sequence has a state of fixed size, which is stored in its own slot at the
// end of the step. A snapshot is the state at some position within a chunk, and goes to another slot.
#pragma once
#include "batch.cuh"

struct StateBatch : Batch {
  const int *sequenceSlots, *drafts, *snapshotPositions, *snapshotSlots;  // [sequences], as in ops.Batch

  // Returns the end of a sequence's tokens without its drafts, which must leave no trace in the state.
  DEVICE int keptEnd(int sequence) const { return starts[sequence + 1] - (drafts ? drafts[sequence] : 0); }

  // Returns the end of the tokens whose state goes to the sequence's snapshot slot, or 0 if the step stores none there.
  DEVICE int snapshotEnd(int sequence) const {
    if (!snapshotPositions) return 0;
    const int start = starts[sequence], end = start + snapshotPositions[sequence] - positions[start];
    return start < end && end <= starts[sequence + 1] ? end : 0;
  }

  // Returns the end of the tokens after which a sequence's state is first stored. No tile may reach across that.
  DEVICE int firstStore(int sequence) const {
    const int end = snapshotEnd(sequence);
    return end > 0 ? end : keptEnd(sequence);
  }

  // Calls store(slot, end) for each slot that gets the state of the tokens before some end. The sequence's own is last.
  template <class Store>
  DEVICE void forEachStore(int sequence, Store store) const {
    if (const int end = snapshotEnd(sequence)) store(snapshotSlots[sequence], end);
    store(sequenceSlots[sequence], keptEnd(sequence));
  }

  // Calls store(slot) for each that gets the state of the tokens before a given end.
  template <class Store>
  DEVICE void forEachSlot(int sequence, int end, Store store) const {
    forEachStore(sequence, [&](int slot, int storedEnd) {
      if (storedEnd == end) store(slot);
    });
  }

  // Calls visit(first, end) for a sequence's tokens before its firstStore, and for those after it, where there are any.
  template <class Visit>
  DEVICE void forEachPart(int sequence, Visit visit) const {
    const int last = starts[sequence + 1];
#pragma unroll 1
    for (int first = starts[sequence], end = firstStore(sequence); first < last; first = end, end = last) {
      if (first < end) visit(first, end);
    }
  }

  struct ChunkTile {
    int sequence, first, tokens;  // tokens <= 0 for a block that has no tile
  };

  // Finds the tile of up to kTokens tokens that a block takes, in a grid with room for two ragged tiles in each
  // chunk: one that ends at its firstStore, and its last.
  template <int kTokens>
  DEVICE ChunkTile findTile(int block) const {
    const int firstChunk = *decodes;
    const auto firstBlock = [&](int s) { return starts[s] / kTokens + 2 * (s - firstChunk); };
    const int s = findOwner(block, firstChunk, firstChunk + *chunks, firstBlock);
    if (s < 0) return {};
    const int start = starts[s], cut = firstStore(s), index = block - firstBlock(s);
    const int beforeCut = ceilDiv(cut - start, kTokens);
    const int first = index < beforeCut ? start + index * kTokens : cut + (index - beforeCut) * kTokens;
    return {s, first, min(kTokens, (index < beforeCut ? cut : starts[s + 1]) - first)};
  }
};
