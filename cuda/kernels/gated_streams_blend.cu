// The mean of a row's parts, each channel multiplied by the sigmoid of its gate (ops.Blend). It may also project the
// row to a few logits (ops.Linear), which spares reading it again. A block takes a row.
//
//   in: [rows, kParts, kWidth] bf16, gates: the end of [rows, kGatesWidth] bf16 -> out: [rows, kWidth] bf16
//   weight: [kLogits, kParts, kWidth] bf16 -> logits: [rows, kLogits] f32
//
// Shape: kParts, kWidth, kGatesWidth, kThreads; kLogits, which may be 0.
#include "gated_streams.cuh"

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    gated_streams_blend(const int* rows, const bf16* in, const bf16* gates, bf16* out, const bf16* weight, float scale,
                        float* logits) {
  constexpr int kParts = Shape::kParts, kWidth = Shape::kWidth, kLogits = Shape::kLogits;
  const u64 row = blockIdx.x;
  const int live = *rows;
  pdlWait();
  if (row >= live) return;
  in += row * kParts * kWidth, gates += (row + 1) * Shape::kGatesWidth - kParts * kWidth;

  float sums[kLogits > 0 ? kLogits : 1] = {};
#pragma unroll 1
  for (int k = 8 * threadIdx.x; k < kWidth; k += 8 * Shape::kThreads) {
    uint4 inputs[kParts], ownGates[kParts];
#pragma unroll
    for (int part = 0; part < kParts; part++) {
      inputs[part] = loadOnce(in + part * kWidth + k, true);
      ownGates[part] = loadOnce(gates + part * kWidth + k, true);
    }
    Vec8 mean = {};
#pragma unroll
    for (int part = 0; part < kParts; part++) {
      Vec8 x = Vec8::of(inputs[part]);
#pragma unroll
      for (int logit = 0; logit < kLogits; logit++) {
        const Vec8 w = Vec8::load(weight + (logit * kParts + part) * kWidth + k);
#pragma unroll
        for (int i = 0; i < 8; i++) sums[logit] = fmaf(x.at[i], w.at[i], sums[logit]);
      }
      const Vec8 gate = Vec8::of(ownGates[part]);
#pragma unroll
      for (int i = 0; i < 8; i++) x.at[i] = gateBy(x.at[i], gate.at[i]);
      mean.add(1.0f / kParts, x);
    }
    mean.store(out + row * kWidth + k);
  }
  if (kLogits == 0) return;

  sumOverBlock<Shape::kThreads>(sums);
#pragma unroll
  for (int logit = 0; logit < kLogits; logit++) {
    if (threadIdx.x == logit) logits[row * kLogits + logit] = scale * sums[logit];
  }
}
