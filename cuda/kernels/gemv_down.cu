// The second GEMM of one token's experts, after gemv_up. A block takes the same 16 columns of all the chosen experts,
// so it can also add their weighted sum to the residual stream (ops.Combine).
//
//   in: [kTopK, kK] bf16, weight: [experts, kN, kK] -> out: [kTopK, kN] bf16, stream: [kN] f32
//
// Each block routes the token again, and loads its first weights, while gemv_up runs. The first block stores the route.
//
// Shape: those of gemv.cuh, with a slab for each choice, and of moe_route.cuh; kCombine.
#include "gemv.cuh"
#include "moe_route.cuh"

template <class Shape>
__global__ void __launch_bounds__(Gemv<Shape>::kThreads, Shape::kResident)
    gemv_down(const __grid_constant__ Gemm<Shape> p, const __grid_constant__ Route<Shape> route, u32* touched,
              float* stream, float scale) {
  using Block = Gemv<Shape>;
  constexpr int kTopK = Shape::kTopK, kColumns = Block::kSlabOutputs;
  using Inputs = typename Block::template Inputs<kTopK>;
  static_assert(Shape::kSlabs == kTopK);
  __shared__ Inputs inputs;
  __shared__ typename Block::Sums sums;
  __shared__ int experts[32];
  __shared__ float weights[32], outputs[kTopK][kColumns];

  if (*p.count == 0) return pdlLeave();
  if (warpId() == 0) {
    const auto choice = route.choose(0);
    experts[laneId()] = choice.id, weights[laneId()] = route.weigh(0, choice);
  }
  __syncthreads();

  // The first threads each finish an output of one choice.
  const int choice = min(threadIdx.x / kColumns, kTopK - 1), column = blockIdx.x * kColumns + threadIdx.x % kColumns;
  const bool finishes = threadIdx.x < kTopK * kColumns && column < Shape::kN;
  const bool combines = Shape::kCombine && finishes && choice == 0;
  const float residual = combines ? stream[column] : 0;
  const Bias bias = p.biasOf(experts[choice], column);
  typename Block::Warp warp(p, experts[Block::slab()], blockIdx.x * kColumns);
  pdlWait();

  inputs.store(Inputs::load(p.in));
  if (blockIdx.x == 0 && warpId() == 0) {
    route.store(0, experts[laneId()], weights[laneId()]);
    if (laneId() == 0) atomicAdd(touched, kTopK);
  }
  __syncthreads();
  warp.multiply(inputs.steps[Block::slab()], sums);
  __syncthreads();
  if (finishes) {
    const float output = unpackBF16(packBF16(sums.finish(p, threadIdx.x, 1, bias), 0)).x;
    p.storeOne(p.outRow(choice), column, output);
    outputs[choice][threadIdx.x % kColumns] = output;
  }
  __syncthreads();
  if (combines) {
    float sum = 0;
#pragma unroll
    for (int k = 0; k < kTopK; k++) sum = fmaf(weights[k], outputs[k][threadIdx.x], sum);
    stream[column] = fmaf(scale, sum, residual);
  }
}
