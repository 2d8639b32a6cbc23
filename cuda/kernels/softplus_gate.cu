// Multiplies each run of a row's channels by the softplus of its gate, in place (ops.SoftplusGate). A block takes a
// row.
//
//   gates: [rows, kGates] f32, inOut: [rows, kWidth] bf16
//
// Shape: kGates, kWidth.
#include "activation.cuh"

template <class Shape>
__global__ void softplus_gate(const int* rows, const float* gates, bf16* inOut) {
  constexpr int kWidth = Shape::kWidth, kRun = kWidth / Shape::kGates;
  const u64 row = blockIdx.x;
  pdlWait();
  if (row >= *rows) return;
  gates += row * Shape::kGates, inOut += row * kWidth;
  for (int k = 8 * threadIdx.x; k < kWidth; k += 8 * blockDim.x) {
    Vec8 x = Vec8::load(inOut + k);
#pragma unroll
    for (int i = 0; i < 8; i++) x.at[i] *= softplus(gates[(kRun % 8 ? k + i : k) / kRun]);
    x.store(inOut + k);
  }
}
