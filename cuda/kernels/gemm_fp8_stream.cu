// A GEMM of FP8 rows and FP8 weights: of a few rows, or of too few tiles to fill the card. Its operands and its
// epilogues are those of gemm_fp8.cu.
//
// A block takes kSlabs "slabs" of 16 rows of weights, each the M side of an mma, and kRows input rows, eight to its N
// side. Weights go straight from global memory to registers. A step is 128 channels, whose sum is scaled as it joins
// the total.
//
// A block's warps split K, and add up their sums through shared memory. So a row's sum has an order that depends on
// kWarps and kBatch alone.
//
// Shape: those of gemm.cuh and gemm_stream.cuh, and
//   kRows, kSlabs, kWarps
//   kBatch      the steps that a warp loads at once
//   kBand       the rows of weights that share their scales
//   kInPitch    the bytes from one input row to the next
//   kCast       the rows are still BF16, and each warp casts its channels of them. For very few, that beats a launch
//   kPortable   do without FP8 instructions
#include "fp8.cuh"
#include "gemm_stream.cuh"
#include "mma_fp8.cuh"

template <class Shape>
struct FP8Stream {
  using Op = Gemm<Shape>;
  static constexpr int kK = Shape::kK, kRows = Shape::kRows, kSlabs = Shape::kSlabs, kWarps = Shape::kWarps;
  static constexpr int kBatch = Shape::kBatch, kRowGroups = kRows / 8;
  static constexpr int kStepK = 128, kSteps = ceilDiv(kK, kStepK), kRounds = ceilDiv(kSteps, kWarps* kBatch);
  static constexpr int kSlabOutputs = Op::kGated ? 8 : 16;

  static_assert(kK % 16 == 0, "weights are moved 16 bytes at a time");
  static_assert(!Shape::kCast || kRows == 8, "casting in every block pays for few rows only");

  // A lane has 16 channels of each half of a step.
  static DEVICE int ownChannel(int step, int half) { return step * kStepK + 64 * half + 16 * (laneId() % 4); }
  static DEVICE bool inside(int channel) { return kK % (kWarps * kBatch * kStepK) == 0 || channel < kK; }

  // What a lane holds of one step's weights, for two rows of each slab: they are 8 apart, or a gate and its up.
  struct Weights {
    uint4 halves[kSlabs][2][2];
    float scales[kSlabs][2];

    DEVICE void load(const Op& p, int expert, int firstColumn, int step) {
#pragma unroll
      for (int s = 0; s < kSlabs; s++) {
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
          const int row = Op::weightRow(firstColumn + s * kSlabOutputs + laneId() / 4, lower);
          const char* from = reinterpret_cast<const char*>(p.weight) + (u64(expert) * Op::kWeightRows + row) * kK;
#pragma unroll
          for (int half = 0; half < 2; half++)
            halves[s][lower][half] = loadOnce(from + ownChannel(step, half), inside(ownChannel(step, half)));
          const u32 band = expert * ceilDiv(Op::kWeightRows, Shape::kBand) + row / Shape::kBand;
          scales[s][lower] = static_cast<const float*>(p.scales)[band * kSteps + min(step, kSteps - 1)];
        }
      }
    }
  };

  // What a lane holds of one step of eight input rows: its channels of row g, and the scales of rows 2t and 2t + 1.
  struct Operand {
    uint4 halves[2];
    float scales[2];
  };

  // Input rows that are FP8 already.
  struct StoredRows {
    const char* values[kRowGroups];
    const float* scales[kRowGroups][2];

    DEVICE StoredRows(const Op& p, Tile tile) {
      const auto row = [&](int i) { return u64(p.inRow(tile.first + min(i, tile.rows - 1))); };
#pragma unroll
      for (int i = 0; i < kRowGroups; i++) {
        values[i] = reinterpret_cast<const char*>(p.in) + row(8 * i + laneId() / 4) * Shape::kInPitch;
#pragma unroll
        for (int j = 0; j < 2; j++) scales[i][j] = p.inScales + row(8 * i + 2 * (laneId() % 4) + j) * kSteps;
      }
    }

    DEVICE void prepare(int) {}

    // Past K, the row's first channels meet zeros.
    DEVICE Operand operand(int firstStep, int i, int group) const {
      const int step = firstStep + i, block = min(step, kSteps - 1);
      const auto half = [&](int channel) {
        return *reinterpret_cast<const uint4*>(values[group] + (inside(channel) ? channel : 0));
      };
      return {{half(ownChannel(step, 0)), half(ownChannel(step, 1))},
              {scales[group][0][block], scales[group][1][block]}};
    }
  };

  // BF16 rows, which the warp casts into shared memory a batch of steps at a time. Half a warp takes a step of a row.
  // Rows past the tile's end are whatever lies there.
  struct CastRows {
    static_assert(kBatch <= 2 && !(Shape::kCast && Shape::kGather));

    struct Batch {
      alignas(16) char values[kBatch][8][kStepK];
      float scales[kBatch][8];
    };

    const bf16* first;
    int rows;

    DEVICE CastRows(const Op& p, Tile tile) : first(p.in + u64(tile.first) * kK), rows(tile.rows) {}

    static DEVICE Batch& batch() {
      __shared__ Batch batches[kWarps];
      return batches[threadIdx.x / 32];
    }

    DEVICE void prepare(int firstStep) {
      const int i = laneId() / kScaleVecs % kBatch, vec = laneId() % kScaleVecs;
      const int channel = (firstStep + i) * kStepK + 8 * vec;
      const auto load = [&](int row) {
        return row < rows && inside(channel) ? *reinterpret_cast<const uint4*>(first + row * kK + channel) : uint4{};
      };
      constexpr int kRowsAtOnce = 2 / kBatch;
      const int ownRow = laneId() / kScaleVecs / kBatch;
      uint4 next = load(ownRow);
      __syncwarp();
#pragma unroll 1
      for (int row = ownRow; row - ownRow < rows; row += kRowsAtOnce) {
        const Vec8 x = Vec8::of(next);
        next = load(row + kRowsAtOnce);
        float scale;
        reinterpret_cast<uint2*>(batch().values[i][row])[vec] = toFP8<Shape::kPortable>(x, false, scale);
        if (vec == 0) batch().scales[i][row] = scale;
      }
      __syncwarp();
    }

    DEVICE Operand operand(int, int i, int) const {
      const int t = laneId() % 4;
      const uint4* row = reinterpret_cast<const uint4*>(batch().values[i][min(laneId() / 4, rows - 1)]);
      return {{row[t], row[4 + t]}, {batch().scales[i][2 * t], batch().scales[i][2 * t + 1]}};
    }
  };

  static DEVICE auto inputRows(const Op& p, Tile tile) {
    if constexpr (Shape::kCast) return CastRows(p, tile);
    else return StoredRows(p, tile);
  }

  static DEVICE void addStep(float (&c)[kSlabs][4], const Weights& w, const Operand& in) {
#pragma unroll
    for (int s = 0; s < kSlabs; s++) {
      float sums[4] = {};
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const uint4 upper = w.halves[s][0][half], lower = w.halves[s][1][half], b = in.halves[half];
        mmaRowsFP8<Shape::kPortable>(sums, {upper.x, upper.y}, {lower.x, lower.y}, {b.x, b.y});
        mmaRowsFP8<Shape::kPortable>(sums, {upper.z, upper.w}, {lower.z, lower.w}, {b.z, b.w});
      }
#pragma unroll
      for (int j = 0; j < 4; j++) c[s][j] = fmaf(sums[j], w.scales[s][j / 2] * in.scales[j % 2], c[s][j]);
    }
  }

  static DEVICE void run(const Op& p, int y) {
    constexpr int kParts = Shape::kTileRows / kRows;
    const int warp = warpId(), firstColumn = blockIdx.x * kSlabs * kSlabOutputs;
    if (!Op::kEarlyTiles) pdlWait();
    const int skipped = y % kParts * kRows;
    const Tile whole = p.tile(y / kParts);
    const Tile tile{whole.expert, whole.first + skipped, min(whole.rows - skipped, kRows)};
    if (y / kParts >= p.rowTiles() || tile.rows <= 0) return pdlLeave();

    const auto firstStep = [&](int round) { return (round * kWarps + warp) * kBatch; };
    Weights weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; i++) weights[i].load(p, tile.expert, firstColumn, firstStep(0) + i);
    auto rows = inputRows(p, tile);
    if (Op::kEarlyTiles) pdlWait();

    float c[kRowGroups][kSlabs][4] = {};
#pragma unroll 1
    for (int round = 0; round < kRounds; round++) {
      Weights next[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; i++) {
        if (round + 1 < kRounds) next[i].load(p, tile.expert, firstColumn, firstStep(round + 1) + i);
      }
      rows.prepare(firstStep(round));
#pragma unroll
      for (int i = 0; i < kBatch; i++) {
#pragma unroll
        for (int group = 0; group < kRowGroups; group++)
          addStep(c[group], weights[i], rows.operand(firstStep(round), i, group));
        weights[i] = next[i];
      }
    }

    __shared__ float sums[kWarps][kRows][16 * kSlabs + 4];
    const int g = laneId() / 4, t = laneId() % 4;
#pragma unroll
    for (int i = 0; i < kRowGroups; i++) {
#pragma unroll
      for (int s = 0; s < kSlabs; s++) {
#pragma unroll
        for (int j = 0; j < 4; j++) sums[warp][8 * i + 2 * t + j % 2][16 * s + g + j / 2 * 8] = c[i][s][j];
      }
    }
    __syncthreads();
    storeSplitSums<kSlabs>(p, tile, firstColumn, sums, 1);
  }
};

template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kWarps) gemm_fp8_stream(const __grid_constant__ Gemm<Shape> p) {
  forEachGridRow(p, [&](int y) { FP8Stream<Shape>::run(p, y); });
}
