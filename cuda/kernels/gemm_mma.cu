// A tiled GEMM for any card from sm_80 on. It serves dense layers and, grouped by expert, MoE layers. The epilogue may
// add a bias, accumulate, or apply SwiGLU, for which a matrix has 2 kN rows.
//
//   in: [rows, kK] bf16, weight: [experts, kN, kK] bf16 -> out: [rows, kN] = in · weightᵀ
//
// A warp loads the fragments of 16 channels while it multiplies those of the 16 before, even across a step's barrier.
//
// Shape: that of gemm_mma.cuh, which describes the block.
#include "gemm_mma.cuh"

template <class Shape>
struct MultiplyBF16 {
  using Block = MmaBlock<Shape>;
  static constexpr int kWeightSlabs = Block::kWeightSlabs, kSlices = Shape::kStepK / 16;

  template <int kHeight>
  struct Fragments {
    uint4 inputs[kHeight], weights[kWeightSlabs];

    DEVICE void load(u32 stage, int slice) {
#pragma unroll
      for (int s = 0; s < kHeight; s++) inputs[s] = Block::loadInputs(stage, s, slice);
#pragma unroll
      for (int w = 0; w < kWeightSlabs; w++) weights[w] = Block::loadWeights(stage, w, slice);
    }

    DEVICE void addTo(typename Block::Sums& c) const {
#pragma unroll
      for (int w = 0; w < kWeightSlabs; w++) {
#pragma unroll
        for (int s = 0; s < kHeight; s++) {
          mma(&c[s][Block::sumsAt(w, false)], inputs[s], weights[w].x, weights[w].y);
          mma(&c[s][Block::sumsAt(w, true)], inputs[s], weights[w].z, weights[w].w);
        }
      }
    }
  };

  template <int kHeight>
  static DEVICE void sum(const Gemm<Shape>&, typename Block::Ring& ring, typename Block::Sums& c) {
    Fragments<kHeight> fragments[2] = {};  // zeros stand for the slice before the first
#pragma unroll 1
    for (int step = 0; step < Block::kSteps; step++) {
      const u32 stage = ring.advance();
#pragma unroll
      for (int slice = 0; slice < kSlices; slice++) {
        fragments[slice % 2].load(stage, slice);
        ring.refill(step, slice);
        fragments[1 - slice % 2].addTo(c);
      }
    }
    fragments[1].addTo(c);
  }
};

template <class Shape>
__global__ void __launch_bounds__(MmaBlock<Shape>::kThreads) gemm_mma(const __grid_constant__ Gemm<Shape> p) {
  MmaBlock<Shape>::template run<MultiplyBF16<Shape>>(p);
}
