// How a product for Hopper gives each warp its job. The jobs are joined by a ring of stages in shared memory.
#pragma once
#include "hopper.cuh"
#include "product.cuh"

constexpr int kCopyingThreads = 64;

// The warps that multiply come first, then those that copy input rows, and then one that fetches weights.
DEVICE constexpr int threadsFor(int multiplyingWarps) { return 32 * multiplyingWarps + kCopyingThreads + 32; }

template <int kMultiplyingWarps, auto multiply, auto copyInputs, auto fetchWeights, class Pipeline>
DEVICE void takeRoles(const Product& p, const TensorMap& weights, Pipeline& pipe) {
  constexpr int kThreads = threadsFor(kMultiplyingWarps);
  if (threadIdx.x < kStages) {
    pipe.full[threadIdx.x].init(1 + kCopyingThreads);
    pipe.empty[threadIdx.x].init(kMultiplyingWarps);
    fenceAsync();
  }
  if (threadIdx.x == kThreads - 32) prefetch(weights);
  __syncthreads();

  const int warp = warpId();
  if (warp < kMultiplyingWarps) {
    followPrevious();
    multiply(p, pipe, warp);
  } else if (warp < kThreads / 32 - 1) {
    followPrevious();
    copyInputs(p, pipe, threadIdx.x - 32 * kMultiplyingWarps);
  } else if (laneId() == 0) {
    if (!kEarlyTiles) followPrevious();
    fetchWeights(p, weights, pipe);
  }
}
