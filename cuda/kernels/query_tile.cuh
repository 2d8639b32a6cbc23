// Tiles of queries, and their online softmax over tiles of keys, as in FlashAttention.
//
// The "rows" of a chunk are its tokens times the query heads of one KV head, so that those heads share each tile of
// keys. Tiles of keys start at fixed positions, and one that a row cannot see leaves its sums as they are. So a row's
// result does not depend on how its sequence was cut into chunks.
//
// Shape: that of kv_cache.cuh; kTileRows; kTileKeys; kDecodesToo, to treat every sequence as a chunk.
#pragma once
#include "kv_cache.cuh"
#include "online_softmax.cuh"

// A block's rows.
template <class Shape>
struct QueryTile {
  using Cache = KVCache<Shape>;
  static constexpr int kWindow = Shape::kWindow, kTileRows = Shape::kTileRows, kTileKeys = Shape::kTileKeys;
  static constexpr int kGroup = Cache::kGroup;

  int rows;
  int kvHead, firstRow, firstToken, firstPosition;  // the last two are the chunk's
  const int* table;                                 // the sequence's block table
  int sequence;

  // Rows past the end count as the last.
  DEVICE int position(int row) const { return firstPosition + (firstRow + min(row, rows - 1)) / kGroup; }
  DEVICE int token(int row) const { return firstToken + (firstRow + row) / kGroup; }
  DEVICE int head(int row) const { return kvHead * kGroup + (firstRow + row) % kGroup; }
  // Returns the keys that rows up to this one see.
  DEVICE int keys(int row) const { return position(row) + 1; }
  // Returns the keys that have left the window for this row, and so for all later ones.
  DEVICE int hidden(int row) const { return Cache::windowStart(position(row)); }
  // Returns where the block's first tile of keys starts.
  DEVICE int firstKey() const { return hidden(0) / kTileKeys * kTileKeys; }

  // Keys that no row sees may be NaN or have no page, so zeros stand in for them.
  DEVICE bool sees(int key) const { return key < keys(kTileRows) && (!kWindow || key >= hidden(0)); }
  DEVICE int nearestSeen(int key) const { return min(kWindow ? max(key, hidden(0)) : key, keys(kTileRows) - 1); }

  // Returns a tile whose rows all stand at the chunk's last position.
  DEVICE QueryTile atLastToken(const Batch& b) const {
    return {1, kvHead, 0, firstToken, b.positions[b.starts[sequence + 1] - 1], table, sequence};
  }
};

// Numbers the tiles of sequences `first` to `end` - 1. Sequence s starts at the tile that its first row would lie in,
// plus s: that always leaves it enough numbers, and needs no prefix sum.
template <class Shape>
struct QueryTiles {
  static constexpr int kTileRows = Shape::kTileRows, kGroup = KVCache<Shape>::kGroup;

  int first, end;

  static DEVICE QueryTiles ofChunks(const Batch& b) {
    return {Shape::kDecodesToo ? 0 : *b.decodes, *b.decodes + *b.chunks};
  }

  static DEVICE int firstOf(const Batch& b, int s) { return b.starts[s] * kGroup / kTileRows + s; }

  // The tile has no rows if no sequence uses the number.
  DEVICE QueryTile<Shape> at(const Batch& b, int number, int kvHead) const {
    const int s = findOwner(number, first, end, [&](int s) { return firstOf(b, s); });
    if (s < 0) return {};
    const int firstToken = b.starts[s], firstRow = (number - firstOf(b, s)) * kTileRows;
    const int rows = min(kTileRows, (b.starts[s + 1] - firstToken) * kGroup - firstRow);
    return {
        max(rows, 0), kvHead, firstRow, firstToken, b.positions[firstToken], b.blockTables + b.blockTableStarts[s], s};
  }
};

// Returns this block's tile, which has no rows if the block is not needed. The grid runs through the tiles backwards,
// so that those with the most keys start first.
template <class Shape>
DEVICE QueryTile<Shape> findTile(const Batch& b) {
  constexpr int kKVHeads = Shape::kKVHeads;
  return QueryTiles<Shape>::ofChunks(b).at(b, (gridDim.x - 1 - blockIdx.x) / kKVHeads, blockIdx.x % kKVHeads);
}

// The online softmax of a warp's 16 rows of a QueryTile, with their results so far. Its arrays are accumulators, as
// mma.cuh describes them.
template <class Shape, int kChannels>
struct RunningSoftmax : OnlineSoftmax<Shape::kTileKeys> {
  using Online = OnlineSoftmax<Shape::kTileKeys>;
  static constexpr int kWindow = Shape::kWindow, kTileKeys = Shape::kTileKeys;

  float out[kChannels / 2] = {};

  // A window may hide a row's first tile, and then its largest score must still be finite.
  DEVICE RunningSoftmax() : Online(kWindow ? -1e30f : -infinity()) {}

  // Takes the scores of the keys from firstKey on, and gives their weights as the left operands of an mma with the
  // values. The caller adds its result to `out`.
  DEVICE void weigh(float (&s)[kTileKeys / 2], const QueryTile<Shape>& tile, int warpRow, int firstKey, float scale,
                    uint4 (&weights)[kTileKeys / 16]) {
    mask(s, tile, warpRow, firstKey);
    rescale(exponentiate(s, scale));
    pack(s, weights);
  }

  // The steps of weigh follow, for kernels that run a GEMM between them.
  static DEVICE void mask(float (&s)[kTileKeys / 2], const QueryTile<Shape>& tile, int warpRow, int firstKey) {
    if (firstKey + kTileKeys > tile.keys(warpRow)) {
#pragma unroll
      for (int h = 0; h < 2; h++) Online::showFirst(s, h, tile.keys(warpRow + laneId() / 4 + 8 * h) - firstKey);
    }
    if (kWindow && firstKey < tile.hidden(warpRow + 15)) {
#pragma unroll
      for (int h = 0; h < 2; h++) Online::hideFirst(s, h, tile.hidden(warpRow + laneId() / 4 + 8 * h) - firstKey);
    }
  }

  // Turns scores into weights, and returns the factors by which `out` must shrink to match them.
  DEVICE Array<float, 2> exponentiate(float (&s)[kTileKeys / 2], float scale) {
    Array<float, 2> keep;
#pragma unroll
    for (int h = 0; h < 2; h++) keep.at[h] = Online::weighRow(s, h, scale);
    return keep;
  }

  DEVICE void rescale(Array<float, 2> keep) {
#pragma unroll
    for (int i = 0; i < kChannels / 2; i++) out[i] *= keep.at[i / 2 % 2];
  }

  static DEVICE void pack(const float (&s)[kTileKeys / 2], uint4 (&weights)[kTileKeys / 16]) {
#pragma unroll
    for (int j = 0; j < kTileKeys / 16; j++) weights[j] = Online::operand(s, j);
  }

  // Divides the rows by their sums of weights, and stores each at address(row).
  template <class Address>
  DEVICE void store(const QueryTile<Shape>& tile, int warpRow, Address address) const {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const int row = warpRow + laneId() / 4 + 8 * h;
      const float scale = __frcp_rn(Online::sum(h)), *x = out + 2 * h;
      storeRow<kChannels / 8>(address(row), row < tile.rows ? kChannels : 0,
                              [&](int j) { return packBF16(x[4 * j] * scale, x[4 * j + 1] * scale); });
    }
  }
};
