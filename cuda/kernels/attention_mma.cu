// Causal prefill attention over the paged KV cache (ops.Attention), in the manner of FlashAttention-2, for any card
// from sm_80 on and any head size. attention_rope has already rotated the queries and filled the cache.
//
//   qkv: [tokens, heads, kHeadDim] bf16, keys, values: [pages, kKVHeads, kPageSize, kHeadDim]
//   -> out: [tokens, kHeads, kHeadDim] bf16
//
// A block takes kTileRows rows of one chunk and one KV head, where a row is a token's query head, and each warp takes
// kSlabs "slabs" of 16 of them. The block walks the sequence's block table kTileKeys keys at a time, and computes QKᵀ,
// the online softmax and PV with mma.sync. cp.async brings a tile's values while its keys are used, and the next keys
// while the values are. The grid's rows are the slices of kValueDim output channels.
//
// For drafts, a block takes only a part of the keys, and the grid is (KV heads x slices, blocks of
// attention_split.cuh).
//
// Shape: that of attention_split.cuh, where a kParts of 0 says that the batch is a prefill, and
//   kSlabs, kBidirectional
//   kSharedQueries   queries stay in shared memory, since the results leave no registers for them
//   kTwoTiles        there is room for a second tile, whose keys and values are both copied ahead
#include "attention_prefill.cuh"
#include "attention_split.cuh"

template <class Shape>
struct AttentionMma {
  using Op = Attention<Shape>;
  using Cache = KVCache<Shape>;
  using Cached = typename Cache::Cached;
  static constexpr int kHeadDim = Shape::kHeadDim, kTileRows = Shape::kTileRows, kTileKeys = Shape::kTileKeys;
  static constexpr int kSlabs = Shape::kSlabs;
  static constexpr bool kSharedQueries = Shape::kSharedQueries, kTwoTiles = Shape::kTwoTiles;

  static constexpr int kWarps = kTileRows / (16 * kSlabs), kThreads = 32 * kWarps, kVecs = kHeadDim / 8;
  static constexpr int kValueDim = Shape::kValueDim, kValueVecs = kValueDim / 8;
  // An odd number of vectors in a row spreads a column over all banks.
  static constexpr int kRowBytes = 16 * (kVecs + 1), kTileBytes = kTileKeys * kRowBytes;
  static constexpr int kWarpKeys = kTileKeys / kWarps;  // that a warp copies

  static_assert(kTileKeys % kWarps == 0 && kPageSize % kWarpKeys == 0, "a warp copies from one page");

  using Share = Split<Shape>;
  using Partial = typename Share::Partial;
  using Softmax = RunningSoftmax<Shape, kValueDim>;
  using Scores = float[kSlabs][kTileKeys / 2];

  // Returns where a slab of this warp starts in the tile.
  static DEVICE int slabRow(int s) { return 16 * (kSlabs * warpId() + s); }

  // Shared memory has one or two of: a tile of keys, then one of values. Any queries follow.
  static DEVICE u32 buffer(int i) {
    extern __shared__ uint4 buffers[];
    return sharedAddress(buffers) + i * 2 * kTileBytes;
  }

  // Returns what says which keys a row sees.
  static DEVICE QueryTile<Shape> sightOf(const Op& a, const QueryTile<Shape>& tile) {
    return Shape::kBidirectional ? tile.atLastToken(a) : tile;
  }

  static DEVICE void prefill(const Op& a) {
    const QueryTile<Shape> tile = findTile<Shape>(a);
    pdlWait();
    if (tile.rows == 0) return;
    const QueryTile<Shape> sight = sightOf(a, tile);
    const int firstChannel = kValueDim == kHeadDim ? 0 : blockIdx.y * kValueDim;
    Softmax softmax[kSlabs];
    attend(a, tile, sight.firstKey(), sight.keys(kTileRows), firstChannel, softmax);
#pragma unroll
    for (int s = 0; s < kSlabs; s++) {
      if (slabRow(s) < tile.rows) storeResults(a, softmax[s], tile, slabRow(s), firstChannel);
    }
  }

  static DEVICE void attendToPart(const Op& a, Partial* partials) {
    static_assert(kSlabs == 1, "drafts are few rows");
    const int block = blockIdx.y, column = blockIdx.x;
    const Share split = Share::find(a, [&](const Share& s) { return block < s.firstBlock + s.blocks(); });
    if (split.parts == 0) return pdlWait();
    const int part = (block - split.firstBlock) / split.tiles, index = (block - split.firstBlock) % split.tiles;
    const QueryTiles<Shape> own = {split.sequence, split.sequence + 1};
    const QueryTile<Shape> tile = own.at(a, own.firstOf(a, split.sequence) + index, column / Share::kSlices);
    const QueryTile<Shape> sight = sightOf(a, tile);
    const int warpRow = slabRow(0), firstChannel = column % Share::kSlices * kValueDim;
    const int begin = max(split.firstKeyOf(part), sight.firstKey());
    const int end = min(split.firstKeyOf(part + 1), sight.keys(kTileRows));
    pdlWait();

    Softmax slabs[1];
    Softmax& softmax = slabs[0];
    softmax.largest[0] = softmax.largest[1] = -0x1p100f;  // finite, since a row may see none of the part
    if (begin < end) attend(a, tile, begin, end, firstChannel, slabs);
    if (warpRow >= tile.rows) return;
    if (split.parts == 1) return storeResults(a, softmax, tile, warpRow, firstChannel);
    Partial& to = partials[split.partialOf(part, index, column)];
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const int row = warpRow + laneId() / 4 + 8 * h;
      const float sum = softmax.sum(h);
      if (row >= tile.rows) continue;
      if (laneId() % 4 == 0) to.weight[row] = {softmax.largest[h] * a.scale, sum};
#pragma unroll
      for (int vec = 0; vec < kValueVecs; vec++) {
        const float* pair = &softmax.out[4 * vec + 2 * h];
        reinterpret_cast<float2*>(to.out[row])[4 * vec + laneId() % 4] = {pair[0], pair[1]};
      }
    }
  }

  // A warp's queries, as the left operands of mmas. The whole block constructs them.
  class Queries {
    u32 held[kSlabs][kHeadDim / 16][4] = {};
    u32 shared;

   public:
    DEVICE Queries(const Op& a, const QueryTile<Shape>& tile) {
      const u32 first = buffer(kTwoTiles ? 2 : 1);
      shared = first + (slabRow(0) + laneId() % 16) * kRowBytes + laneId() / 16 * 16;
      for (int i = threadIdx.x; kSharedQueries && i < kTileRows * kVecs; i += kThreads) {
        const int row = i / kVecs, vec = i % kVecs, source = min(row, tile.rows - 1);
        copyAsync(first + row * kRowBytes + 16 * vec, a.head(tile.token(source), tile.head(source)) + 8 * vec,
                  row < tile.rows);
      }
#pragma unroll
      for (int i = 0; !kSharedQueries && i < 2 * kSlabs; i++) {
        const int row = slabRow(0) + 8 * i + laneId() / 4;
        if (row >= tile.rows) continue;
        const u32* pairs = reinterpret_cast<const u32*>(a.head(tile.token(row), tile.head(row))) + laneId() % 4;
#pragma unroll
        for (int vec = 0; vec < kVecs; vec++) held[i / 2][vec / 2][vec % 2 * 2 + i % 2] = pairs[4 * vec];
      }
    }

    // Returns channels 16i to 16i + 15 of a slab.
    DEVICE uint4 operand(int s, int i) const {
      if (kSharedQueries) return loadMatrices(shared + 16 * s * kRowBytes + 32 * i);
      return {held[s][i][0], held[s][i][1], held[s][i][2], held[s][i][3]};
    }
  };

  // The keys of a tile that one warp copies, or their values.
  struct WarpKeys {
    int first, page;

    DEVICE WarpKeys(const QueryTile<Shape>& sight, int firstKey)
        : first(firstKey + threadIdx.x / 32 * kWarpKeys),
          page(sight.table[u32(sight.nearestSeen(first)) / kPageSize]) {}
  };

  // A warp's copy of its keys, or of their values, with kRowVecs vectors in a row. Its lanes form a rectangle that
  // steps through them, so a lane's addresses differ by constants.
  template <int kRowVecs>
  struct WarpCopy {
    static constexpr int kLaneVecs = (kRowVecs | 32) & -(kRowVecs | 32), kLaneRows = 32 / kLaneVecs;

    static DEVICE int ownRow() { return laneId() / kLaneVecs; }
    static DEVICE int ownVec() { return laneId() % kLaneVecs; }

    // Visits this lane's vectors, by their place in a buffer, and their distance from its first.
    template <class Visit>
    static DEVICE void forEachVec(u32 buffer, Visit visit) {
      if (kLaneRows > kWarpKeys && ownRow() >= kWarpKeys) return;
      const u32 first = opaque(buffer + (threadIdx.x / 32 * kWarpKeys + ownRow()) * kRowBytes + 16 * ownVec());
#pragma unroll
      for (int row = 0; row < kWarpKeys; row += kLaneRows) {
#pragma unroll
        for (int vec = 0; vec < kRowVecs; vec += kLaneVecs) visit(first + row * kRowBytes + 16 * vec, row, vec);
      }
    }

    static DEVICE void start(u32 buffer, const Cached* cache, WarpKeys keys, const QueryTile<Shape>& sight) {
      const int key = keys.first + ownRow();
      const int hidden = sight.hidden(0) - key, end = opaque(u32(sight.keys(kTileRows) - key));
      const Cached* from =
          opaque(cache + Op::pageOffset(keys.page, sight.kvHead) + (u32(key) % kPageSize * kHeadDim + 8 * ownVec()));
      forEachVec(buffer, [&](u32 to, int row, int vec) {
        Cache::copy(to, from + row * kHeadDim + 8 * vec, row < end && (!Shape::kWindow || row >= hidden));
      });
      commitCopies();
    }

    static DEVICE void widen(u32 buffer) {
      if (Shape::kFP8Cache) forEachVec(buffer, [](u32 at, int, int) { widenCopied(at); });
    }
  };
  using KeyCopy = WarpCopy<kVecs>;
  using ValueCopy = WarpCopy<kValueVecs>;

  static DEVICE void score(Scores& scores, const Queries& queries, u32 keys) {
    const int lane = laneId();
    keys += (lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * 16;
#pragma unroll
    for (int i = 0; i < kHeadDim / 16; i++) {
      uint4 q[kSlabs];
#pragma unroll
      for (int s = 0; s < kSlabs; s++) q[s] = queries.operand(s, i);
#pragma unroll
      for (int key = 0; key < kTileKeys; key += 16) {
        const uint4 k = loadMatrices(keys + key * kRowBytes + 32 * i);
#pragma unroll
        for (int s = 0; s < kSlabs; s++) {
          mma(&scores[s][key / 2], q[s], k.x, k.y);
          mma(&scores[s][key / 2 + 4], q[s], k.z, k.w);
        }
      }
    }
  }

  // Raises each row's largest score to that of a tile, and shrinks its sums to match. Most tiles of a long context
  // raise none of a slab's, and then that is skipped: it would multiply by exactly 1.
  static DEVICE void raiseLargest(Softmax (&softmax)[kSlabs], const Scores& scores, float scale) {
    float tops[kSlabs][2];
    bool rises[kSlabs];
#pragma unroll
    for (int s = 0; s < kSlabs; s++) {
      float (&top)[2] = tops[s];
      top[0] = softmax[s].largest[0], top[1] = softmax[s].largest[1];
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; i += 2)
        top[i / 2 % 2] = fmaxf(top[i / 2 % 2], fmaxf(scores[s][i], scores[s][i + 1]));
      rises[s] = __any_sync(kAllLanes, top[0] > softmax[s].largest[0] || top[1] > softmax[s].largest[1]);
    }
#pragma unroll
    for (int s = 0; s < kSlabs; s++) {
      if (!rises[s]) continue;
      Array<float, 2> keep;
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const float top = reduceLanes<1, 4>(tops[s][h], Max());
        keep.at[h] = exp2Fast(softmax[s].largest[h] * scale - top * scale);
        softmax[s].largest[h] = top, softmax[s].total[h] *= keep.at[h];
      }
      softmax[s].rescale(keep);
    }
  }

  // Turns scores into weights, 16 keys at a time, and adds their values.
  static DEVICE void addValues(Softmax (&softmax)[kSlabs], Scores& scores, float scale, u32 values) {
    values += laneId() % 16 * kRowBytes + laneId() / 16 * 16;
#pragma unroll
    for (int step = 0; step < kTileKeys / 16; step++) {
      uint4 weights[kSlabs];
#pragma unroll
      for (int s = 0; s < kSlabs; s++) {
#pragma unroll
        for (int i = 8 * step; i < 8 * step + 8; i++) {
          scores[s][i] = exp2Fast(fmaf(scores[s][i], scale, -softmax[s].largest[i / 2 % 2] * scale));
          softmax[s].total[i / 2 % 2] += scores[s][i];
        }
        weights[s] = Softmax::operand(scores[s], step);
      }
#pragma unroll
      for (int vec = 0; vec < kValueVecs; vec += 2) {
        const uint4 v = loadMatricesTransposed(values + 16 * step * kRowBytes + 16 * vec);
#pragma unroll
        for (int s = 0; s < kSlabs; s++) {
          mma(&softmax[s].out[4 * vec], weights[s], v.x, v.y);
          mma(&softmax[s].out[4 * vec + 4], weights[s], v.z, v.w);
        }
      }
    }
  }

  // Adds the keys from `begin`, where a tile of them starts, up to `end`.
  static DEVICE void attend(const Op& a, const QueryTile<Shape>& tile, int begin, int end, int firstChannel,
                            Softmax (&softmax)[kSlabs]) {
    const QueryTile<Shape> sight = sightOf(a, tile);
    const int warpRow = slabRow(0);
    const bool idle = kSlabs == 1 && warpRow >= tile.rows;  // taller tiles are seldom ragged
    const auto keysAt = [](u32 firstKey) { return buffer(kTwoTiles ? firstKey / kTileKeys % 2 : 0); };
    const auto copyKeys = [&](WarpKeys from) { KeyCopy::start(keysAt(from.first), a.keys, from, sight); };
    const auto copyValues = [&](WarpKeys from) {
      ValueCopy::start(keysAt(from.first) + kTileBytes, a.values + firstChannel, from, sight);
    };

    WarpKeys own(sight, begin), next(sight, begin + kTileKeys);
    copyKeys(own);
    if (kTwoTiles) copyValues(own);
    const Queries queries(a, tile);
    commitCopies();

    for (int firstKey = begin; firstKey < end; firstKey += kTileKeys) {
      const u32 keys = keysAt(firstKey), values = keys + kTileBytes;
      const bool more = firstKey + kTileKeys < end;
      awaitCopies<0>();
      KeyCopy::widen(keys);
      if (kTwoTiles) ValueCopy::widen(values);
      __syncthreads();
      if (!kTwoTiles) copyValues(own);
      else if (more) copyKeys(next), copyValues(next);
      own = next, next = WarpKeys(sight, firstKey + 2 * kTileKeys);

      Scores scores = {};
      if (!idle) score(scores, queries, keys);
      if (!kTwoTiles) {
        awaitCopies<0>();
        ValueCopy::widen(values);
        __syncthreads();
        if (more) copyKeys(own);
      }
      if (idle) continue;
#pragma unroll
      for (int s = 0; s < kSlabs; s++) Softmax::mask(scores[s], sight, warpRow + 16 * s, firstKey);
      raiseLargest(softmax, scores, a.scale);
      addValues(softmax, scores, a.scale, values);
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(AttentionMma<Shape>::kThreads)
    attention_mma(const __grid_constant__ Attention<Shape> a, typename Split<Shape>::Partial* partials) {
  if constexpr (Shape::kParts == 0) AttentionMma<Shape>::prefill(a);
  else AttentionMma<Shape>::attendToPart(a, partials);
}
