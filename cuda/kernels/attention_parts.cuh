// Split-KV attention for attention_pipeline.cuh. A short chunk deep in a long context has too few tiles of queries to
// fill the card, so each tile's keys are divided into parts. Every warp leaves its sums for a part in global memory,
// and the one that comes last merges them, always in the same order.
//
// Shape: that of query_tile.cuh; kParts, the most parts of all tiles together, or 0 to split none.
#pragma once
#include "query_tile.cuh"

// A tile of queries with some of its keys. Parts are numbered across the tiles: all first ones, then all second ones.
template <class Shape>
struct TilePart : QueryTile<Shape> {
  using Tile = QueryTile<Shape>;
  static constexpr int kTileKeys = Shape::kTileKeys;
  static constexpr bool kSplits = Shape::kParts > 0;

  int tile, tiles, part, parts;

  // Returns the most parts that each of so many tiles can have. Those that fill most of the card gain nothing by two.
  static DEVICE int mostParts(int tiles) { return kSplits && 3 * tiles <= Shape::kParts ? Shape::kParts / tiles : 1; }

  // Merging a part takes about as long as attending to a tile of keys, so the best number is the root of theirs.
  DEVICE void become(int number, int allTiles) {
    if (!kSplits || this->rows == 0) return;
    tiles = allTiles, tile = number % tiles, part = number / tiles;
    parts = min(mostParts(tiles), int(sqrtf(sharedKeyTiles())));
    if (parts < 3) parts = 1;
    if (part >= parts) this->rows = 0;
  }

  DEVICE int begin() const { return kSplits ? boundary(part) : Tile::firstKey(); }
  DEVICE int end() const { return kSplits && part + 1 < parts ? boundary(part + 1) : Tile::keys(Shape::kTileRows); }

 private:
  static_assert(!kSplits || Shape::kWindow == 0, "every row sees the first key of every part");

  DEVICE int sharedKeyTiles() const { return ceilDiv(Tile::keys(0), kTileKeys); }
  DEVICE int boundary(int part) const { return sharedKeyTiles() * part / parts * kTileKeys; }
};

// The sums of all parts, as the lanes hold them. The counters are zero between launches.
template <class Shape, int kChannels>
struct PartialSums {
  static constexpr int kWarps = Shape::kTileRows / 16, kVec4s = kChannels / 8;

  struct OfWarp {
    float4 out[kVec4s][32], weights[32];  // the two rows' largest scores, and their sums of weights
  };

  OfWarp* partials;  // [kParts, kWarps]
  u32* arrivals;     // the same

  // Adds a warp's sums, and reports whether they were its rows' last. `softmax` then has those of all parts.
  DEVICE bool merge(RunningSoftmax<Shape, kChannels>& softmax, const TilePart<Shape>& of, int warp, float scale) const {
    const auto partial = [&](int part) -> OfWarp& { return partials[(part * of.tiles + of.tile) * kWarps + warp]; };
    const int lane = laneId();
    float* out = softmax.out;
    OfWarp& own = partial(of.part);
#pragma unroll
    for (int i = 0; i < kVec4s; i++) own.out[i][lane] = {out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3]};
    own.weights[lane] = {softmax.largest[0], softmax.largest[1], softmax.total[0], softmax.total[1]};
    __syncwarp();
    int before = 0;
    if (lane == 0) {
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(&arrivals[of.tile * kWarps + warp]), "r"(of.parts - 1)
                   : "memory");
    }
    __syncwarp();
    if (__shfl_sync(kAllLanes, before, 0) < of.parts - 1) return false;

    softmax = {};
#pragma unroll 1
    for (int part = 0; part < of.parts; part++) {
      const OfWarp& other = partial(part);
      const float4 weights = __ldcg(&other.weights[lane]);
      float keep[2], add[2];
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const float largest = h ? weights.y : weights.x, top = fmaxf(softmax.largest[h], largest);
        keep[h] = exp2Fast(softmax.largest[h] * scale - top * scale), add[h] = exp2Fast(largest * scale - top * scale);
        softmax.largest[h] = top,
        softmax.total[h] = fmaf(softmax.total[h], keep[h], (h ? weights.w : weights.z) * add[h]);
      }
#pragma unroll
      for (int i = 0; i < kVec4s; i++) {
        const float4 v = __ldcg(&other.out[i][lane]);
        const float sums[] = {v.x, v.y, v.z, v.w};
#pragma unroll
        for (int j = 0; j < 4; j++) out[4 * i + j] = fmaf(out[4 * i + j], keep[j / 2], sums[j] * add[j / 2]);
      }
    }
    return true;
  }
};
