// The first GEMM of one token's experts (ops.Experts), straight after its router. Row k of the grid takes choice k, and
// each block finds that expert for itself.
//
//   in: [kK] bf16, weight: [experts, kWeightRows, kK] -> out: [kTopK, kN] bf16
//
// Shape: those of gemv.cuh and moe_route.cuh.
#include "gemv.cuh"
#include "moe_route.cuh"

template <class Shape>
__global__ void __launch_bounds__(Gemv<Shape>::kThreads, Shape::kResident)
    gemv_up(const __grid_constant__ Gemm<Shape> p, const __grid_constant__ Route<Shape> route) {
  using Block = Gemv<Shape>;
  using Input = typename Block::template Inputs<1>;
  constexpr int kOutputs = Shape::kSlabs * Block::kSlabOutputs;
  __shared__ Input input;
  __shared__ typename Block::Sums sums;
  __shared__ int expert;

  if (*p.count == 0) return pdlLeave();
  const int firstColumn = blockIdx.x * kOutputs;
  pdlWait();

  const auto share = Input::load(p.in);
  if (warpId() == blockIdx.x % (Block::kThreads / 32)) {  // so neighbouring blocks use different schedulers
    const int id = route.choose(0).id;
    if (laneId() == blockIdx.y) expert = id;
  }
  input.store(share);
  __syncthreads();

  const Bias bias = p.biasOf(expert, firstColumn + threadIdx.x % kOutputs);
  typename Block::Warp warp(p, expert, firstColumn + Block::slab() * Block::kSlabOutputs);
  warp.multiply(input.steps[0], sums);
  __syncthreads();
  if (threadIdx.x < kOutputs)
    p.storeOne(p.outRow(blockIdx.y), firstColumn + threadIdx.x, sums.finish(p, threadIdx.x, 1, bias));
}
