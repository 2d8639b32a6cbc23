// The online softmax of FlashAttention, for a warp's 16 rows and tiles of kTileKeys keys. Scores are accumulators, as
// mma.cuh describes them: a lane has a quarter of those of its rows g + 8h.
#pragma once
#include "base.cuh"

template <int kTileKeys>
struct OnlineSoftmax {
  using Scores = float[kTileKeys / 2];

  float largest[2], total[2] = {};

  DEVICE explicit OnlineSoftmax(float lowest) : largest{lowest, lowest} {}

  // Each masks the scores of row g + 8h. showFirst leaves only the tile's first `keys`, and hideFirst only the others.
  static DEVICE void showFirst(Scores& s, int h, int keys) {
    const int visible = keys - 2 * (laneId() % 4);
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; i++) {
      if (i / 2 * 8 + i % 2 >= visible) s[i / 2 * 4 + 2 * h + i % 2] = -infinity();
    }
  }
  static DEVICE void hideFirst(Scores& s, int h, int keys) {
    const int hidden = keys - 2 * (laneId() % 4);
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; i++) {
      if (i / 2 * 8 + i % 2 < hidden) s[i / 2 * 4 + 2 * h + i % 2] = -infinity();
    }
  }

  // Turns the scores of row g + 8h into weights, and returns the factor by which its sums so far must shrink to match.
  DEVICE float weighRow(Scores& s, int h, float scale) {
    float top = largest[h];
#pragma unroll
    for (int j = 0; j < kTileKeys / 8; j++) top = fmaxf(top, fmaxf(s[4 * j + 2 * h], s[4 * j + 2 * h + 1]));
    top = reduceLanes<1, 4>(top, Max());
    const float shift = top * scale, keep = exp2Fast(largest[h] * scale - shift);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; i++) {
      float& x = s[i / 2 * 4 + 2 * h + i % 2];
      x = exp2Fast(fmaf(x, scale, -shift));
      sum += x;
    }
    largest[h] = top, total[h] = fmaf(total[h], keep, sum);
    return keep;
  }

  // Returns the weights of 16 keys as the left operand of an mma with their values.
  static DEVICE uint4 operand(const Scores& s, int step) {
    const float* x = &s[8 * step];
    return {packBF16(x[0], x[1]), packBF16(x[2], x[3]), packBF16(x[4], x[5]), packBF16(x[6], x[7])};
  }

  // Returns the sum of the weights of row g + 8h. The whole warp calls it.
  DEVICE float sum(int h) const { return reduceLanes<1, 4>(total[h], Sum()); }
};
