// A tiled GEMM on Hopper's FP8 tensor cores. It serves dense layers and, grouped by expert, MoE layers. The epilogue
// may add a bias, accumulate, or apply SwiGLU, for which a matrix has 2 kN rows.
//
//   in: [rows, kK] e4m3, inScales: [rows, ceil(kK/128)] f32
//   weight: [experts, kN, kK] e4m3, scales: [experts, ceil(kN/kBand), ceil(kK/128)] f32
//   -> out: [rows, kN] = in · weightᵀ; with kFP8Out in e4m3, and outScales: [rows, ceil(kN/128)] f32
//
// The tensor cores sum one panel, which is 128 channels with one pair of scales, and the CUDA cores scale that sum and
// add it to the total. While one warpgroup does that, the other has the tensor cores, but not for long: all else that
// comes between two panels' products leaves them idle.
//
// Shape: that of gemm_wgmma.cuh, which describes the block.
#include "gemm_wgmma.cuh"

// wgmmaSharedFP8 is wgmmaShared for e4m3, with K = 32.
#define DEFINE_SHARED_FP8(n, count, operands, flag)                                                          \
  DEVICE void wgmmaSharedFP8(float (&c)[count], u64 a, u64 b, bool add) {                                    \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag                                                  \
                 ", 0;\n"                                                                                    \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" NAMES_##count "}, " operands   \
                                                                                            ", add, 1, 1; }" \
                 : BIND_##count(0)                                                                           \
                 : "l"(a), "l"(b), "r"(int(add)));                                                           \
  }
DEFINE_SHARED_FP8(16, 8, "%8, %9", "%10")
DEFINE_SHARED_FP8(32, 16, "%16, %17", "%18")
DEFINE_SHARED_FP8(64, 32, "%32, %33", "%34")
DEFINE_SHARED_FP8(128, 64, "%64, %65", "%66")

template <class Shape>
struct MultiplyFP8 {
  using Block = WgmmaBlock<Shape>;
  static constexpr int kTileRows = Shape::kTileRows, kTileColumns = Shape::kTileColumns, kPanels = Shape::kPanels;
  static constexpr int kScaleColumns = Block::kScaleColumns;
  // The registers hold a tile's totals, and a panel's sums for one piece of its columns.
  static constexpr int kPieceColumns = kTileColumns < 128 ? kTileColumns : 128, kPieces = kTileColumns / kPieceColumns;
  // A lane has two neighbouring columns of every eight. So many of its columns in a row share a scale.
  static constexpr int kShare = kScaleColumns >= 8 ? kScaleColumns / 4 : 1, kLaneScales = kPieceColumns / 4 / kShare;
  // A few scales are read while the tensor cores work. For many, the registers are lacking.
  static constexpr bool kFewScales = kLaneScales <= 4;
  // The largest tiles are bound by the tensor cores. Registers allowing, they unroll a lap of the ring, and try for
  // each stage while the products of the one before are under way.
  static constexpr bool kWholeLaps = Block::kSteps % Shape::kStages == 0;
  static constexpr bool kLooksAhead =
      kTileRows == 128 && kTileColumns == 256 && kFewScales && (!Shape::kGather || kWholeLaps);
  static constexpr int kStages = Shape::kStages, kUnrolledSteps = kLooksAhead ? kStages : 1;

  static DEVICE void tile(float (&c)[kTileColumns / 2], Ring<kStages>& ring, int warp) {
    const int row = (16 * warp + laneId() / 4) % kTileRows, t = laneId() % 4;
    float sums[kPieceColumns / 2];
#pragma unroll
    for (int i = 0; i < kTileColumns / 2; i++) c[i] = 0;
    // `uniform` keeps the compiler from finding this address anew in each step.
    const u32 firstPanel = uniform(sharedAddress(Block::shared().panels));
    const u64 firstIn = wgmmaDescriptor(firstPanel + warp / 4 * 64 * kPanelRowBytes);
    const u64 firstWeights = wgmmaDescriptor(firstPanel + Block::kInBytes);
    bool acquired = false;
#pragma unroll kUnrolledSteps
    for (int step = 0; step < Block::kSteps; step++, ring.advance()) {
      if (kLooksAhead && kWholeLaps) ring.slot = step % kStages;  // as it is, but now a constant
      if (!acquired) Block::acquire(ring);
#pragma unroll
      for (int i = 0; i < kPanels; i++) {
        const u32 panelVecs = (ring.slot * kPanels + i) * u32(sizeof(typename Block::Panel) / 16);
        const auto& scales = Block::shared().scales[ring.slot][i];
        const u64 a = firstIn + panelVecs;
        const float rowScales[] = {scales.rows[row], scales.rows[kTileRows > 8 ? row + 8 : row]};
#pragma unroll
        for (int piece = 0; piece < kPieces; piece++) {
          const u64 b = firstWeights + panelVecs + piece * kPieceColumns * kPanelRowBytes / 16;
          fenceRegisters(sums);
          wgmmaFence();
#pragma unroll
          for (int vec = 0; vec < 8; vec += 2) wgmmaSharedFP8(sums, a + vec, b + vec, vec > 0);
          wgmmaCommit();
          const bool last = i == kPanels - 1 && piece == kPieces - 1;
          if (kLooksAhead && last) acquired = Block::tryAcquireNext(ring);
          if (!kFewScales) wgmmaWait<0>();
          float columnScales[kLaneScales];
#pragma unroll
          for (int j = 0; j < kLaneScales; j++) {
            const int column = kShare > 1 ? j * kScaleColumns : j / 2 * 8 + 2 * t + j % 2;
            columnScales[j] = scales.columns[(piece * kPieceColumns + column) / kScaleColumns];
          }
          if (kFewScales) wgmmaWait<0>();
          fenceRegisters(sums);
          if (last && kFewScales) Block::release(ring.slot);
#pragma unroll
          for (int j = 0; j < kPieceColumns / 2; j++) {
            float& total = c[piece * kPieceColumns / 2 + j];
            total = fmaf(sums[j], rowScales[j / 2 % 2] * columnScales[(j / 4 * 2 + j % 2) / kShare], total);
          }
          if (last && !kFewScales) Block::release(ring.slot);
        }
      }
    }
  }
};

template <class Shape>
__global__ void __cluster_dims__(Shape::kCluster, 1, 1) __launch_bounds__(WgmmaBlock<Shape>::kThreads, 1)
    gemm_fp8(const __grid_constant__ Gemm<Shape> p, const __grid_constant__ TensorMap weights,
             const __grid_constant__ TensorMap inputs, const __grid_constant__ TensorMap out, float* outScales,
             u32* claims) {
  WgmmaBlock<Shape>::template run<MultiplyFP8<Shape>>(p, weights, inputs, out, outScales, claims);
}
