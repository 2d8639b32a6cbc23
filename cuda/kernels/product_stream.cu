// A product of a few rows, whose time is that of reading the weights.
//
// A block takes 16 rows of weights, the wide side of the tensor core, straight from memory into registers. Its warps
// split the depth, so that even a small matrix keeps every multiprocessor loading.
//
// Constants: those of product.cuh; kWarps; kBatch, the steps of 32 channels that a warp loads at once.
#include "product.cuh"

constexpr int kTileOutputs = kGated ? 8 : 16, kRowOctets = kTileRows / 8;
constexpr int kRoundDepth = kWarps * kBatch * 32, kRounds = ceilDiv(kDepth, kRoundDepth);

KERNEL void __launch_bounds__(32 * kWarps) product_stream(const __grid_constant__ Product p) {
  const int warp = warpId(), g = laneId() / 4, t = laneId() % 4, firstColumn = blockIdx.x * kTileOutputs;
  if (!kEarlyTiles) followPrevious();
  const Tile tile = p.tile(blockIdx.y);
  if (blockIdx.y >= p.rowTiles()) return followPrevious();

  // A lane's two rows of weights are 8 apart, or a gate and its up.
  const bf16* weight = p.weight + u64(tile.expert) * kWeightRows * kDepth;
  const bf16* upper = weight + u64(min(firstColumn + g, kOutputs - 1)) * kDepth;
  const bf16* lower =
      kGated ? upper + u64(kOutputs) * kDepth : weight + u64(min(firstColumn + g + 8, kOutputs - 1)) * kDepth;
  const auto channel = [&](int round, int step) { return round * kRoundDepth + (warp * kBatch + step) * 32 + 8 * t; };
  const auto inside = [](int k) { return kDepth % kRoundDepth == 0 || k < kDepth; };

  uint4 a[kBatch][2];
  const auto loadWeights = [&](int round, int step) {
    const int k = channel(round, step);
    a[step][0] = loadOnce(upper + k, inside(k));
    a[step][1] = loadOnce(lower + k, inside(k));
  };
#pragma unroll
  for (int step = 0; step < kBatch; step++) loadWeights(0, step);

  const bf16* in[kRowOctets];
#pragma unroll
  for (int i = 0; i < kRowOctets; i++) {
    in[i] = 8 * i + g < tile.rows ? p.in + u64(p.inRow(tile.first + 8 * i + g)) * kDepth : nullptr;
  }
  if (kEarlyTiles) followPrevious();

  float c[kRowOctets][4] = {};
#pragma unroll 1
  for (int round = 0; round < kRounds; round++) {
    uint4 b[kBatch][kRowOctets] = {};
#pragma unroll
    for (int step = 0; step < kBatch; step++) {
#pragma unroll
      for (int i = 0; i < kRowOctets; i++) {
        const int k = channel(round, step);
        if (in[i] && inside(k)) b[step][i] = *reinterpret_cast<const uint4*>(in[i] + k);
      }
    }
#pragma unroll
    for (int step = 0; step < kBatch; step++) {
#pragma unroll
      for (int i = 0; i < kRowOctets; i++) mmaRows(c[i], a[step][0], a[step][1], b[step][i]);
      if (round + 1 < kRounds) loadWeights(round + 1, step);
    }
  }

  __shared__ float sums[kWarps][kTileRows][16 + 4];
#pragma unroll
  for (int i = 0; i < kRowOctets; i++) {
#pragma unroll
    for (int j = 0; j < 4; j++) sums[warp][8 * i + 2 * t + j % 2][g + j / 2 * 8] = c[i][j];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tile.rows * kTileOutputs; i += 32 * kWarps) {
    const int row = i / kTileOutputs, column = i % kTileOutputs;
    float sum = 0, up = 0;
#pragma unroll
    for (int w = 0; w < kWarps; w++) {
      sum += sums[w][row][column];
      if (kGated) up += sums[w][row][column + 8];
    }
    storeOne(p.outRow(tile.first + row), firstColumn + column, p.finish(firstColumn + column, sum, up));
  }
}
