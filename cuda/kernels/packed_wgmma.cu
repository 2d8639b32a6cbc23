// A tiled product with packed weights, for Hopper. It adds along the depth in order, so a row's result does not depend
// on the tile's shape or on the other rows.
//
// The warps have the jobs that they have in product_wgmma, but the operands trade sides: each warpgroup widens 64 rows
// of weights in its registers, and multiplies them by all of the tile's rows. A stage is 128 channels deep. FP8 rows
// meet their weights unwidened, and each stage's sum is scaled as it joins the total.
//
// Constants: those of packed.cuh; kGroups, the warpgroups; kStages; kRowsFirst.
#include "packed.cuh"
#include "product_roles.cuh"

constexpr int kMultiplyingWarps = 4 * kGroups;
constexpr int kTileColumns = 64 * kGroups, kTileOutputs = kGated ? kTileColumns / 2 : kTileColumns;
constexpr int kStageDepth = 128, kSteps = ceilDiv(kDepth, kStageDepth), kPanels = kFP8In ? 1 : 2;
constexpr int kPanelBytes = kTileRows * kPanelRowBytes, kPitch = kStageDepth * kBits / 8;
constexpr int kWeightBytes = kTileColumns * kPitch;

struct Pipeline {
  Barrier full[kStages], empty[kStages];
  alignas(8) float inScales[kStages][kFP8In ? kTileRows : 2];
};

// A stage is its panels of input rows, and then its weights.
DEVICE u32 inAddress(int stage) { return alignedShared() + stage * (kPanels * kPanelBytes + kWeightBytes); }
DEVICE u32 weightAddress(int stage) { return inAddress(stage) + kPanels * kPanelBytes; }

// Returns a chunk's place among a stage's weights, under the copy engine's swizzle of 64 or 128 bytes.
DEVICE u32 chunkOffset(int row, int chunk) {
  return row * kPitch + (chunk ^ (kBits == 4 ? row / 2 % 4 : row % 8)) * 16;
}

// Has the L2 cache fetch the scales of a box of weights, which are read one step ahead at most.
DEVICE void prefetchScales(const Product& p, int expert, int firstColumn, int firstRow) {
  const int rows = min(kTileOutputs, kOutputs - firstColumn);
  const u64 begin = ScaleRow(expert, firstRow).first, end = ScaleRow(expert, firstRow + rows - 1).first + kBlocks;
  const auto fetch = [&](const void* table, int size) {
    const u64 from = (u64(table) + begin * size + 15) & ~15ull, to = (u64(table) + end * size) & ~15ull;
    if (from < to) prefetch(reinterpret_cast<const void*>(from), to - from);
  };
  fetch(p.scales, kScaleBytes);
  if (kZeros) fetch(p.zeros, 1);
}

DEVICE void fetchWeights(const Product& p, const TensorMap& weights, Pipeline& pipe) {
  Ring<kStages> ring;
  forEachTile<kTileOutputs, kRowsFirst>(p, [&](Tile tile, int firstColumn) {
    prefetchScales(p, tile.expert, firstColumn, firstColumn);
    if (kGated) prefetchScales(p, tile.expert, firstColumn, kOutputs + firstColumn);
    const int row = tile.expert * kWeightRows + firstColumn;
    for (int step = 0; step < kSteps; step++, ring.advance()) {
      Barrier& full = pipe.full[ring.slot];
      pipe.empty[ring.slot].await(ring.lap ^ 1);
      full.arriveExpecting(kWeightBytes);
      copyBox(weightAddress(ring.slot), weights, step * kPitch / 2, row, full);
      if (kGated)
        copyBox(weightAddress(ring.slot) + kWeightBytes / 2, weights, step * kPitch / 2, row + kOutputs, full);
    }
  });
}

DEVICE void copyInputs(const Product& p, Pipeline& pipe, int thread) {
  constexpr int kScaledRows = kFP8In ? ceilDiv(kTileRows, kCopyingThreads) : 0;
  const int firstRow = thread / 8, octet = thread % 8;
  Ring<kStages> ring;
  forEachTile<kTileOutputs, kRowsFirst>(p, [&](Tile tile, int) {
    const auto inRow = [&](int row) { return u64(p.inRow(tile.first + min(row, tile.rows - 1))); };
    const char* rows[kTileRows / 8];
    const float* scales[kScaledRows + 1];
#pragma unroll
    for (int i = 0; i < kTileRows / 8; i++)
      rows[i] = reinterpret_cast<const char*>(p.in) + inRow(firstRow + 8 * i) * kInRowBytes;
#pragma unroll
    for (int i = 0; i < kScaledRows; i++) scales[i] = p.inScales + inRow(thread + kCopyingThreads * i) * kBlocks;
#pragma unroll 1
    for (int step = 0; step < kSteps; step++, ring.advance()) {
      pipe.empty[ring.slot].await(ring.lap ^ 1);
#pragma unroll
      for (int panel = 0; panel < kPanels; panel++) {
        const int byte = (step * kPanels + panel) * kPanelRowBytes + 16 * octet;
        const bool inside = kDepth % kStageDepth == 0 || byte < kInRowBytes;
        const u32 to = inAddress(ring.slot) + panel * kPanelBytes + panelOffset(firstRow, octet);
#pragma unroll
        for (int i = 0; i < kTileRows / 8; i++) {
          if (firstRow + 8 * i < tile.rows)
            copyAsync(to + 8 * i * kPanelRowBytes, rows[i] + (inside ? byte : 0), inside);
        }
      }
#pragma unroll
      for (int i = 0; i < kScaledRows; i++) {
        const int row = thread + kCopyingThreads * i;
        if (row < tile.rows) copyWordAsync(sharedAddress(&pipe.inScales[ring.slot][row]), scales[i] + step);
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

  // Returns this lane's word of two chunks, from its upper and lower row in turn.
  DEVICE uint4 loadWords(u32 weights, int firstChunk) const {
    const int row = (laneId() & 8 ? lower : upper) + laneId() % 8;
    return loadMatrices(weights + chunkOffset(row, firstChunk + laneId() / 16));
  }

  // Returns the operands of four products, which cover half a stage. Lane t of a quad has the scales of channels 32t
  // on.
  DEVICE void widenHalf(uint4 (&a)[4], u32 weights, int half, const u32 (&scales)[2]) const {
    uint4 words;
    if (kBits == 4) words = loadWords(weights, 2 * half);
#pragma unroll
    for (int run = 0; run < 2; run++) {
      u32 pairs[2][4];
#pragma unroll
      for (int row = 0; row < 2; row++) {
        const u32 scale =
            kGroup % kStageDepth == 0 ? scales[row] : __shfl_sync(kAllLanes, scales[row], 2 * half + run, 4);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const u32 chunk = weights + chunkOffset((row ? lower : upper) + laneId() / 4, 4 * half + 2 * run + i / 2);
          pairs[row][i] = kBits == 4 ? widen(wordOf(words, 2 * run + row), i, scale)
                                     : widen(loadHalfWord(chunk + i % 2 * 8 + 2 * (laneId() % 4)), 0, scale);
        }
      }
      a[2 * run] = {pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]};
      a[2 * run + 1] = {pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]};
    }
  }
};

// Stores sums whose columns are the tile's rows: elements 4j and 4j + 1 are this lane's upper row of weights times rows
// 8j + 2t and 8j + 2t + 1, and the next two its lower.
DEVICE void storeTransposed(const Product& p, Tile tile, int column, const float (&c)[kTileRows / 2]) {
  u64 scattered[ceilDiv(kTileRows, 32)];
#pragma unroll
  for (int i = 0; kScatter && i < ceilDiv(kTileRows, 32); i++) {
    scattered[i] = u64(p.outRow(tile.first + min(32 * i + laneId(), tile.rows - 1)));
  }
  const Bias biases[] = {p.biasOf(tile.expert, column), p.biasOf(tile.expert, column + 8)};
#pragma unroll
  for (int i = 0; i < kTileRows / 4; i++) {
    const int row = i / 2 * 8 + 2 * (laneId() % 4) + i % 2;
    char* out =
        kScatter ? reinterpret_cast<char*>(__shfl_sync(kAllLanes, scattered[i / 8], row)) : p.outRow(tile.first + row);
    if (row >= tile.rows) continue;
    const float scale = p.scaleOf(tile.first + row);
    const float upper = kSumFactor * c[i / 2 * 4 + i % 2], lower = kSumFactor * c[i / 2 * 4 + i % 2 + 2];
    storeOne(out, column, p.finish(scale, biases[0], upper, lower));
    if (!kGated) storeOne(out, column + 8, p.finish(scale, biases[1], lower, 0));
  }
}

DEVICE void multiplyTiles(const Product& p, Pipeline& pipe, int warp) {
  const Slab slab(warp);
  const int t = laneId() % 4;
  const auto release = [&](int slot) {
    __syncwarp();
    if (laneId() == 0) pipe.empty[slot].arrive();
  };
  Ring<kStages> ring;
  forEachTile<kTileOutputs, kRowsFirst>(p, [&](Tile tile, int firstColumn) {
    const int column = firstColumn + slab.upper + laneId() / 4;
    const ScaleRow rows[] = {{tile.expert, weightRow(column, 0)}, {tile.expert, weightRow(column, 1)}};
    StoredScale next[] = {rows[0].at(p, 32 * t), rows[1].at(p, 32 * t)};
    float c[kTileRows / 2] = {};
    uint4 a[2][4];
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < kSteps; step++, ring.advance()) {
      pipe.full[ring.slot].await(ring.lap);
      fenceAsync();  // it waits for earlier loads, so those of the next scales come after it
      u32 scales[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        scales[i] = kFP8In ? next[i].bits : next[i].prepared();
        next[i] = rows[i].at(p, (step + 1) * kStageDepth + 32 * t);
      }
      const u32 weights = weightAddress(ring.slot);
      const u64 b = describe(inAddress(ring.slot));
      if constexpr (kFP8In) {
        float part[kTileRows / 2];
#pragma unroll
        for (int i = 0; i < 4; i++) a[0][i] = slab.loadWords(weights, 2 * i);
        beginProducts();
#pragma unroll
        for (int i = 0; i < 4; i++) multiplyFP8(part, a[0][i], b + 2 * i, i > 0);
        commitProducts();
        awaitProducts<0>();
        pin(part);
#pragma unroll
        for (int i = 0; i < kTileRows / 2; i++) {
          const float inScale = pipe.inScales[ring.slot][i / 4 * 8 + 2 * t + i % 2];
          c[i] = fmaf(part[i], __uint_as_float(scales[i / 2 % 2]) * inScale, c[i]);
        }
        release(ring.slot);
      } else {
        // One half is widened while the other is multiplied.
#pragma unroll
        for (int half = 0; half < 2; half++) {
          slab.widenHalf(a[half], weights, half, scales);
          beginProducts();
#pragma unroll
          for (int i = 0; i < 4; i++) multiplyHeld(c, a[half][i], b + half * kPanelBytes / 16 + 2 * i, true);
          commitProducts();
          awaitProducts<1>();
          if (half == 0 && step > 0) release(previous);
        }
        previous = ring.slot;
      }
    }
    if (!kFP8In) {
      awaitProducts<0>();
      pin(c);
      release(previous);
    }
    storeTransposed(p, tile, column, c);
  });
}

KERNEL void __launch_bounds__(threadsFor(kMultiplyingWarps), 1)
    packed_wgmma(const __grid_constant__ Product p, const __grid_constant__ TensorMap weights) {
  __shared__ Pipeline pipe;
  takeRoles<kMultiplyingWarps, multiplyTiles, copyInputs, fetchWeights>(p, weights, pipe);
}
