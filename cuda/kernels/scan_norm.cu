// The gated RMSNorm that ends a scan (ops.GatedNorm):
//
//   out = weight * normalised(in * silu(gate)) if kGateFirst, and otherwise weight * normalised(in) * sigmoid(gate)
//
//   in: [rows, kWidth] f32, gates: the end of [rows, kGatesWidth] bf16, weight: [kWeights] f32
//   -> out: [rows, kWidth] bf16
//
// A warp takes one run of a row, and reads it twice.
//
// Shape: kWidth, kWeights; kGatesWidth, or 0 for no gates; kRun, the channels that are normalised together; kGateFirst;
// kWarps.
#include "activation.cuh"

template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kWarps)
    scan_norm(const int* rows, const float* in, const bf16* gates, const float* weight, float eps, bf16* out) {
  constexpr int kWidth = Shape::kWidth, kRun = Shape::kRun, kRuns = kWidth / kRun;
  constexpr bool kGateFirst = Shape::kGateFirst, kGateLast = Shape::kGatesWidth > 0 && !kGateFirst;
  const int run = blockIdx.x * Shape::kWarps + warpId(), row = run / kRuns, first = run % kRuns * kRun;
  pdlWait();
  if (row >= *rows) return;

  const auto gate = [&](int k) { return Vec8::load(gates + u64(row + 1) * Shape::kGatesWidth - kWidth + k); };
  const auto input = [&](int k) {
    Vec8 x = Vec8::load(in + u64(row) * kWidth + k);
    if (kGateFirst) {
      const Vec8 z = gate(k);
#pragma unroll
      for (int i = 0; i < 8; i++) x.at[i] *= gateBy(z.at[i], z.at[i]);
    }
    return x;
  };
  float squares = 0;
  for (int k = first + 8 * laneId(); k < first + kRun; k += 8 * 32) squares += input(k).squares();
  const float factor = rsqrtf(reduceLanes(squares, Sum()) / kRun + eps);

  for (int k = first + 8 * laneId(); k < first + kRun; k += 8 * 32) {
    Vec8 x = input(k);
    const Vec8 w = Vec8::load(weight + k % Shape::kWeights), z = kGateLast ? gate(k) : Vec8{};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      x.at[i] = x.at[i] * factor * w.at[i];
      if (kGateLast) x.at[i] = gateBy(x.at[i], z.at[i]);
    }
    x.store(out + u64(row) * kWidth + k);
  }
}
