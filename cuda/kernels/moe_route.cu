// Picks each token's top-k experts and their weights (ops.Route), with a warp for each token.
//
//   logits: [rows, kExperts] f32 -> ids: [rows, kTopK] i32, weights: [rows, kTopK] f32
//
// Shape: that of moe_route.cuh, which does the work.
#include "moe_route.cuh"

template <class Shape>
__global__ void moe_route(const int* rows, Route<Shape> r) {
  const int row = blockIdx.x * (blockDim.x / 32) + warpId(), live = *rows;
  pdlWait();
  if (row < live) r.run(row);
}
