// gemm_wgmma for experts with many rows. An expert's rows seldom fill a tile, so this kernel computes the transposed
// product, weight · inᵀ. The rows are then wgmma's N, which can be any multiple of kStep, and moe_group cuts an
// expert's rows into tiles of nearly one height. The order of a sum is that of gemm_wgmma.
//
//   in: [rows, kK] bf16, weight: [experts, kN, kK] bf16 -> out: [rows, kN] bf16
//
// A warpgroup has 128 rows of weights, as the left operands of two wgmma, and a warp has 16 rows of each:
//
//   with SwiGLU   the gates of 16 neighbouring columns, and their ups
//   without       32 neighbouring columns, since the two operands take eight rows by turns
//
// Shape: that of gemm_wgmma.cuh, which describes the block.
#include "gemm_wgmma.cuh"

constexpr int kStep = 16;

template <class Shape>
struct MultiplyTransposed {
  using Block = WgmmaBlock<Shape>;
  using Op = Gemm<Shape>;
  static constexpr int kN = Shape::kN, kTileRows = Shape::kTileRows;
  static constexpr bool kGated = Op::kGated;
  static constexpr int kVecs = kGated ? 2 : 4;  // of a row's outputs, in a warp

  static_assert(Shape::kTileColumns == 256 && kTileRows % kStep == 0);
  static_assert((kGated || Shape::kMode == kStoreBF16) && kN % 8 == 0, "rows are stored 16 bytes at a time");

  using Sums = float[2][kTileRows / 2];

  // Multiplies the least multiple of kStep rows that holds the tile's.
  template <int kRows = kTileRows>
  static DEVICE void multiply(Sums& c, Ring<Shape::kStages>& ring, int group, int rows) {
    if constexpr (kRows > kStep) {
      if (rows <= kRows - kStep) return multiply<kRows - kStep>(c, ring, group, rows);
    }
    constexpr int kGroupRows = kGated ? 64 : 128, kSecondRow = kGated ? 128 : 8;
    constexpr u64 kSkipEightRows = kGated ? 0 : u64(8 * kPanelRowBytes / 16) << 32;  // see wgmmaDescriptor
    const auto sums = [&](int i) -> auto& { return reinterpret_cast<float (&)[kRows / 2]>(c[i]); };
    Block::multiplyStages(ring, [&](const auto& panel, bool first) {
      const u64 a =
          wgmmaDescriptor(sharedAddress(panel.weights) + group * kGroupRows * kPanelRowBytes) + kSkipEightRows;
      const u64 b = wgmmaDescriptor(sharedAddress(panel.in));
#pragma unroll
      for (int vec = 0; vec < 8; vec += 2) {
#pragma unroll
        for (int i = 0; i < 2; i++)
          wgmmaShared(sums(i), a + i * kSecondRow * kPanelRowBytes / 16 + vec, b + vec, !first || vec > 0);
      }
    });
    fenceRegisters(sums(0)), fenceRegisters(sums(1));
  }

  // Where a tile's rows go. Lane i holds the addresses of rows i, i + 32 and so on, which it loads while it multiplies.
  struct Destinations {
    u64 held[Shape::kScatter ? ceilDiv(kTileRows, 32) : 1];

    DEVICE Destinations(const Op& p, Tile tile) {
#pragma unroll
      for (int i = 0; Shape::kScatter && 32 * i < kTileRows; i++)
        held[i] = u64(p.outRow(tile.first + min(32 * i + laneId(), tile.rows - 1)));
    }

    // The whole warp calls it, for rows among the same 32 as `first`.
    DEVICE bf16* of(const Op& p, Tile tile, int first, int row) const {
      if (!Shape::kScatter) return reinterpret_cast<bf16*>(p.outRow(tile.first + row));
      return reinterpret_cast<bf16*>(__shfl_sync(kAllLanes, held[Shape::kScatter ? first / 32 : 0], row % 32));
    }
  };

  // The sums of eight rows and eight columns are transposed as one matrix. Four of those give each lane a vector.
  static DEVICE void store(const Op& p, Tile tile, const Destinations& to, int firstColumn, const Sums& c) {
    const int g = laneId() / 4, t = laneId() % 4, column = firstColumn + 8 * (t % kVecs);
    Bias biases[kVecs];
#pragma unroll
    for (int vec = 0; vec < kVecs; vec++) biases[vec] = p.biasOf(tile.expert, firstColumn + 8 * vec + g);
#pragma unroll
    for (int first = 0; first < kTileRows; first += 32 / kVecs) {
      if (first % 32 == 0 && first >= tile.rows) break;
      const auto word = [&](int matrix) {
        const int vec = matrix % kVecs, at = first / 2 + matrix / kVecs * 4 + (kGated ? vec : vec / 2) * 2;
        const auto value = [&](int i) { return p.finish(1, biases[vec], c[kGated ? 0 : vec % 2][i], c[1][i]); };
        return transposeMatrix(packBF16(value(at), value(at + 1)));
      };
      const uint4 outputs = transposeInRow(word(0), word(1), word(2), word(3));
      const int row = first + t / kVecs * 8 + g;
      uint4* at = reinterpret_cast<uint4*>(to.of(p, tile, first, row) + column);
      if (row < tile.rows && column < kN) *at = outputs;
    }
  }

  static DEVICE void tiles(const Op& p, int warp) {
    Ring<Shape::kStages> ring;
    Sums c;
    Block::shared().scheduler.followEach(p, [&](Tile tile, int firstColumn) {
      const Destinations to(p, tile);
      multiply(c, ring, warp / 4, uniform(tile.rows));
      store(p, tile, to, firstColumn + 8 * kVecs * warp, c);
    });
  }
};

template <class Shape>
__global__ void __launch_bounds__(WgmmaBlock<Shape>::kThreads, 1)
    gemm_wgmma_transposed(const __grid_constant__ Gemm<Shape> p, const __grid_constant__ TensorMap weights,
                          const __grid_constant__ TensorMap inputs, const __grid_constant__ TensorMap out,
                          float* outScales, u32* claims) {
  WgmmaBlock<Shape>::template run<MultiplyTransposed<Shape>>(p, weights, inputs, out, outScales, claims);
}
