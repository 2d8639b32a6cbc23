// An indexer's picks as masks, with a bit for each kBlock positions. Early in a context a token picks a large share of
// it. Dense attention under such a mask is then faster than a gather, since a chunk's tokens share each tile of keys.
//
// Shape: kBlock, a power of two; kLists, the lists of picks that a token has: 1, or one for each KV head.
#pragma once
#include "batch.cuh"

struct PickMasks {
  u32* words;   // [tokens, kLists, stride]
  int stride;   // a multiple of 4
  int context;  // tokens of chunks before this position have masks
};

// The masks of a warp's 16 rows of a QueryTile, as attention_pipeline.cuh applies them.
template <class Shape>
class RowMasks {
  static constexpr int kBlock = Shape::kBlock, kTileKeys = Shape::kTileKeys, kWords = ceilDiv(kTileKeys, 32 * kBlock);

  static_assert((kBlock & kBlock - 1) == 0 && (kTileKeys & kTileKeys - 1) == 0, "a tile's bits are aligned");

  struct alignas(4 * kWords) Bits {
    u32 at[kWords];
  };

  const PickMasks& masks;
  u32 firstWords[2];  // of rows g and g + 8
  Bits bits[2];

 public:
  template <class Tile>
  DEVICE RowMasks(const PickMasks& masks, const Tile& tile, int warpRow) : masks(masks) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const int token = tile.token(min(warpRow + laneId() / 4 + 8 * h, tile.rows - 1));
      firstWords[h] = (token * Shape::kLists + tile.kvHead % Shape::kLists) * masks.stride;
    }
  }

  // A row may have no pick in its first tile, and then its largest score must still be finite.
  DEVICE void prepare(float (&largest)[2]) const { largest[0] = largest[1] = -1e30f; }

  DEVICE void load(u32 firstKey) {
#pragma unroll
    for (int h = 0; h < 2; h++)
      bits[h] = *reinterpret_cast<const Bits*>(masks.words + (firstWords[h] + firstKey / kBlock / 32));
  }

  // A key's number is firstKey + 8j + 2t + i. Those terms share no bit, so each can be divided by kBlock alone.
  DEVICE void apply(float (&scores)[kTileKeys / 2], u32 firstKey) const {
    const u32 shift = firstKey % (32 * kBlock) / kBlock + 2 * (laneId() % 4) / kBlock;
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; i++) {
      const int bit = (i / 4 * 8 + i % 2) / kBlock;
      if ((bits[i / 2 % 2].at[bit / 32] >> shift & 1u << bit % 32) == 0) scores[i] = -infinity();
    }
  }
};
