// A tiled GEMM for Hopper, with weights of 8 bits. It serves dense layers and, grouped by expert, MoE layers. The
// epilogue may add a bias, accumulate, or apply SwiGLU, for which a matrix has 2 kN rows.
//
//   in: [rows, kK] bf16; weight: [experts, kN, kK] in a format of quant_gemm.cuh, with scales
//   -> out: [rows, kN] = in · weightᵀ
//
// Blocks are persistent, and their warps are specialised and joined by a ring of stages of 128 channels in shared
// memory:
//
//   - one thread loads the quantised weights by TMA;
//   - two warps copy input rows by cp.async, gathering an expert's rows if need be;
//   - each of kGroups warpgroups dequantises 64 rows of weights to BF16 in its registers, and multiplies them by all of
//     the tile's input rows.
//
// wgmma takes only its left operand from registers, so the weights are on the left and the accumulators hold the tile
// transposed. It adds along K in order, so a row's result does not depend on the tile's shape or on the other rows.
//
// Shape: that of quant_gemm.cuh; kGroups; kStages; kRowsFirst, the order of the tiles.
#include "quant_gemm.cuh"
#include "wgmma.cuh"

template <class Shape>
struct QuantGemmWgmma {
  using Op = Gemm<Shape>;
  using Q = Quant<Shape>;
  using Scale = typename Q::Scale;
  using StoredScale = typename Q::StoredScale;
  using ScaleRow = typename Q::ScaleRow;
  static constexpr int kK = Shape::kK, kN = Shape::kN, kTileRows = Shape::kTileRows, kGroup = Shape::kGroup;
  static constexpr int kGroups = Shape::kGroups, kStages = Shape::kStages;
  static constexpr bool kScatter = Shape::kScatter;
  static constexpr bool kRowsFirst = Shape::kRowsFirst;
  static constexpr int kWeightRows = Op::kWeightRows;
  static constexpr bool kGated = Op::kGated;
  static constexpr int kInRowBytes = Q::kInRowBytes, kBlocks = Q::kBlocks;
  static constexpr int kScaleBytes = Q::kScaleBytes;

  static_assert(Q::kBits == 8, "a stage's weights are a panel");

  // The warps that multiply come first, then those that copy input rows, and then one that fetches weights.
  static constexpr int kMultiplyingWarps = 4 * kGroups, kCopyingThreads = 64;
  static constexpr int kThreads = 32 * kMultiplyingWarps + kCopyingThreads + 32;
  static constexpr int kTileColumns = 64 * kGroups, kTileOutputs = kGated ? kTileColumns / 2 : kTileColumns;
  static constexpr int kStageK = 128, kSteps = ceilDiv(kK, kStageK), kPanels = 2;
  static constexpr int kPanelBytes = kTileRows * kPanelRowBytes, kWeightBytes = kTileColumns * kPanelRowBytes;

  struct Pipeline {
    MBarrier full[kStages], empty[kStages];
  };

  // A stage is its panels of input rows, and then its weights.
  static DEVICE u32 inAddress(int stage) { return alignedShared() + stage * (kPanels * kPanelBytes + kWeightBytes); }
  static DEVICE u32 weightAddress(int stage) { return inAddress(stage) + kPanels * kPanelBytes; }

  // Has the L2 cache fetch the scales of a box of weights, which are read one step ahead at most.
  static DEVICE void prefetchScales(const Op& p, int expert, int firstColumn, int firstRow) {
    const int rows = min(kTileOutputs, kN - firstColumn);
    const u64 begin = ScaleRow(expert, firstRow).first, end = ScaleRow(expert, firstRow + rows - 1).first + kBlocks;
    const u64 from = (u64(p.scales) + begin * kScaleBytes + 15) & ~15ull,
              to = (u64(p.scales) + end * kScaleBytes) & ~15ull;
    if (from < to) prefetch(reinterpret_cast<const void*>(from), to - from);
  }

  static DEVICE void fetchWeights(const Op& p, const TensorMap& weights, Pipeline& pipe) {
    Ring<kStages> ring;
    forEachTile<kTileOutputs, kRowsFirst>(p, [&](Tile tile, int firstColumn) {
      prefetchScales(p, tile.expert, firstColumn, firstColumn);
      if (kGated) prefetchScales(p, tile.expert, firstColumn, kN + firstColumn);
      const int row = tile.expert * kWeightRows + firstColumn;
      for (int step = 0; step < kSteps; step++, ring.advance()) {
        MBarrier& full = pipe.full[ring.slot];
        pipe.empty[ring.slot].await(ring.lap ^ 1);
        full.arriveExpecting(kWeightBytes);
        tmaLoad(weightAddress(ring.slot), weights, step * kPanelK, row, full);
        if (kGated) tmaLoad(weightAddress(ring.slot) + kWeightBytes / 2, weights, step * kPanelK, row + kN, full);
      }
    });
  }

  static DEVICE void copyInputs(const Op& p, Pipeline& pipe, int thread) {
    const int firstRow = thread / 8, vec = thread % 8;
    Ring<kStages> ring;
    forEachTile<kTileOutputs, kRowsFirst>(p, [&](Tile tile, int) {
      const auto inRow = [&](int row) { return u64(p.inRow(tile.first + min(row, tile.rows - 1))); };
      const char* rows[kTileRows / 8];
#pragma unroll
      for (int i = 0; i < kTileRows / 8; i++)
        rows[i] = reinterpret_cast<const char*>(p.in) + inRow(firstRow + 8 * i) * kInRowBytes;
#pragma unroll 1
      for (int step = 0; step < kSteps; step++, ring.advance()) {
        pipe.empty[ring.slot].await(ring.lap ^ 1);
#pragma unroll
        for (int panel = 0; panel < kPanels; panel++) {
          const int byte = (step * kPanels + panel) * kPanelRowBytes + 16 * vec;
          const bool inside = kK % kStageK == 0 || byte < kInRowBytes;
          const u32 to = inAddress(ring.slot) + panel * kPanelBytes + panelOffset(firstRow, vec);
#pragma unroll
          for (int i = 0; i < kTileRows / 8; i++) {
            if (firstRow + 8 * i < tile.rows)
              copyAsync(to + 8 * i * kPanelRowBytes, rows[i] + (inside ? byte : 0), inside);
          }
        }
        pipe.full[ring.slot].arriveAfterCopies();
      }
    });
    commitCopies();
    awaitCopies<0>();
  }

  // A warp's 16 rows of weights: eight from `upper` on and eight from `lower` on, counted within the tile.
  struct Slab {
    int upper, lower;

    DEVICE Slab(int warp) : upper(kGated ? 8 * warp : 16 * warp), lower(upper + (kGated ? kTileOutputs : 8)) {}

    // Returns the operands of four wgmma, which cover half a stage. Lane (g, t) has the scales of channels 32t
    // on.
    DEVICE void dequantizeHalf(uint4 (&a)[4], u32 weights, int half, const Scale (&scales)[2]) const {
#pragma unroll
      for (int run = 0; run < 2; run++) {
        u32 pairs[2][4];
#pragma unroll
        for (int row = 0; row < 2; row++) {
          const auto shared = [&](u32 own) {
            return kGroup % kStageK == 0 ? own : __shfl_sync(kAllLanes, own, 2 * half + run, 4);
          };
          const Scale scale{shared(scales[row].factor), Q::kZeros ? shared(scales[row].offset) : 0};
#pragma unroll
          for (int i = 0; i < 4; i++) {
            const u32 chunk = weights + panelOffset((row ? lower : upper) + laneId() / 4, 4 * half + 2 * run + i / 2);
            pairs[row][i] = Q::dequantize(loadHalfWord(chunk + i % 2 * 8 + 2 * (laneId() % 4)), 0, scale);
          }
        }
        a[2 * run] = {pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]};
        a[2 * run + 1] = {pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]};
      }
    }
  };

  // Stores sums whose columns are the tile's rows: elements 4j and 4j + 1 are this lane's upper row of weights times
  // rows 8j + 2t and 8j + 2t + 1, and the next two its lower.
  static DEVICE void storeTransposed(const Op& p, Tile tile, int column, const float (&c)[kTileRows / 2]) {
    u64 scattered[ceilDiv(kTileRows, 32)];
#pragma unroll
    for (int i = 0; kScatter && i < ceilDiv(kTileRows, 32); i++) {
      scattered[i] = u64(p.outRow(tile.first + min(32 * i + laneId(), tile.rows - 1)));
    }
    const Bias biases[] = {p.biasOf(tile.expert, column), p.biasOf(tile.expert, column + 8)};
#pragma unroll
    for (int i = 0; i < kTileRows / 4; i++) {
      const int row = i / 2 * 8 + 2 * (laneId() % 4) + i % 2;
      char* out = kScatter ? reinterpret_cast<char*>(__shfl_sync(kAllLanes, scattered[i / 8], row))
                           : p.outRow(tile.first + row);
      if (row >= tile.rows) continue;
      const float scale = p.scaleOf(tile.first + row);
      const float upper = Q::kSumFactor * c[i / 2 * 4 + i % 2], lower = Q::kSumFactor * c[i / 2 * 4 + i % 2 + 2];
      Op::storeOne(out, column, p.finish(scale, biases[0], upper, lower));
      if (!kGated) Op::storeOne(out, column + 8, p.finish(scale, biases[1], lower, 0));
    }
  }

  static DEVICE void multiplyTiles(const Op& p, Pipeline& pipe, int warp) {
    const Slab slab(warp);
    const int t = laneId() % 4;
    const auto release = [&](int slot) {
      __syncwarp();
      if (laneId() == 0) pipe.empty[slot].arrive();
    };
    Ring<kStages> ring;
    forEachTile<kTileOutputs, kRowsFirst>(p, [&](Tile tile, int firstColumn) {
      const int column = firstColumn + slab.upper + laneId() / 4;
      const ScaleRow rows[] = {{tile.expert, Op::weightRow(column, 0)}, {tile.expert, Op::weightRow(column, 1)}};
      StoredScale next[] = {rows[0].at(p, 32 * t), rows[1].at(p, 32 * t)};
      float c[kTileRows / 2] = {};
      uint4 a[2][4];
      int previous = 0;
#pragma unroll 1
      for (int step = 0; step < kSteps; step++, ring.advance()) {
        pipe.full[ring.slot].await(ring.lap);
        fenceAsyncProxy();  // it waits for earlier loads, so those of the next scales come after it
        Scale scales[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
          scales[i] = next[i].prepared();
          next[i] = rows[i].at(p, (step + 1) * kStageK + 32 * t);
        }
        const u32 weights = weightAddress(ring.slot);
        const u64 b = wgmmaDescriptor(inAddress(ring.slot));
        // One half is dequantised while the other is multiplied.
#pragma unroll
        for (int half = 0; half < 2; half++) {
          slab.dequantizeHalf(a[half], weights, half, scales);
          wgmmaFence();
#pragma unroll
          for (int i = 0; i < 4; i++) wgmmaRegisters(c, a[half][i], b + half * kPanelBytes / 16 + 2 * i, true);
          wgmmaCommit();
          wgmmaWait<1>();
          if (half == 0 && step > 0) release(previous);
        }
        previous = ring.slot;
      }
      wgmmaWait<0>();
      fenceRegisters(c);
      release(previous);
      storeTransposed(p, tile, column, c);
    });
  }

  static DEVICE void run(const Op& p, const TensorMap& weights) {
    __shared__ Pipeline pipe;
    if (threadIdx.x < kStages) {
      pipe.full[threadIdx.x].init(1 + kCopyingThreads);
      pipe.empty[threadIdx.x].init(kMultiplyingWarps);
      fenceAsyncProxy();
    }
    if (threadIdx.x == kThreads - 32) prefetch(weights);
    __syncthreads();

    const int warp = warpId();
    if (warp < kMultiplyingWarps) {
      pdlWait();
      multiplyTiles(p, pipe, warp);
    } else if (warp < kThreads / 32 - 1) {
      pdlWait();
      copyInputs(p, pipe, threadIdx.x - 32 * kMultiplyingWarps);
    } else if (laneId() == 0) {
      if (!Op::kEarlyTiles) pdlWait();
      fetchWeights(p, weights, pipe);
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(QuantGemmWgmma<Shape>::kThreads, 1)
    quant_gemm_wgmma(const __grid_constant__ Gemm<Shape> p, const __grid_constant__ TensorMap weights) {
  QuantGemmWgmma<Shape>::run(p, weights);
}
