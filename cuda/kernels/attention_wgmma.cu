// Causal prefill attention over the paged KV cache (ops.Attention), for Hopper and heads of 64, 128 or 256 channels.
// attention_rope has already filled the cache.
//
//   qkv: [tokens, heads, kHeadDim] bf16, keys, values: [pages, kKVHeads, kPageSize, kHeadDim]
//   -> out: [tokens, kHeads, kHeadDim] bf16
//
// attention_pipeline.cuh does the arithmetic. Here the four producer warps share the pages of each tile of keys. They
// have TMA copy whole pages of BF16, and copy the others themselves.
//
// Shape: that of attention.cuh and attention_pipeline.cuh; kRotates, if the queries still lack their norm and RoPE.
#include "attention_pipeline.cuh"
#include "attention_prefill.cuh"

template <class Shape>
struct PagedSource {
  using Op = Attention<Shape>;
  using Cache = KVCache<Shape>;
  using Tile = QueryTile<Shape>;
  static constexpr int kHeadDim = Shape::kHeadDim, kKeyDim = kHeadDim, kValueDim = kHeadDim, kArrivals = 4;
  static constexpr int kPanels = kHeadDim / kPanelK;
  static constexpr bool kFP8Cache = Shape::kFP8Cache;

  const Op& a;
  const TensorMap &keyMap, &valueMap;

  DEVICE const Batch& batch() const { return a; }
  DEVICE float scale() const { return a.scale; }
  DEVICE QueryTiles<Shape> tiles() const { return QueryTiles<Shape>::ofChunks(a); }
  DEVICE int heads() const { return Shape::kKVHeads; }
  DEVICE const bf16* query(const Tile& tile, int row) const { return a.head(tile.token(row), tile.head(row)); }

  // Applies the QK norm and RoPE, as HeadRope does. A lane has two channels of each vector of two rows.
  DEVICE void prepare(uint4* held, const Tile& tile, int warpRow) const {
    if constexpr (Shape::kRotates) {
      static_assert(Shape::kHeldDim == kHeadDim && Shape::kQKNorm != kNormAllHeads,
                    "four lanes have all that it takes");
      constexpr int kVecs = kHeadDim / 8, kPairs = Shape::kRotaryDim / 16;
      const auto load = [](const float* row, int vec) {
        return reinterpret_cast<const float2*>(row)[4 * vec + laneId() % 4];
      };
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const auto word = [&](int vec) -> u32& {
          uint4& step = held[vec / 2];
          return vec % 2 ? (h ? step.w : step.z) : (h ? step.y : step.x);
        };
        float2 x[kVecs];
        float squares = 0;
#pragma unroll
        for (int vec = 0; vec < kVecs; vec++) {
          x[vec] = unpackBF16(word(vec));
          squares = fmaf(x[vec].x, x[vec].x, fmaf(x[vec].y, x[vec].y, squares));
        }
        if (Shape::kQKNorm == kNormEachHead) {
          const float factor = rsqrtf(reduceLanes<1, 4>(squares, Sum()) / kHeadDim + a.eps);
#pragma unroll
          for (int vec = 0; vec < kVecs; vec++) {
            const float2 weight = load(a.qNorm, vec);
            x[vec] = {x[vec].x * factor * weight.x, x[vec].y * factor * weight.y};
          }
        }
        const float* table = a.ropeTable + u64(tile.position(warpRow + laneId() / 4 + 8 * h)) * Shape::kRotaryDim;
#pragma unroll
        for (int vec = 0; vec < kPairs; vec++) {
          const float2 cosine = load(table, vec), sine = load(table, kPairs + vec), first = x[vec],
                       second = x[kPairs + vec];
          x[vec] = {fmaf(first.x, cosine.x, -second.x * sine.x), fmaf(first.y, cosine.y, -second.y * sine.y)};
          x[kPairs + vec] = {fmaf(second.x, cosine.x, first.x * sine.x), fmaf(second.y, cosine.y, first.y * sine.y)};
        }
#pragma unroll
        for (int vec = 0; vec < kVecs; vec++) word(vec) = packBF16(x[vec].x, x[vec].y);
      }
    }
  }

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
      copyAsync(to + panelOffset(row, vec), page + row * kHeadDim + panel() * kPanelK + 8 * vec, row < rows);
    }
  }

  DEVICE void prefetchGates(const Tile& tile) const {
    const int row = threadIdx.x % 128;
    if (Shape::kGated && row < tile.rows) prefetch(a.gates(tile.token(row), tile.head(row)), 2 * kHeadDim);
  }

  template <bool kValues>
  DEVICE void copy(const Tile& tile, int firstKey, const Buffer& buffer) const {
    const int end = tile.keys(Shape::kTileRows), key = firstKey + pageOf(laneId()) * kPageSize;
    const bool seen = laneId() < kBoxes && key < end && key + kPageSize > tile.hidden(0);
    const int page = seen ? tile.table[key / kPageSize] : 0, rows = seen ? min(end - key, kPageSize) : 0;
    const auto copyByWarp = [&](int box) {
      const u64 offset = Op::pageOffset(__shfl_sync(kAllLanes, page, box), tile.kvHead);
      copyRows(boxAddress(buffer, box), (kValues ? a.values : a.keys) + offset, __shfl_sync(kAllLanes, rows, box));
    };
    if (!kValues && firstKey + Shape::kTileKeys >= end) prefetchGates(tile);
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
    const int row = seen ? (page * Shape::kKVHeads + tile.kvHead) * kPageSize : kNoRow;
    if (laneId() < kBoxes && !partial) {
      tmaLoad(boxAddress(buffer, laneId()), kValues ? valueMap : keyMap, panel() * kPanelK, row, full);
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
      return *static_cast<uint4*>(__cvta_shared_to_generic((first ^ 16 * which) + row * kPanelRowBytes));
    };
    uint4 next = vec(0, 0);
#pragma unroll(Shape::kTileRows > 128 ? 1 : 2 * kBoxes)  // beside three consumers, a producer has fewer registers
    for (int half = 0; half < 2 * kBoxes; half++) {
      const uint4 bytes = next;
      if (half + 1 < 2 * kBoxes) next = vec(half + 1, 0);
      vec(half, 0) = widenCached({bytes.x, bytes.y});
      vec(half, 1) = widenCached({bytes.z, bytes.w});
    }
    fenceAsyncProxy();
    __syncwarp();
    if (laneId() == 0) buffer.stage.full.arrive();
  }

  DEVICE NoMask mask(const Tile&, int) const { return {}; }

  DEVICE void store(const RunningSoftmax<Shape, kHeadDim>& softmax, const Tile& tile, int warpRow) const {
    storeResults(a, softmax, tile, warpRow);
  }
};

// The maps see the cache as rows of kHeadDim channels, and their boxes are a page of one panel.
template <class Shape>
__global__ void __launch_bounds__(AttentionPipeline<Shape, PagedSource<Shape>>::kThreads, 1)
    attention_wgmma(const __grid_constant__ Attention<Shape> a, const __grid_constant__ TensorMap keys,
                    const __grid_constant__ TensorMap values, u32* counter) {
  AttentionPipeline<Shape, PagedSource<Shape>>::run({a, keys, values}, counter);
}
