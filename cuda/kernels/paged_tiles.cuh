// The part of a Source of attention_pipeline.cuh that loads keys and values from a paged cache. The four producer warps
// share the pages of each tile. They have TMA copy whole pages of BF16, and copy the others themselves.
//
// Op has the caches, `keys` and `values`. They are [pages, kKVHeads, kPageSize, kHeadDim] if kHeadsFirst, and otherwise
// [pages, kPageSize, kKVHeads * kHeadDim]. The maps see them as rows of their last axis, and a box is a page of one
// panel.
#pragma once
#include "attention_pipeline.cuh"

template <class Shape, class Op, int kHeadDim, bool kHeadsFirst>
struct PagedTiles {
  using Cache = KVCache<Shape>;
  using Tile = QueryTile<Shape>;
  static constexpr int kKeyDim = kHeadDim, kValueDim = kHeadDim, kArrivals = 4, kPanels = kHeadDim / kPanelK;
  static constexpr int kRowChannels = kHeadsFirst ? kHeadDim : Shape::kKVHeads * kHeadDim;
  static constexpr bool kFP8Cache = Shape::kFP8Cache;

  const Op& a;
  const TensorMap &keyMap, &valueMap;

  // These say where a KV head's part of a page begins.
  static DEVICE int firstRow(int page, int kvHead) {
    return (kHeadsFirst ? page * Shape::kKVHeads + kvHead : page) * kPageSize;
  }
  static DEVICE int firstColumn(int kvHead) { return kHeadsFirst ? 0 : kvHead * kHeadDim; }

  // A box is one panel of one page. A warp has one panel of every kPageStep-th page, and its lane i looks after the
  // i-th of those boxes.
  static constexpr int kPageStep = 4 / kPanels, kBoxes = Shape::kTileKeys / kPageSize / kPageStep;
  static DEVICE int panel() { return threadIdx.x / 32 % kPanels; }
  static DEVICE int pageOf(int box) { return threadIdx.x / 32 % 4 / kPanels + box * kPageStep; }
  static DEVICE u32 boxAddress(const Buffer& buffer, int box) {
    return buffer.address + (panel() * Shape::kTileKeys + pageOf(box) * kPageSize) * kPanelRowBytes;
  }

  // Starts to copy the first rows of a box, and zeros for the rest. A lane's 16 bytes of FP8 go where the first of
  // their two vectors belongs.
  static DEVICE void copyRows(u32 to, const typename Cache::Cached* page, int rows) {
    constexpr int kLaneVecs = kFP8Cache ? 2 : 1, kRowLanes = 8 / kLaneVecs;
    const int vec = laneId() % kRowLanes * kLaneVecs;
#pragma unroll
    for (int first = 0; first < kPageSize; first += 32 / kRowLanes) {
      const int row = first + laneId() / kRowLanes;
      copyAsync(to + panelOffset(row, vec), page + row * kRowChannels + panel() * kPanelK + 8 * vec, row < rows);
    }
  }

  template <bool kValues>
  DEVICE void copy(const Tile& tile, int firstKey, const Buffer& buffer) const {
    const int end = tile.keys(Shape::kTileRows), key = firstKey + pageOf(laneId()) * kPageSize;
    const bool seen = laneId() < kBoxes && key < end && key + kPageSize > tile.hidden(0);
    const int page = seen ? tile.table[key / kPageSize] : 0, rows = seen ? min(end - key, kPageSize) : 0;
    const auto copyByWarp = [&](int box) {
      const u64 offset =
          u64(firstRow(__shfl_sync(kAllLanes, page, box), tile.kvHead)) * kRowChannels + firstColumn(tile.kvHead);
      copyRows(boxAddress(buffer, box), (kValues ? a.values : a.keys) + offset, __shfl_sync(kAllLanes, rows, box));
    };
    buffer.awaitEmpty();

    if (kFP8Cache) {
#pragma unroll
      for (int box = 0; box < kBoxes; box++) copyByWarp(box);
      return commitCopies();
    }

    // Slots past the tile's last key may hold NaN. The mask hides it in a score, but a weight of zero does not hide it
    // in a value.
    const bool partial = kValues && rows % kPageSize != 0;
    const u32 partials = __ballot_sync(kAllLanes, partial);
    if (partials != 0) {
      copyByWarp(__ffs(partials) - 1);
      commitCopies();
      awaitCopies<0>();
      fenceAsyncProxy();
    }
    MBarrier& full = buffer.stage.full;
    __syncwarp();
    if (laneId() == 0) full.arriveExpecting((kBoxes - __popc(partials)) * kPageSize * kPanelRowBytes);
    __syncwarp();
    constexpr int kNoRow = -kPageSize;  // outside the cache, where TMA reads zeros
    const int row = seen ? firstRow(page, tile.kvHead) : kNoRow;
    if (laneId() < kBoxes && !partial) {
      tmaLoad(boxAddress(buffer, laneId()), kValues ? valueMap : keyMap, firstColumn(tile.kvHead) + panel() * kPanelK,
              row, full);
    }
    __syncwarp();
  }

  // Turns a buffer of FP8 into BF16. Each lane widens what it copied, half a box at a time, and loads one ahead.
  DEVICE void finish(const Buffer& buffer, bool oneFollows) const {
    if (!kFP8Cache) return;
    if (oneFollows) awaitCopies<1>();
    else awaitCopies<0>();
    const u32 first = boxAddress(buffer, 0) + panelOffset(laneId() / 4, laneId() % 4 * 2);
    const auto vec = [&](int half, int which) -> uint4& {
      const int row = half / 2 * kPageStep * kPageSize + half % 2 * 8;
      return sharedAt<uint4>((first ^ 16 * which) + row * kPanelRowBytes);
    };
    uint4 next = vec(0, 0);
#pragma unroll(Shape::kTileRows > 128 ? 1 : 2 * kBoxes)  // beside three consumers, a producer has fewer registers
    for (int half = 0; half < 2 * kBoxes; half++) {
      const uint4 bytes = next;
      if (half + 1 < 2 * kBoxes) next = vec(half + 1, 0);
      vec(half, 0) = widenFP8({bytes.x, bytes.y});
      vec(half, 1) = widenFP8({bytes.z, bytes.w});
    }
    fenceAsyncProxy();
    __syncwarp();
    if (laneId() == 0) buffer.stage.full.arrive();
  }
};
