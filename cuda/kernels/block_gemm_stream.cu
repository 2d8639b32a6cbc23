// A GEMM of up to 32 rows a tile, with weights in GGML's blocks, whose time is that of reading them. It serves dense
// layers and, grouped by expert, MoE layers. The epilogue may add a bias, accumulate, or apply SwiGLU.
//
//   in: [rows, kK] bf16; weight: [experts, kN, kK] in blocks -> out: [rows, kN] = in · weightᵀ
//
// The grid is (slabs, tiles of input rows). A block's warps take the slab's stages in turn, each through a ring of its
// own in shared memory, and add up their sums at the end. The first stages are copied while the kernel before still
// runs. Inputs go straight from global memory to registers.
//
// Shape: that of block_gemm.cuh; kWarps; kRing, the stages that a warp has on their way.
#include "block_gemm.cuh"

template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kWarps) block_gemm_stream(const __grid_constant__ Gemm<Shape> p) {
  using Slab = BlockSlab<Shape>;
  constexpr int kTileRows = Shape::kTileRows, kWarps = Shape::kWarps, kRing = Shape::kRing;
  constexpr int kRowGroups = kTileRows / 8;  // of eight input rows
  constexpr bool kEarlyTiles = Gemm<Shape>::kEarlyTiles;

  extern __shared__ uint4 rings[];
  const int warp = warpId(), g = laneId() / 4, t = laneId() % 4, firstColumn = blockIdx.x * Slab::kOutputs;
  if (!kEarlyTiles) pdlWait();
  const Tile tile = p.tile(blockIdx.y);
  if (blockIdx.y >= p.rowTiles()) return pdlLeave();

  Slab slab;
  slab.find(p, tile.expert, firstColumn);
  const auto slotOf = [&](int round) {
    return reinterpret_cast<unsigned char*>(rings) + (warp * kRing + round % kRing) * Slab::kBytes;
  };
  const auto copy = [&](int round) {
    if (round * kWarps + warp < Slab::kStages) slab.copy(slotOf(round), round * kWarps + warp);
    commitCopies();
  };
#pragma unroll
  for (int round = 0; round < kRing; round++) copy(round);

  const bf16* in[kRowGroups];
#pragma unroll
  for (int i = 0; i < kRowGroups; i++)
    in[i] = p.in + u64(p.inRow(tile.first + min(8 * i + g, tile.rows - 1))) * Shape::kK;
  if (kEarlyTiles) pdlWait();

  float c[kRowGroups][4] = {};
#pragma unroll 1
  for (int round = 0, stage = warp; stage < Slab::kStages; round++, stage += kWarps) {
    const auto inputs = [&](int step, int v, int i) {
      const int k = Slab::channel(stage * Slab::kStageSteps + step, t, v);
      return Slab::inside(k) ? *reinterpret_cast<const uint4*>(in[i] + k) : uint4{};
    };
    // The first eight rows are all that most tiles have. They are loaded while the weights arrive.
    uint4 firstRows[Slab::kStageSteps][4];
#pragma unroll
    for (int i = 0; i < 4 * Slab::kStageSteps; i++) firstRows[i / 4][i % 4] = inputs(i / 4, i % 4, 0);
    awaitCopies<kRing - 1>();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < Slab::kStageSteps; step++) {
      const typename Slab::Groups weights = slab.decode(slotOf(round), stage, step);
      if (step == Slab::kStageSteps - 1) {
        __syncwarp();
        copy(round + kRing);
      }
      uint4 upper[4], lower[4];
#pragma unroll
      for (int v = 0; v < 4; v++) {
        upper[v] = weights.upper.vec(v), lower[v] = weights.lower.vec(v);
        mmaRows(c[0], upper[v], lower[v], firstRows[step][v]);
      }
#pragma unroll
      for (int i = 1; i < kRowGroups; i++) {
        if (8 * i >= tile.rows) break;
#pragma unroll
        for (int v = 0; v < 4; v++) mmaRows(c[i], upper[v], lower[v], inputs(step, v, i));
      }
    }
  }

  __shared__ float sums[kWarps][kTileRows][16 + 4];
#pragma unroll
  for (int i = 0; i < kRowGroups; i++) {
#pragma unroll
    for (int j = 0; j < 4; j++)
      sums[warp][8 * i + 2 * t + j % 2][Slab::column(j / 2) + (Slab::kGated ? j / 2 * 8 : 0)] = c[i][j];
  }
  __syncthreads();
  constexpr int kLaterColumns = Shape::kN - Shape::kFirstColumn - Shape::kColumns;
  storeSplitSums<1, kLaterColumns>(p, tile, Shape::kFirstColumn + firstColumn, sums, kBlockSumFactor);
}
