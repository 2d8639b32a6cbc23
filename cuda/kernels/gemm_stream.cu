// A GEMM of up to 16 rows, as in decoding, whose time is that of reading the weights. It serves dense layers and,
// grouped by expert, MoE layers. The epilogue may add a bias, accumulate, or apply SwiGLU, for which a matrix has 2 kN
// rows.
//
//   in: [rows, kK] bf16, weight: [experts, kN, kK] bf16 -> out: [rows, kN] = in · weightᵀ
//
// The grid is (16 rows of weights, tiles of input rows). The operands trade sides: the weights are the M side of an
// mma, and eight input rows its N side. Both go straight from global memory into registers, and the first weights are
// loaded while the kernel before still runs. A block's warps split K, so that even a small matrix keeps every
// multiprocessor loading, and add up their sums through shared memory.
//
// Shape: those of gemm.cuh and gemm_stream.cuh; kWarps; kBatch, the steps of 32 channels that a warp loads at once.
#include "gemm_stream.cuh"

template <class Shape>
struct GemmStream {
  using Op = Gemm<Shape>;
  static constexpr int kK = Shape::kK, kTileRows = Shape::kTileRows, kWarps = Shape::kWarps, kBatch = Shape::kBatch;
  static constexpr int kWeightRows = Op::kWeightRows;
  static constexpr bool kGated = Op::kGated, kEarlyTiles = Op::kEarlyTiles;

  static constexpr int kTileOutputs = kGated ? 8 : 16, kRowGroups = kTileRows / 8;  // of eight input rows
  static constexpr int kRoundK = kWarps * kBatch * 32, kRounds = ceilDiv(kK, kRoundK);

  static DEVICE void run(const Op& p, int y) {
    const int warp = warpId(), g = laneId() / 4, t = laneId() % 4, firstColumn = blockIdx.x * kTileOutputs;
    if (!kEarlyTiles) pdlWait();
    const Tile tile = p.tile(y);
    if (y >= p.rowTiles()) return pdlLeave();

    const bf16* weight = p.weight + u64(tile.expert) * kWeightRows * kK;
    const bf16* upper = weight + u64(Op::weightRow(firstColumn + g, false)) * kK;
    const bf16* lower = weight + u64(Op::weightRow(firstColumn + g, true)) * kK;
    const auto channel = [&](int round, int step) { return round * kRoundK + (warp * kBatch + step) * 32 + 8 * t; };
    const auto inside = [](int k) { return kK % kRoundK == 0 || k < kK; };

    uint4 a[kBatch][2];
    const auto loadWeights = [&](int round, int step) {
      const int k = channel(round, step);
      a[step][0] = loadOnce(upper + k, inside(k));
      a[step][1] = loadOnce(lower + k, inside(k));
    };
#pragma unroll
    for (int step = 0; step < kBatch; step++) loadWeights(0, step);

    const bf16* in[kRowGroups];
#pragma unroll
    for (int i = 0; i < kRowGroups; i++) {
      in[i] = 8 * i + g < tile.rows ? p.in + u64(p.inRow(tile.first + 8 * i + g)) * kK : nullptr;
    }
    if (kEarlyTiles) pdlWait();

    float c[kRowGroups][4] = {};
#pragma unroll 1
    for (int round = 0; round < kRounds; round++) {
      uint4 b[kBatch][kRowGroups] = {};
#pragma unroll
      for (int step = 0; step < kBatch; step++) {
#pragma unroll
        for (int i = 0; i < kRowGroups; i++) {
          const int k = channel(round, step);
          if (in[i] && inside(k)) b[step][i] = *reinterpret_cast<const uint4*>(in[i] + k);
        }
      }
#pragma unroll
      for (int step = 0; step < kBatch; step++) {
#pragma unroll
        for (int i = 0; i < kRowGroups; i++) mmaRows(c[i], a[step][0], a[step][1], b[step][i]);
        if (round + 1 < kRounds) loadWeights(round + 1, step);
      }
    }

    __shared__ float sums[kWarps][kTileRows][16 + 4];
#pragma unroll
    for (int i = 0; i < kRowGroups; i++) {
#pragma unroll
      for (int j = 0; j < 4; j++) sums[warp][8 * i + 2 * t + j % 2][g + j / 2 * 8] = c[i][j];
    }
    __syncthreads();
    storeSplitSums<1>(p, tile, firstColumn, sums, 1);
  }
};

template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kWarps) gemm_stream(const __grid_constant__ Gemm<Shape> p) {
  forEachGridRow(p, [&](int y) { GemmStream<Shape>::run(p, y); });
}
