// A tiled BF16 GEMM for Hopper. It serves dense layers and, grouped by expert, MoE layers. The epilogue may add a bias,
// accumulate, or apply SwiGLU, for which a matrix has 2 kN rows.
//
//   in: [rows, kK] bf16, weight: [experts, kN, kK] bf16 -> out: [rows, kN] = in · weightᵀ
//
// Shape: that of gemm_wgmma.cuh, which describes the block.
#include "gemm_wgmma.cuh"

template <class Shape>
struct MultiplyBF16 {
  using Block = WgmmaBlock<Shape>;

  static DEVICE void tile(float (&c)[Shape::kTileColumns / 2], Ring<Shape::kStages>& ring, int warp) {
    Block::multiplyStages(ring, [&](const auto& panel, bool first) {
      const u64 a = wgmmaDescriptor(sharedAddress(panel.in) + warp / 4 * 64 * kPanelRowBytes);
      const u64 b = wgmmaDescriptor(sharedAddress(panel.weights));
#pragma unroll
      for (int vec = 0; vec < 8; vec += 2) wgmmaShared(c, a + vec, b + vec, !first || vec > 0);
    });
    fenceRegisters(c);
  }
};

template <class Shape>
__global__ void __cluster_dims__(Shape::kCluster, 1, 1) __launch_bounds__(WgmmaBlock<Shape>::kThreads, 1)
    gemm_wgmma(const __grid_constant__ Gemm<Shape> p, const __grid_constant__ TensorMap weights,
               const __grid_constant__ TensorMap inputs, const __grid_constant__ TensorMap out, float* outScales,
               u32* claims) {
  WgmmaBlock<Shape>::template run<MultiplyBF16<Shape>>(p, weights, inputs, out, outScales, claims);
}
