// What the two kernels of ops.NGramEmbed share.
//
// Shape: kHistory, the earlier tokens that a sequence keeps.
#pragma once
#include "state_batch.cuh"

template <class Shape>
struct NGrams : StateBatch {
  static constexpr int kHistory = Shape::kHistory;

  const int *ids, *last;  // as the Tokens and Last of ops.Embed
  int* history;           // [sequence slots, kHistory], the oldest first
  u64 multipliers[kHistory + 1];
  int boundary;

  DEVICE int* historyOf(int slot) const { return history + slot * kHistory; }

  // Returns the id of a token of the step, which may lie up to kHistory before the sequence's first.
  DEVICE int id(int sequence, int token) const {
    const int start = starts[sequence];
    if (token < start && positions[start] == 0) return boundary;
    if (token < start) return historyOf(sequenceSlots[sequence])[token - start + kHistory];
    return ids[token] < 0 ? last[~ids[token]] : ids[token];
  }
};
