// What the kernels of the lightning indexer (ops.Indexer) share. A step's tokens go through them in rounds, so that the
// scores' memory is bounded: indexer_score writes the scores of a round's tokens, and indexer_select picks the best.
//
// Shape: that of kv_cache.cuh; kDim; kRatio, kBlock and kLocal as in the operation; kTopK.
#pragma once
#include "entries.cuh"

template <class Shape>
struct Indexer : Batch {
  static constexpr int kBlock = Shape::kBlock, kPickers = kBlock > 1 ? Shape::kHeads : 1;

  const bf16* queries;   // [tokens, kHeads, kDim]
  const float* weights;  // [tokens, kHeads], or null for 1
  const typename KVCache<Shape>::Cached* keys;
  u32* scores;  // [roundTokens, kPickers, scoreStride], as scoreKey gives them
  int* picks;   // [tokens, kPickers, kTopK]
  int firstToken, roundTokens, scoreStride;

  // A "row" is a token, counted from the round's first.
  DEVICE bool isLive(int row) const { return row < roundTokens && firstToken + row < *tokens; }
  DEVICE int entries(int row) const { return (positions[firstToken + row] + 1) / Shape::kRatio; }
  DEVICE int candidates(int row) const { return ceilDiv(entries(row), kBlock); }
  DEVICE u32* scoresOf(int row, int picker) const { return scores + u64(row * kPickers + picker) * scoreStride; }
};

// Returns the sum over the threads before this one. The whole block calls it.
DEVICE int sumBefore(int x) {
  __shared__ int ofWarp[32];
  const int upToHere = scanLanes(x), warp = warpId();
  if (laneId() == 31) ofWarp[warp] = upToHere;
  __syncthreads();
  const int before = __reduce_add_sync(kAllLanes, laneId() < warp ? ofWarp[laneId()] : 0);
  __syncthreads();
  return before + upToHere - x;
}
