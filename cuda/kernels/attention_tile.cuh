// What the tiled attention kernels share.
//
// The rows of a chunk are its tokens times the query heads of one key head, so that those heads share each tile of
// keys. Tiles of keys start at fixed positions, and one that a row cannot see leaves its sums as they are. So a row's
// result does not depend on how its sequence was cut into chunks.
//
// Constants: those of attention.cuh; kTileRows; kTileKeys; kDecodesToo, to treat every sequence as a chunk.
#pragma once
#include "attention.cuh"

// A block's rows.
struct QueryTile {
  int rows = 0;
  int kvHead, firstRow, firstToken, firstPosition;  // the last two are the chunk's
  const int* table;

  // Rows past the end count as the last.
  DEVICE int position(int row) const { return firstPosition + (firstRow + min(row, rows - 1)) / kGroup; }
  DEVICE int token(int row) const { return firstToken + (firstRow + row) / kGroup; }
  DEVICE int head(int row) const { return kvHead * kGroup + (firstRow + row) % kGroup; }
  // Returns the keys that rows up to this one see.
  DEVICE int keys(int row) const { return position(row) + 1; }
};

// Sequence s owns the blocks from firstBlock(s) on, which is never too few, and needs no running sum. The grid runs
// through them backwards, so that the longest rows start first.
DEVICE QueryTile findTile(const Attention& a) {
  const auto firstBlock = [&](int s) { return a.starts[s] * kGroup / kTileRows + s; };
  const int block = (gridDim.x - 1 - blockIdx.x) / kKVHeads;
  int low = kDecodesToo ? 0 : *a.decodes, high = *a.decodes + *a.chunks;
  if (low == high || block < firstBlock(low) || block >= firstBlock(high)) return {};
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (firstBlock(middle) <= block) low = middle;
    else high = middle;
  }
  const int firstToken = a.starts[low], firstRow = (block - firstBlock(low)) * kTileRows;
  const int rows = min(kTileRows, (a.starts[low + 1] - firstToken) * kGroup - firstRow);
  return {max(rows, 0), int(blockIdx.x % kKVHeads), firstRow,
          firstToken,   a.positions[firstToken],    a.pages + a.pageStarts[low]};
}

// The running softmax of a warp's 16 rows. Its arrays are accumulators, as mma.cuh describes them.
struct RunningSoftmax {
  float out[kHeadDim / 2] = {};
  float largest[2] = {-infinity(), -infinity()}, total[2] = {};

  // Takes the scores of the keys from firstKey on, and gives their weights as the left operands of a product with the
  // values. The caller adds that product to `out`.
  DEVICE void weigh(float (&s)[kTileKeys / 2], const QueryTile& tile, int warpRow, int firstKey, float scale,
                    uint4 (&weights)[kTileKeys / 16]) {
    if (firstKey + kTileKeys > tile.keys(warpRow)) {
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const int visible = tile.keys(warpRow + laneId() / 4 + 8 * h) - firstKey - 2 * (laneId() % 4);
#pragma unroll
        for (int i = 0; i < kTileKeys / 4; i++) {
          if (i / 2 * 8 + i % 2 >= visible) s[i / 2 * 4 + 2 * h + i % 2] = -infinity();
        }
      }
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float top = largest[h];
#pragma unroll
      for (int j = 0; j < kTileKeys / 8; j++) top = fmaxf(top, fmaxf(s[4 * j + 2 * h], s[4 * j + 2 * h + 1]));
      top = reduceLanes<1, 4>(top, Max());
      const float shift = top * scale, keep = exp2Fast(largest[h] * scale - shift);
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kTileKeys / 4; i++) {
        float& x = s[i / 2 * 4 + 2 * h + i % 2];
        sum += x = exp2Fast(fmaf(x, scale, -shift));
      }
      largest[h] = top, total[h] = fmaf(total[h], keep, sum);
#pragma unroll
      for (int i = 0; i < kHeadDim / 4; i++) out[i / 2 * 4 + 2 * h + i % 2] *= keep;
    }
#pragma unroll
    for (int j = 0; j < kTileKeys / 16; j++) {
      const float* x = &s[8 * j];
      weights[j] = {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
    }
  }

  DEVICE void store(const Attention& a, const QueryTile& tile, int warpRow) const {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const int row = warpRow + laneId() / 4 + 8 * h;
      const float scale = __frcp_rn(reduceLanes<1, 4>(total[h], Sum()));
      bf16* to = a.out + (u64(tile.token(row)) * kHeads + tile.head(row)) * kHeadDim;
      storeRow<kHeadDim / 8>(to, row < tile.rows ? kHeadDim : 0,
                             [&](int j) { return pack(out[4 * j + 2 * h] * scale, out[4 * j + 2 * h + 1] * scale); });
    }
  }
};
