// Turns the steps of ops.DeltaScan into how much of each row of a state a token keeps, in place. Every warp of
// scan_delta would otherwise repeat this.
//
//   steps: [tokens, kHeads, kKeyDim] f32 -> exp(-exp(decayLog[head]) softplus(step)),
//   or with kFloor exp(floor sigmoid(exp(decayLog[head]) step))
//
// A block takes a token, and a thread eight channels at a time.
//
// Shape: kHeads, kKeyDim; kFloor.
#include "activation.cuh"

template <class Shape>
__global__ void scan_decay(const int* tokens, const float* decayLog, float floor, float* steps) {
  constexpr int kWidth = Shape::kHeads * Shape::kKeyDim;
  pdlWait();
  if (blockIdx.x >= *tokens) return;
  float* row = steps + u64(blockIdx.x) * kWidth;
  for (int k = 8 * threadIdx.x; k < kWidth; k += 8 * blockDim.x) {
    const float speed = expf(decayLog[k / Shape::kKeyDim]);
    Vec8 x = Vec8::load(row + k);
#pragma unroll
    for (int i = 0; i < 8; i++)
      x.at[i] = expf(Shape::kFloor ? gateBy(floor, speed * x.at[i]) : -speed * softplus(x.at[i]));
    x.store(row + k);
  }
}
