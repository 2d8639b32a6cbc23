// What the kernels of gated residual streams share.
#pragma once
#include "activation.cuh"

// Adds up several values over the block at once, in a fixed order, and gives every thread the sums. A kernel may call
// it once.
template <int kThreads, int n>
DEVICE void sumOverBlock(float (&x)[n]) {
  __shared__ float parts[n][kThreads / 32];
#pragma unroll
  for (int i = 0; i < n; i++) {
    x[i] = reduceLanes(x[i], Sum());
    if (laneId() == 0) parts[i][threadIdx.x / 32] = x[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < n; i++) x[i] = reduceLanes(laneId() < kThreads / 32 ? parts[i][laneId()] : 0, Sum());
}
