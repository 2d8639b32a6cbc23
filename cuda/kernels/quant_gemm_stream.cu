// A quantised GEMM: of a few rows, or of too few tiles to fill the card. It serves dense layers and, grouped by
// expert, MoE layers. The epilogue may add a bias, accumulate, or apply SwiGLU, for which a matrix has 2 kN rows.
//
//   in: [rows, kK] bf16; weight: [experts, kN, kK] in a format of quant_gemm.cuh, with scales
//   -> out: [rows, kN] = in · weightᵀ
//
// A block takes kSlabs "slabs" of 16 rows of weights, each the M side of an mma, and kRows input rows, eight to its N
// side. Weights go straight from global memory to registers, in chunks of 16 bytes, and are dequantised to BF16 there.
//
// A block's warps split K, and add up their sums through shared memory. So a row's sum has an order that depends on
// kWarps and kBatch alone.
//
// Shape: that of quant_gemm.cuh; kRows; kSlabs; kWarps; kBatch, the steps of four chunks that a warp loads at once.
#include "quant_gemm.cuh"

template <class Shape>
struct QuantGemmStream {
  using Op = Gemm<Shape>;
  using Q = Quant<Shape>;
  using Scale = typename Q::Scale;
  using StoredScale = typename Q::StoredScale;
  using ScaleRow = typename Q::ScaleRow;
  static constexpr int kK = Shape::kK, kTileRows = Shape::kTileRows, kRows = Shape::kRows;
  static constexpr int kSlabs = Shape::kSlabs, kWarps = Shape::kWarps, kBatch = Shape::kBatch;
  static constexpr bool kGated = Op::kGated;
  static constexpr int kChunkK = Q::kChunkK, kInRowBytes = Q::kInRowBytes;

  static constexpr int kSlabOutputs = kGated ? 8 : 16, kRowGroups = kRows / 8, kParts = kTileRows / kRows;
  static constexpr int kStepK = 4 * kChunkK, kRoundK = kWarps * kBatch * kStepK;
  static constexpr int kRounds = ceilDiv(kK, kRoundK);

  // What a lane holds of one step: a chunk of two rows in each slab. The rows are 8 apart, or a gate and its up.
  struct Weights {
    uint4 chunks[kSlabs][2];
    StoredScale scales[kSlabs][2];
  };

  // The rows of `in` that a lane meets.
  struct Inputs {
    const char* operands[kRowGroups];  // row g of each eight

    DEVICE Inputs(const Op& p, Tile tile) {
      const auto row = [&](int i) { return u64(p.inRow(tile.first + min(i, tile.rows - 1))); };
#pragma unroll
      for (int i = 0; i < kRowGroups; i++) {
        operands[i] = reinterpret_cast<const char*>(p.in) + row(8 * i + laneId() / 4) * kInRowBytes;
      }
    }
    DEVICE uint4 load(int i, int byte) const { return *reinterpret_cast<const uint4*>(operands[i] + byte); }
  };

  static DEVICE bool inside(int channel) { return kK % kRoundK == 0 || channel < kK; }
  static DEVICE int ownChannel(int first) { return first + laneId() % 4 * kChunkK; }

  // Adds the step that starts at a channel. Past K, zeros multiply the row's first inputs.
  static DEVICE void addStep(float (&c)[kSlabs][kRowGroups][4], const Weights& w, const Inputs& in, int first) {
    const bool wanted = inside(ownChannel(first));
    const int k = wanted ? ownChannel(first) : 0;
#pragma unroll
    for (int vec = 0; vec < kChunkK / 8; vec++) {
      uint4 b[kRowGroups];
#pragma unroll
      for (int i = 0; i < kRowGroups; i++) b[i] = in.load(i, 2 * (k + 8 * vec));
#pragma unroll
      for (int s = 0; s < kSlabs; s++) {
        const auto dequantized = [&](int half) {
          return Q::dequantizeVec8(w.chunks[s][half], vec, wanted ? w.scales[s][half].prepared() : Scale{});
        };
        const uint4 upper = dequantized(0), lower = dequantized(1);
#pragma unroll
        for (int i = 0; i < kRowGroups; i++) mmaRows(c[s][i], upper, lower, b[i]);
      }
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kWarps) quant_gemm_stream(const __grid_constant__ Gemm<Shape> p) {
  using Block = QuantGemmStream<Shape>;
  using Op = Gemm<Shape>;
  using Q = Quant<Shape>;
  using ScaleRow = typename Q::ScaleRow;
  using Weights = typename Block::Weights;
  using Inputs = typename Block::Inputs;
  constexpr int kRows = Shape::kRows, kSlabs = Shape::kSlabs, kWarps = Shape::kWarps, kBatch = Shape::kBatch;
  constexpr int kWeightRows = Op::kWeightRows;
  constexpr bool kEarlyTiles = Op::kEarlyTiles;
  constexpr int kChunkK = Q::kChunkK, kRowBytes = Q::kRowBytes;
  constexpr int kSlabOutputs = Block::kSlabOutputs, kRowGroups = Block::kRowGroups, kParts = Block::kParts;
  constexpr int kStepK = Block::kStepK, kRoundK = Block::kRoundK, kRounds = Block::kRounds;

  const int warp = warpId(), g = laneId() / 4, t = laneId() % 4, firstColumn = blockIdx.x * kSlabs * kSlabOutputs;
  if (!kEarlyTiles) pdlWait();
  const int skipped = blockIdx.y % kParts * kRows;
  const Tile whole = p.tile(blockIdx.y / kParts);
  const Tile tile{whole.expert, whole.first + skipped, min(whole.rows - skipped, kRows)};
  if (blockIdx.y / kParts >= p.rowTiles() || tile.rows <= 0) return pdlLeave();

  const auto firstChannel = [&](int round, int step) { return round * kRoundK + (warp * kBatch + step) * kStepK; };
  const auto load = [&](int round, int step) {
    const int k = Block::ownChannel(firstChannel(round, step));
    Weights w;
#pragma unroll
    for (int s = 0; s < kSlabs; s++) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int row = Op::weightRow(firstColumn + s * kSlabOutputs + g, half);
        const char* from = reinterpret_cast<const char*>(p.weight) + (u64(tile.expert) * kWeightRows + row) * kRowBytes;
        w.chunks[s][half] = loadOnce(from + k / kChunkK * 16, Block::inside(k));
        w.scales[s][half] = ScaleRow(tile.expert, row).at(p, k);
      }
    }
    return w;
  };
  Weights weights[kBatch];
#pragma unroll
  for (int step = 0; step < kBatch; step++) weights[step] = load(0, step);
  float rowScales[kSlabs][2];
#pragma unroll
  for (int i = 0; i < 2 * kSlabs; i++)
    rowScales[i / 2][i % 2] = Q::rowScale(p, tile.expert, Op::weightRow(firstColumn + i / 2 * kSlabOutputs + g, i % 2));
  const Inputs in(p, tile);
  if (kEarlyTiles) pdlWait();

  float c[kSlabs][kRowGroups][4] = {};
#pragma unroll 1
  for (int round = 0; round < kRounds; round++) {
    Weights next[kBatch];
#pragma unroll
    for (int step = 0; step < kBatch; step++) {
      if (round + 1 < kRounds) next[step] = load(round + 1, step);
    }
#pragma unroll
    for (int step = 0; step < kBatch; step++) {
      Block::addStep(c, weights[step], in, firstChannel(round, step));
      weights[step] = next[step];
    }
  }

  __shared__ float sums[kWarps][kRows][16 * kSlabs + 4];
#pragma unroll
  for (int s = 0; s < kSlabs; s++) {
#pragma unroll
    for (int i = 0; i < kRowGroups; i++) {
#pragma unroll
      for (int j = 0; j < 4; j++)
        sums[warp][8 * i + 2 * t + j % 2][16 * s + g + j / 2 * 8] = c[s][i][j] * rowScales[s][j / 2];
    }
  }
  __syncthreads();
  storeSplitSums<kSlabs>(p, tile, firstColumn, sums, Q::kSumFactor);
}
