// A tiled product for Hopper. It adds along the depth in order, so a row's result does not depend on the tile's shape
// or on the other rows.
//
// Each block stays for many tiles, and its warps have three jobs, joined by a ring of stages:
//   - one thread has the copy engine fetch weights, and need not wait for the kernel before this one;
//   - two warps copy input rows, gathering them if need be;
//   - a warpgroup for every 64 rows multiplies, and stores its results while the others fetch the next tile.
// Rows past a tile's end are never loaded. They multiply whatever lies in shared memory, and are never stored.
//
// Constants: those of product.cuh; kTileColumns, the rows of weights in a tile; kStages; kPanels in a stage;
// kRowsFirst.
#include "product_roles.cuh"

constexpr int kMultiplyingWarps = 4 * ceilDiv(kTileRows, 64);
constexpr int kTileOutputs = kGated ? kTileColumns / 2 : kTileColumns;
constexpr int kSteps = ceilDiv(kDepth, kPanels* kPanelDepth);
constexpr int kInBytes = kTileRows * kPanelRowBytes, kWeightBytes = kTileColumns * kPanelRowBytes;

struct Pipeline {
  Barrier full[kStages], empty[kStages];
};

// Each panel of input rows is followed by its panel of weights.
DEVICE u32 panelAddress(int stage, int panel) {
  return alignedShared() + (stage * kPanels + panel) * (kInBytes + kWeightBytes);
}

DEVICE void fetchWeights(const Product& p, const TensorMap& weights, Pipeline& pipe) {
  Ring<kStages> ring;
  forEachTile<kTileOutputs, kRowsFirst>(p, [&](Tile tile, int firstColumn) {
    const int row = tile.expert * kWeightRows + firstColumn;
    for (int step = 0; step < kSteps; step++, ring.advance()) {
      Barrier& full = pipe.full[ring.slot];
      pipe.empty[ring.slot].await(ring.lap ^ 1);
      full.arriveExpecting(kPanels * kWeightBytes);
#pragma unroll
      for (int panel = 0; panel < kPanels; panel++) {
        const u32 to = panelAddress(ring.slot, panel) + kInBytes;
        const int k = (step * kPanels + panel) * kPanelDepth;
        copyBox(to, weights, k, row, full);
        if (kGated) copyBox(to + kWeightBytes / 2, weights, k, row + kOutputs, full);
      }
    }
  });
}

DEVICE void copyInputs(const Product& p, Pipeline& pipe, int thread) {
  const int firstRow = thread / 8, octet = thread % 8;
  Ring<kStages> ring;
  forEachTile<kTileOutputs, kRowsFirst>(p, [&](Tile tile, int) {
    const bf16* rows[kTileRows / 8];
#pragma unroll
    for (int i = 0; i < kTileRows / 8; i++) {
      rows[i] = p.in + u64(p.inRow(tile.first + min(firstRow + 8 * i, tile.rows - 1))) * kDepth;
    }
#pragma unroll 1
    for (int step = 0; step < kSteps; step++, ring.advance()) {
      pipe.empty[ring.slot].await(ring.lap ^ 1);
#pragma unroll
      for (int panel = 0; panel < kPanels; panel++) {
        const int k = (step * kPanels + panel) * kPanelDepth + 8 * octet;
        const bool inside = kDepth % (kPanels * kPanelDepth) == 0 || k < kDepth;
        const u32 to = panelAddress(ring.slot, panel) + panelOffset(firstRow, octet);
#pragma unroll
        for (int i = 0; i < kTileRows / 8; i++) {
          if (firstRow + 8 * i < tile.rows) copyAsync(to + 8 * i * kPanelRowBytes, rows[i] + (inside ? k : 0), inside);
        }
      }
      pipe.full[ring.slot].arriveAfterCopies();
    }
  });
  commitCopies();
  awaitCopies<0>();
}

DEVICE void multiplyTiles(const Product& p, Pipeline& pipe, int warp) {
  const int groupRow = warp / 4 * 64;
  const auto release = [&](int slot) {
    if (laneId() == 0) pipe.empty[slot].arrive();
  };
  Ring<kStages> ring;
  float c[kTileColumns / 2];
  forEachTile<kTileOutputs, kRowsFirst>(p, [&](Tile tile, int firstColumn) {
    if (kTileRows > 64 && groupRow >= tile.rows) {
      for (int step = 0; step < kSteps; step++, ring.advance()) {
        pipe.full[ring.slot].await(ring.lap);
        __syncwarp();
        release(ring.slot);
      }
      return;
    }
    const OutRows rows(p, tile, 16 * warp);
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < kSteps; step++, ring.advance()) {
      pipe.full[ring.slot].await(ring.lap);
      fenceAsync();
      beginProducts();
#pragma unroll
      for (int panel = 0; panel < kPanels; panel++) {
        const u32 address = panelAddress(ring.slot, panel);
        const u64 a = describe(address + groupRow * kPanelRowBytes), b = describe(address + kInBytes);
#pragma unroll
        for (int octet = 0; octet < 8; octet += 2) multiply(c, a + octet, b + octet, step + panel + octet > 0);
      }
      commitProducts();
      awaitProducts<1>();
      if (step > 0) release(previous);
      previous = ring.slot;
    }
    awaitProducts<0>();
    pin(c);
    release(previous);
    if (16 * warp < tile.rows) storeSums(p, rows, firstColumn, c);
  });
}

KERNEL void __launch_bounds__(threadsFor(kMultiplyingWarps), 1)
    product_wgmma(const __grid_constant__ Product p, const __grid_constant__ TensorMap weights) {
  __shared__ Pipeline pipe;
  takeRoles<kMultiplyingWarps, multiplyTiles, copyInputs, fetchWeights>(p, weights, pipe);
}
