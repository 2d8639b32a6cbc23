// A tiled GEMM with weights in GGML's blocks, for any card from sm_80 on. It serves dense layers and, grouped by
// expert, MoE layers. The epilogue may add a bias, accumulate, or apply SwiGLU.
//
//   in: [rows, kK] bf16; weight: [experts, kN, kK] in blocks -> out: [rows, kN] = in · weightᵀ
//
// The grid is (tiles of columns, tiles of input rows). Each of a block's four warps decodes kSlabs slabs into its
// registers, a step at a time, and multiplies them by all of the tile's rows. So a weight is decoded once for each
// tile, and the accumulators hold the tile transposed. While a step is multiplied, cp.async brings the next one's
// inputs, and the next stage of weights in the place of that which has just been decoded.
//
// It adds along K in order, so a row's result does not depend on the tile's shape or on the other rows.
//
// Shape: that of block_gemm.cuh; kSlabs.
#include "block_gemm.cuh"

template <class Shape>
struct BlockGemmMma {
  using Op = Gemm<Shape>;
  using Slab = BlockSlab<Shape>;
  static constexpr int kTileRows = Shape::kTileRows, kSlabs = Shape::kSlabs, kMode = Shape::kMode;
  static constexpr int kWarps = 4, kRowGroups = kTileRows / 8, kEnd = Shape::kFirstColumn + Shape::kColumns;
  static constexpr bool kGated = Op::kGated;

  // Shared memory holds two steps of the input rows, and then a stage of each slab.
  static constexpr int kStepVecs = kBlockStepK / 8, kInputVecs = kTileRows * kStepVecs;

  // The places of a tile's rows, in shared memory.
  struct alignas(16) Rows {
    int in[kTileRows];  // negative past the tile's end
    char* out[kTileRows];
  };

  // Returns the place of vector v of a row's group t. A quarter of a warp writes two groups of a row, and reads the
  // same vector of four groups in two rows. Either covers all banks:
  //
  //               t = 0     t = 1     t = 2     t = 3
  //   even rows   0 1 2 3   0 1 2 3   2 3 0 1   2 3 0 1
  //   odd rows    1 0 3 2   1 0 3 2   3 2 1 0   3 2 1 0
  static DEVICE int inputAt(int step, u32 row, int t, int v) {
    return step % 2 * kInputVecs + row * kStepVecs + 4 * t + (v ^ (t & 2) ^ row % 2);
  }

  static DEVICE void copyInputs(const Op& p, uint4* inputs, const Rows& rows, int step) {
    constexpr int kThreadRows = kTileRows * kStepVecs / (32 * kWarps);
    const int t = threadIdx.x / 4 % 4, v = threadIdx.x % 4, k = Slab::channel(step, t, v);
    const int first = threadIdx.x / kStepVecs * kThreadRows;
    const bf16* from = p.in + (Slab::inside(k) ? k : 0);
    int in[kThreadRows];
#pragma unroll
    for (int i = 0; i < kThreadRows; i++) in[i] = rows.in[first + i];
#pragma unroll
    for (int i = 0; i < kThreadRows; i++) {
      const u32 to = sharedAddress(inputs + inputAt(step, first + i % 2, t, v)) + i / 2 * 2 * kStepVecs * 16;
      if (in[i] >= 0) copyAsync(to, from + u64(u32(in[i])) * Shape::kK, Slab::inside(k));
    }
  }

  // Stores a slab's sums. Elements 0 and 1 of c[i] are this lane's upper row of weights times rows 8i + 2t and
  // 8i + 2t + 1 of the tile, and the next two its lower.
  static DEVICE void storeTwoRows(const Op& p, Tile tile, const Rows& rows, int first, const int (&columns)[kSlabs],
                                  const Bias (&biases)[kSlabs][2], const float (&c)[kSlabs][4]) {
    constexpr bool kPairs = !kGated && (Shape::kN | Shape::kFirstColumn | kEnd) % 2 == 0;
#pragma unroll
    for (int j = 0; j < 2; j++) {
      if (first + j >= tile.rows) break;
      char* out = rows.out[first + j];
      const float scale = p.scaleOf(tile.first + first + j);
#pragma unroll
      for (int s = 0; s < kSlabs; s++) {
        if (columns[s] >= kEnd) break;
        const float upper = kBlockSumFactor * c[s][j], lower = kBlockSumFactor * c[s][2 + j];
        const float2 value{p.finish(scale, biases[s][0], upper, lower), p.finish(scale, biases[s][1], lower, 0)};
        if constexpr (kPairs && kMode == kStoreBF16) {
          reinterpret_cast<u32*>(out)[columns[s] / 2] = packBF16(value.x, value.y);
        } else if constexpr (kPairs) {
          Op::storeTwo(out, columns[s], value);
        } else {
          Op::storeOne(out, columns[s], value.x);
          if (!kGated && columns[s] + 1 < kEnd) Op::storeOne(out, columns[s] + 1, value.y);
        }
      }
    }
  }

  static DEVICE void run(const Op& p) {
    extern __shared__ __align__(128) uint4 inputs[];
    __shared__ Rows rows;
    const int warp = warpId(), g = laneId() / 4, t = laneId() % 4;
    pdlWait();
    if (blockIdx.y >= p.rowTiles()) return;
    const Tile tile = p.tile(blockIdx.y);
    if (const int row = threadIdx.x; row < tile.rows) {
      rows.in[row] = p.inRow(tile.first + row), rows.out[row] = p.outRow(tile.first + row);
    } else if (row < kTileRows) {
      rows.in[row] = -1;
    }

    const auto firstColumn = [&](int s) { return ((blockIdx.x * kWarps + warp) * kSlabs + s) * Slab::kOutputs; };
    const auto weightsOf = [&](int s) {
      return reinterpret_cast<unsigned char*>(inputs + 2 * kInputVecs) + (warp * kSlabs + s) * Slab::kBytes;
    };
    Slab slabs[kSlabs];
#pragma unroll
    for (int s = 0; s < kSlabs; s++) {
      slabs[s].find(p, tile.expert, firstColumn(s));
      slabs[s].copy(weightsOf(s), 0);
    }
    __syncthreads();
    copyInputs(p, inputs, rows, 0);
    commitCopies();

    float c[kRowGroups][kSlabs][4] = {};
#pragma unroll 1
    for (int step = 0; step < Slab::kSteps; step++) {
      const int stage = step / Slab::kStageSteps, next = step + 1;
      awaitCopies<0>();
      __syncthreads();
      if (next < Slab::kSteps) copyInputs(p, inputs, rows, next);
      typename Slab::Groups weights[kSlabs];
#pragma unroll
      for (int s = 0; s < kSlabs; s++) weights[s] = slabs[s].decode(weightsOf(s), stage, step % Slab::kStageSteps);
      if (next < Slab::kSteps && next % Slab::kStageSteps == 0) {
        __syncwarp();
#pragma unroll
        for (int s = 0; s < kSlabs; s++) slabs[s].copy(weightsOf(s), stage + 1);
      }
      commitCopies();
#pragma unroll
      for (int v = 0; v < 4; v++) {
        uint4 upper[kSlabs], lower[kSlabs];
#pragma unroll
        for (int s = 0; s < kSlabs; s++) upper[s] = weights[s].upper.vec(v), lower[s] = weights[s].lower.vec(v);
#pragma unroll
        for (int i = 0; i < kRowGroups; i++) {
          if (i % 4 == 0 && i > 0 && 8 * i >= tile.rows) break;
          const uint4 b = inputs[inputAt(step, g, t, v) + 8 * i * kStepVecs];
#pragma unroll
          for (int s = 0; s < kSlabs; s++) mmaRows(c[i][s], upper[s], lower[s], b);
        }
      }
    }

    int columns[kSlabs];
    Bias biases[kSlabs][2];
#pragma unroll
    for (int s = 0; s < kSlabs; s++) {
      columns[s] = Shape::kFirstColumn + firstColumn(s) + Slab::column(false);
      biases[s][0] = p.biasOf(tile.expert, columns[s]), biases[s][1] = p.biasOf(tile.expert, columns[s] + 1);
    }
#pragma unroll
    for (int i = 0; i < kRowGroups; i++) storeTwoRows(p, tile, rows, 8 * i + 2 * t, columns, biases, c[i]);
  }
};

template <class Shape>
__global__ void __launch_bounds__(128) block_gemm_mma(const __grid_constant__ Gemm<Shape> p) {
  BlockGemmMma<Shape>::run(p);
}
