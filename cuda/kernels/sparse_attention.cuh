// What the kernels of sparse attention (ops.SparseAttention) share. A token's keys stand in a list: those of its
// window, and then its entries. Where a step has few tokens, each list is split into parts, which
// sparse_attention_merge joins.
//
// Shape: that of kv_cache.cuh, with no kWindow, and
//   kKeyDim, kValueDim   of a head; kValuesApart says that the values have a cache of their own
//   kRecent              the operation's Window
//   kRatio               of the entries, or 0 if there are none
//   kTopK, kBlock        of the picks; kTopK is 0 if there are none
//   kTail                as in the operation; kOneList says that all KV heads have the same picks
//   kSinks; kQueryRow, the channels of a token's queries; kQueryStride and kOutStride, from one head to the next
//   kTileKeys            as in mla_tile.cuh
#pragma once
#include "entries.cuh"
#include "head_parts.cuh"
#include "pick_masks.cuh"

template <class Shape>
struct SparseAttention : Batch {
  using Cached = typename KVCache<Shape>::Cached;
  static constexpr int kHeads = Shape::kHeads, kKVHeads = Shape::kKVHeads, kRecent = Shape::kRecent;
  static constexpr int kRatio = Shape::kRatio, kTopK = Shape::kTopK, kBlock = Shape::kBlock;

  // These, and the methods below that take a head, are what mla_tile.cuh asks for.
  static constexpr int kWidth = Shape::kKeyDim, kLatentDim = Shape::kValueDim;
  static constexpr bool kValuesApart = Shape::kValuesApart, kSinks = Shape::kSinks;

  using Partial = HeadPartial<kLatentDim>;
  using Split = HeadParts<kHeads>;

  struct Window {
    const int* table;
    int oldest, keys;
  };

  Batch windowBatch;
  const bf16* queries;
  bf16* out;
  const Cached *keys, *values, *recent;
  const int* picks;  // [tokens, kKVHeads, kTopK]
  const float* sinks;
  float scale;  // of the scores, times log2(e)
  int mostParts;
  PickMasks masks;
  int fillingTokens;  // of a chunk whose tiles of queries fill the card; 0 if nothing is masked

  // Returns the position before which masked_attention takes a sequence's tokens. It is earlier for a short
  // chunk, whose few tiles would each go through the whole context while the rest of the card is idle.
  DEVICE int maskedContext(int sequence) const {
    if (fillingTokens == 0 || sequence < *decodes) return 0;
    const float share = __fdividef(starts[sequence + 1] - starts[sequence], fillingTokens);
    return min(int(fminf(share, 1) * masks.context), masks.context);
  }

  // Returns the window of a block's token, for cachedRow.
  static DEVICE Window& window() {
    __shared__ Window ofBlock;
    return ofBlock;
  }

  // As ops.SparseAttention.Count, both parts together.
  DEVICE int countKeys(int token) const {
    int entries = 0;
    if constexpr (kRatio > 0) entries = (positions[token] + 1) / kRatio;
    if constexpr (kTopK > 0)
      entries -= max((Shape::kTail ? entries / kBlock : ceilDiv(entries, kBlock)) - kTopK, 0) * kBlock;
    return min(positions[token] + 1, kRecent) + entries;
  }

  // A part has at least two tiles of keys. A list is split only if that saves more tiles than the merge costs.
  DEVICE Split splitOf(int token) const {
    constexpr int kMergeCost = 4;
    const int tiles = ceilDiv(countKeys(token), Shape::kTileKeys), parts = max(min(tiles / 2, mostParts), 1);
    return {token * mostParts, tiles - ceilDiv(tiles, parts) > kMergeCost ? parts : 1};
  }

  DEVICE Window windowOf(int token) const {
    if (kRecent == 0) return {};
    const int end = positions[token] + 1, keys = min(end, kRecent);
    return {blockTableOf(windowBatch, token), end - keys, keys};
  }

  // Returns which of the cache's entries is number i among those of a token and a KV head.
  DEVICE u32 entryOf(int token, int kvHead, u32 i) const {
    if constexpr (kTopK == 0) {
      return i;
    } else {
      const u64 list = Shape::kOneList ? token : u64(token) * kKVHeads + kvHead;
      const int block = i / kBlock, whole = Shape::kTail ? (positions[token] + 1) / kRatio / kBlock : 0;
      const bool inTail = Shape::kTail && block >= min(whole, kTopK);
      return (inTail ? whole : picks[list * kTopK + block]) * kBlock + i % kBlock;
    }
  }

  DEVICE const Cached* windowRow(const Window& w, int kvHead, int key) const {
    return recent + (entryRow<1>(w.table, w.oldest + key) * kKVHeads + kvHead) * kWidth;
  }
  DEVICE const Cached* keysRow(const int* table, int kvHead, int entry) const {
    return keys + (entryRow<kRatio ? kRatio : 1>(table, entry) * kKVHeads + kvHead) * kWidth;
  }

  template <class Tile>
  DEVICE const Cached* cachedRow(const Tile& tile, int key) const {
    const int inWindow = kRecent > 0 ? window().keys : 0;
    if (kRatio == 0 || kRecent > 0 && key < inWindow) return windowRow(window(), tile.kvHead, key);
    return keysRow(tile.table, tile.kvHead, entryOf(tile.firstToken, tile.kvHead, key - inWindow));
  }

  DEVICE long long valueOffset() const { return values - keys; }
  DEVICE float sink(int head) const { return sinks[head] * kLog2E / scale; }
  DEVICE const bf16* absorbed(int token, int head) const {
    return queries + u64(token) * Shape::kQueryRow + head * Shape::kQueryStride;
  }
  DEVICE bf16* attended(int token, int head) const { return out + (u64(token) * kHeads + head) * Shape::kOutStride; }
};
