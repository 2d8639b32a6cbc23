// A tiled product for any card from sm_80 on. It adds along the depth in order, so a row's result does not depend on
// the tile's shape or on the other rows.
//
// Constants: those of product.cuh; kTileColumns, the rows of weights in a tile; kStages; kRowsFirst.
#include "product.cuh"

constexpr int kThreads = 128, kSlabs = kTileRows / 64;  // of 16 rows, for each warp
constexpr int kTileOutputs = kGated ? kTileColumns / 2 : kTileColumns;
constexpr int kSteps = ceilDiv(kDepth, kPanelDepth), kStageBytes = (kTileRows + kTileColumns) * kPanelRowBytes;
constexpr int kCopyRows = kThreads / 8;  // that the block copies at once

static_assert(kTileRows % 64 == 0 && kTileColumns % 16 == 0, "each warp takes whole 16 x 16 pieces");

KERNEL void __launch_bounds__(kThreads) product_mma(const __grid_constant__ Product p) {
  extern __shared__ uint4 stages[];
  const int warp = warpId(), lane = laneId(), copyRow = threadIdx.x / 8, copyOctet = threadIdx.x % 8;
  followPrevious();
  const int rowTiles = p.rowTiles();
  if (blockIdx.x >= rowTiles * ceilDiv(kOutputs, kTileOutputs)) return;
  const TilePlace place = placeTile<kTileOutputs, kRowsFirst>(blockIdx.x, rowTiles);
  const Tile tile = p.tile(place.rowTile);

  int inRows[kTileRows / kCopyRows];
#pragma unroll
  for (int i = 0; i < kTileRows / kCopyRows; i++) {
    const int row = copyRow + i * kCopyRows;
    inRows[i] = row < tile.rows ? p.inRow(tile.first + row) : -1;
  }
  const bf16* weight = p.weight + u64(tile.expert) * kWeightRows * kDepth;

  // A stage is a panel of input rows, then one of weights.
  const auto stage = [&](int step) { return sharedAddress(stages) + step % kStages * kStageBytes; };
  const auto copyStep = [&](int step) {
    const bool inside = step * kPanelDepth + 8 * copyOctet < kDepth;
    const int k = inside ? step * kPanelDepth + 8 * copyOctet : 0;
    const u32 to = stage(step) + panelOffset(copyRow, copyOctet);
#pragma unroll
    for (int i = 0; i < kTileRows / kCopyRows; i++) {
      if (inRows[i] >= 0) copyAsync(to + i * kCopyRows * kPanelRowBytes, p.in + u64(inRows[i]) * kDepth + k, inside);
    }
#pragma unroll
    for (int i = 0; i < kTileColumns / kCopyRows; i++) {
      const int column = copyRow + i * kCopyRows;
      const int row = min(place.firstColumn + column % kTileOutputs, kOutputs - 1) + column / kTileOutputs * kOutputs;
      copyAsync(to + (kTileRows + i * kCopyRows) * kPanelRowBytes, weight + u64(row) * kDepth + k, inside);
    }
  };
  for (int step = 0; step < kStages - 1; step++) {
    if (step < kSteps) copyStep(step);
    commitCopies();
  }

  const int firstRow = warp * kSlabs * 16;
  float c[kSlabs][kTileColumns / 2] = {};
  for (int step = 0; step < kSteps; step++) {
    awaitCopies<kStages - 2>();
    __syncthreads();
    if (step + kStages - 1 < kSteps) copyStep(step + kStages - 1);
    commitCopies();
    if (firstRow >= tile.rows) continue;
#pragma unroll
    for (int octet = 0; octet < 8; octet += 2) {
      uint4 a[kSlabs];
#pragma unroll
      for (int s = 0; s < kSlabs; s++) {
        a[s] = loadMatrices(stage(step) + panelOffset(firstRow + 16 * s + lane % 16, octet + lane / 16));
      }
#pragma unroll
      for (int column = 0; column < kTileColumns; column += 16) {
        const int row = kTileRows + column + lane / 16 * 8 + lane % 8;
        const uint4 b = loadMatrices(stage(step) + panelOffset(row, octet + lane / 8 % 2));
#pragma unroll
        for (int s = 0; s < kSlabs; s++) {
          mma(&c[s][column / 2], a[s], b.x, b.y);
          mma(&c[s][column / 2 + 4], a[s], b.z, b.w);
        }
      }
    }
  }
#pragma unroll
  for (int s = 0; s < kSlabs; s++) storeSums(p, OutRows(p, tile, firstRow + 16 * s), place.firstColumn, c[s]);
}
