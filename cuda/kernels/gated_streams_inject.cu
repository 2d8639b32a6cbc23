// Adds a block's output to each of a token's residual streams, and clears it (ops.Inject). It may also give each new
// stream a norm of its own (ops.GatedNorm). A block takes a token, and a thread four channels of every stream at a
// time.
//
//   in: [rows, kHidden] f32, logits: the start of [rows, kLogitsWidth] f32 -> streams: [rows, kStreams, kHidden] f32
//   weight: [kStreams, kHidden] f32 -> normed: [rows, kStreams, kHidden] bf16
//
// Shape: kStreams, kHidden, kThreads; kLogitsWidth, or 0 if there are none; kReplace; kNorm.
#include "gated_streams.cuh"

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    gated_streams_inject(const int* rows, float4* in, const float* logits, float4* streams, const float4* weight,
                         float eps, bf16* normed) {
  constexpr int kStreams = Shape::kStreams, kLogitsWidth = Shape::kLogitsWidth, kThreads = Shape::kThreads;
  constexpr int kVec4s = Shape::kHidden / 4, kRounds = ceilDiv(kVec4s, kThreads);
  const u64 row = blockIdx.x;
  const int live = *rows;
  pdlWait();
  if (row >= live) return;
  in += row * kVec4s, streams += row * kStreams * kVec4s, normed += row * kStreams * Shape::kHidden;

  float4 x[kRounds][kStreams] = {}, output[kRounds] = {};
  float gains[kStreams], squares[kStreams] = {};
#pragma unroll
  for (int round = 0; round < kRounds; round++) {
    const int at = threadIdx.x + round * kThreads;
    if (at >= kVec4s) continue;
    output[round] = in[at];
#pragma unroll
    for (int j = 0; j < kStreams && !Shape::kReplace; j++) x[round][j] = streams[j * kVec4s + at];
  }
#pragma unroll
  for (int j = 0; j < kStreams; j++) gains[j] = kLogitsWidth > 0 ? gateBy(2, logits[row * kLogitsWidth + j]) : 1;

#pragma unroll
  for (int round = 0; round < kRounds; round++) {
    const int at = threadIdx.x + round * kThreads;
    if (at >= kVec4s) continue;
    in[at] = {};
#pragma unroll
    for (int j = 0; j < kStreams; j++) {
      const float4 y = output[round];
      float4& v = x[round][j];
      v = {fmaf(gains[j], y.x, v.x), fmaf(gains[j], y.y, v.y), fmaf(gains[j], y.z, v.z), fmaf(gains[j], y.w, v.w)};
      streams[j * kVec4s + at] = v;
      squares[j] += fmaf(v.x, v.x, v.y * v.y) + fmaf(v.z, v.z, v.w * v.w);
    }
  }
  if (!Shape::kNorm) return;

  sumOverBlock<kThreads>(squares);
#pragma unroll
  for (int round = 0; round < kRounds; round++) {
    const int at = threadIdx.x + round * kThreads;
    if (at >= kVec4s) continue;
#pragma unroll
    for (int j = 0; j < kStreams; j++) {
      const float factor = rsqrtf(squares[j] / Shape::kHidden + eps);
      const float4 v = x[round][j], w = __ldg(weight + j * kVec4s + at);
      storeVec4(normed + 4 * (j * kVec4s + at),
                {v.x * factor * w.x, v.y * factor * w.y, v.z * factor * w.z, v.w * factor * w.w});
    }
  }
}
