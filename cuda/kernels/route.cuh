// ops.Route for one row, by one warp.
#pragma once
#include "base.cuh"

struct Route {
  const float* logits;  // [rows, experts]
  int* ids;             // [rows, topK]
  float* weights;       // [rows, topK]

  // Lane k gets choice k.
  template <int kExperts, int kTopK, bool kNormalize>
  DEVICE int choose(int row) const {
    static_assert(kTopK <= 32 && kTopK <= kExperts, "each choice has a lane, and an expert");
    constexpr int kShare = ceilDiv(kExperts, 32);
    constexpr u32 kTaken = 0;
    const int lane = laneId();
    u32 keys[kShare];
#pragma unroll
    for (int i = 0; i < kShare; i++) {
      const int expert = 32 * i + lane;
      keys[i] = expert < kExperts ? ordered(fmaxf(logits[row * kExperts + expert], -infinity())) : kTaken;
    }

    int id = 0;
    float logit = -infinity();
#pragma unroll
    for (int k = 0; k < kTopK; k++) {
      u32 key = keys[0], expert = lane;
#pragma unroll
      for (int i = 1; i < kShare; i++) {
        if (keys[i] > key) key = keys[i], expert = 32 * i + lane;
      }
      const u32 best = __reduce_max_sync(kAllLanes, key);
      const u32 winner = __reduce_min_sync(kAllLanes, key == best ? expert : kExperts);
#pragma unroll
      for (int i = 0; i < kShare; i++) {
        if (32 * i + lane == winner) keys[i] = kTaken;
      }
      if (lane == k) id = winner, logit = unordered(best);
    }

    const float largest = __shfl_sync(kAllLanes, logit, 0), share = expf(logit - largest);
    float total = share;
#pragma unroll
    for (int i = 0; i < kShare; i++) {
      if (!kNormalize && keys[i] != kTaken) total += expf(unordered(keys[i]) - largest);
    }
    total = reduceLanes(total, Sum());
    if (lane < kTopK) {
      ids[row * kTopK + lane] = id;
      weights[row * kTopK + lane] = share / total;
    }
    return id;
  }
};
