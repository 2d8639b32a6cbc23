// What the two kernels of ops.HyperConnection share. streams_expand cuts a token's channels into slices, and leaves
// each slice's part of the logits and of the sum of squares. streams_collapse adds those up.
//
// Shape: kStreams, kHidden; kLogits, the rows of the weight; kSliceWarps, the runs of 32 channels in a slice.
#pragma once
#include "base.cuh"

template <class Shape>
struct HyperConnection {
  static constexpr int kStreams = Shape::kStreams, kHidden = Shape::kHidden, kLogits = Shape::kLogits;
  static constexpr int kWidth = kStreams * kHidden;
  static constexpr int kSlices = ceilDiv(kHidden, 32 * Shape::kSliceWarps), kSums = kLogits + 1;

  static_assert(kStreams <= 4, "the mixes lie in half a warp");
  static_assert(kSlices * kSums * sizeof(float) <= kWidth * sizeof(bf16), "the sums lie in the operation's scratch");

  const int* rows;
  float* in;       // [rows, kHidden]
  float* streams;  // [rows, kStreams, kHidden]
  float* gains;    // [rows, kStreams]
  float* mixes;    // [rows, kStreams, kStreams]

  const bf16* weight;  // [kLogits, kStreams, kHidden]
  const float *scale, *bias, *norm;

  float* sums;        // [rows, kSlices, kSums]: the logits, and then the squares
  float* logits;      // [rows, kLogits]
  void* out;          // [rows, kHidden]
  char* cast;         // [rows, kHidden]
  float* castScales;  // [rows, ceil(kHidden/128)]
  float eps, normEps;
};
