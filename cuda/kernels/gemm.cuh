// What the GEMM kernels share: finding a tile's rows, and the epilogue. They serve dense layers (ops.Linear) and,
// grouped by expert, MoE layers (ops.Experts).
//
//   in: [rows, kK] bf16, weight: [experts, kWeightRows, kK] -> out: [rows, kN] = in · weightᵀ
//
// A row of weights makes a column of the output. With SwiGLU there are two for each: kN gate rows, then kN up rows.
//
// Shape:
//   kK, kN
//   kTileRows           the most rows of `in` in a tile
//   kMode               what the epilogue does with a sum; kBias adds a bias first
//   kRowGates           each row is scaled by the sigmoid of its gate (ops.Linear.Gate)
//   kLimited            gpt-oss's clamped SwiGLU (ops.Experts.Limit); with kClampOnly, DeepSeek-V4's
//   kActivation         as ops.Activation
//   kCapped             a tanh keeps the outputs within the limit (ops.Linear.Cap)
//   kGrouped            tiles come from a table that moe_group has made, and each names its expert
//   kGather, kScatter   the rows of `in`, and of `out`, are found through tables
#pragma once
#include "activation.cuh"
#include "gemm_tile.cuh"
#include "mma.cuh"

enum { kStoreBF16, kStoreF32, kAccumulate, kSwiGLU };
enum { kSiLU, kGELU, kSquaredReLU, kUngatedSiLU };

struct Bias {
  float sum, up;
};

template <class Shape>
struct Gemm {
  static constexpr int kK = Shape::kK, kN = Shape::kN, kMode = Shape::kMode, kTileRows = Shape::kTileRows;
  static constexpr bool kBias = Shape::kBias, kRowGates = Shape::kRowGates, kLimited = Shape::kLimited;
  static constexpr bool kGrouped = Shape::kGrouped, kGather = Shape::kGather, kScatter = Shape::kScatter;

  static_assert(kK % 8 == 0, "rows are moved 16 bytes at a time");

  static constexpr bool kGated = kMode == kSwiGLU;
  static constexpr int kWeightRows = kGated ? 2 * kN : kN;
  // A gathering GEMM's tables come from the kernel just before it. Any other may find its tile before pdlWait.
  static constexpr bool kEarlyTiles = !kGather;

  const bf16* in;
  const bf16* weight;
  const float* bias;
  char* out;
  const int* count;  // of rows, or of tiles if kGrouped
  const Tile* tiles;
  const int* gather;
  char* const* scatter;
  const float* rowGates;
  const void* scales;  // these three are for quantised weights
  const unsigned char* zeros;
  const float* inScales;
  float scale, limit;
  const float* rowScales;  // as ops.Matrix.RowScales

  // Returns the upper or lower row of weights that a lane holds for a column: they are 8 apart, or a gate and its up.
  static DEVICE int weightRow(int column, bool lower) {
    return kGated ? min(column, kN - 1) + lower * kN : min(column + 8 * lower, kN - 1);
  }

  DEVICE int rowTiles() const { return kGrouped ? *count : ceilDiv(*count, kTileRows); }
  // Past rowTiles, the result means nothing.
  DEVICE Tile tile(int i) const {
    return kGrouped ? tiles[i] : Tile{0, i * kTileRows, min(kTileRows, *count - i * kTileRows)};
  }
  DEVICE int inRow(int row) const { return kGather ? gather[row] : row; }
  DEVICE char* outRow(int row) const {
    return kScatter ? scatter[row] : out + u64(row) * kN * (kMode == kStoreBF16 || kGated ? 2 : 4);
  }

  DEVICE float scaleOf(int row) const { return kRowGates ? gateBy(scale, rowGates[row]) : scale; }
  DEVICE Bias biasOf(int expert, int column) const {
    if (!kBias || column >= kN) return {};
    const float* own = bias + expert * kWeightRows + column;
    return {own[0], kGated ? own[kN] : 0};
  }

  // Turns a sum, and that of the matching `up` row if kGated, into an output.
  DEVICE float finish(float factor, Bias b, float sum, float up) const {
    if (kBias) sum += b.sum, up += b.up;
    sum *= factor, up *= factor;
    if (Shape::kCapped) return limit * tanhf(sum / limit);
    if (Shape::kActivation == kSquaredReLU) return sum < 0 ? 0 : sum * sum;
    if (Shape::kActivation == kUngatedSiLU) return gateBy(sum, sum);
    // (1 + tanh(z)) / 2 is sigmoid(2z), and the constant is 2 sqrt(2/π).
    if (Shape::kActivation == kGELU) return gateBy(sum, 1.5957691216f * sum * fmaf(0.044715f * sum, sum, 1)) * up;
    if (!kLimited) return kGated ? gateBy(sum, sum) * up : sum;
    // Comparisons keep a NaN, which fminf would hide.
    sum = sum > limit ? limit : sum;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return Shape::kClampOnly ? gateBy(sum, sum) * up : gateBy(sum, 1.702f * sum) * (up + 1);
  }

  // An element has one writer, so an atomic addition is deterministic, and saves waiting for a load.
  static DEVICE void storeOne(char* row, int column, float value) {
    if (column >= kN) return;
    if (kMode == kAccumulate) atomicAdd(reinterpret_cast<float*>(row) + column, value);
    else if (kMode == kStoreF32) reinterpret_cast<float*>(row)[column] = value;
    else reinterpret_cast<bf16*>(row)[column] = bf16(packBF16(value, 0));
  }

  static DEVICE void storeTwo(char* row, int column, float2 value) {
    if (kN % 2 == 0 && column >= kN) return;
    if (kN % 2 == 0 && kMode == kStoreF32) {
      reinterpret_cast<float2*>(row)[column / 2] = value;
      return;
    }
#if __CUDA_ARCH__ >= 900
    if (kN % 2 == 0 && kMode == kAccumulate) {
      asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(row + 4 * column), "f"(value.x), "f"(value.y)
                   : "memory");
      return;
    }
#endif
    storeOne(row, column, value.x);
    storeOne(row, column + 1, value.y);
  }
};

// The rows of `out` that this lane's accumulators belong to, or null.
template <class Shape>
struct OutRows {
  char* at[2];
  float scales[2];
  int expert;

  // The warp holds the tile's rows from `first` on.
  DEVICE OutRows(const Gemm<Shape>& p, Tile tile, int first) : expert(tile.expert) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = first + laneId() / 4 + 8 * half;
      at[half] = row < tile.rows ? p.outRow(tile.first + row) : nullptr;
      scales[half] = p.scaleOf(tile.first + min(row, tile.rows - 1));
    }
  }
};

// Stores a warp's accumulators. If kGated, the first half of their columns are gates, and the second their ups.
template <class Shape, int n>
DEVICE void storeSums(const Gemm<Shape>& p, OutRows<Shape> rows, int firstColumn, const float (&c)[n]) {
  constexpr int kN = Shape::kN, kMode = Shape::kMode;
  constexpr bool kGated = Gemm<Shape>::kGated;
  constexpr int kVecs = kGated ? n / 8 : n / 4, kUp = kGated ? n / 2 : 0;
  const int column = firstColumn + 2 * (laneId() % 4);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    char* row = rows.at[half];
    const auto values = [&](int j) {
      const auto value = [&](int next) {
        const int i = 4 * j + 2 * half + next;
        return p.finish(rows.scales[half], p.biasOf(rows.expert, column + 8 * j + next), c[i], c[kUp + i]);
      };
      return float2{value(0), value(1)};
    };
    if constexpr ((kMode == kStoreBF16 || kGated) && kN % 8 == 0) {
      storeRow<kVecs>(reinterpret_cast<bf16*>(row) + firstColumn, row ? kN - firstColumn : 0, [&](int j) {
        const float2 v = values(j);
        return packBF16(v.x, v.y);
      });
    } else if (row) {
#pragma unroll
      for (int j = 0; j < kVecs; j++) p.storeTwo(row, column + 8 * j, values(j));
    }
  }
}

// Adds up and stores the sums of warps that have split K. A "slab" is the 16 rows of weights in one mma, so each 16
// columns of `sums` are a slab's eight upper rows and then its eight lower ones.
// The last kUnwanted columns of the output are left alone.
template <int kSlabs, int kUnwanted = 0, class Shape, int kWarps, int kRows>
DEVICE void storeSplitSums(const Gemm<Shape>& p, Tile tile, int firstColumn,
                           const float (&sums)[kWarps][kRows][16 * kSlabs + 4], float factor) {
  constexpr bool kGated = Gemm<Shape>::kGated;
  constexpr int kColumns = kSlabs * (kGated ? 8 : 16);
  for (int i = threadIdx.x; i < tile.rows * kColumns; i += 32 * kWarps) {
    const int row = i / kColumns, column = i % kColumns, at = kGated ? column + column / 8 * 8 : column;
    if (kUnwanted > 0 && firstColumn + column >= Shape::kN - kUnwanted) continue;
    float sum = 0, up = 0;
#pragma unroll
    for (int w = 0; w < kWarps; w++) {
      sum += sums[w][row][at];
      if (kGated) up += sums[w][row][at + 8];
    }
    const Bias bias = p.biasOf(tile.expert, firstColumn + column);
    p.storeOne(p.outRow(tile.first + row), firstColumn + column,
               p.finish(p.scaleOf(tile.first + row), bias, factor * sum, factor * up));
  }
}

// Tiles are numbered so that blocks which run together share the larger operand in the L2 cache: the weights if
// kRowsFirst, and otherwise the input rows.
struct TilePlace {
  int rowTile, firstColumn;
};

template <class Shape, int kTileOutputs, bool kRowsFirst>
DEVICE TilePlace placeTile(int i, int rowTiles) {
  constexpr int kColumnTiles = ceilDiv(Shape::kN, kTileOutputs);
  if (kRowsFirst) return {i % rowTiles, i / rowTiles * kTileOutputs};
  return {i / kColumnTiles, i % kColumnTiles * kTileOutputs};
}

// Visits the tiles of a persistent block, which takes every gridDim.x-th.
template <int kTileOutputs, bool kRowsFirst, class Shape, class Visit>
DEVICE void forEachTile(const Gemm<Shape>& p, Visit visit) {
  const int rowTiles = p.rowTiles();
  for (int i = blockIdx.x; i < rowTiles * ceilDiv(Shape::kN, kTileOutputs); i += gridDim.x) {
    const TilePlace place = placeTile<Shape, kTileOutputs, kRowsFirst>(i, rowTiles);
    visit(p.tile(place.rowTile), place.firstColumn);
  }
}
