// Deterministic decode attention (ops.Attention) for a few sequences, on Hopper. It gives the bits of attention_wgmma,
// which takes one block through a head's whole context. But only the sums over the values need that order: scores are
// independent, a tile's weights need only the largest score before it, and each channel has its own sum.
//
//   qkv: [tokens, heads, kHeadDim] bf16, keys, values: [pages, kKVHeads, kPageSize, kHeadDim]
//   -> out: [tokens, kHeads, kHeadDim] bf16
//
// The grid is (KV heads x kHeadTiles, sequences x kCluster). A cluster takes up to kTileRows query heads that share a
// KV head. Each block applies the QK norm and RoPE, and the first stores the token's key and value. Then they go
// through the context in rounds of kWarps tiles of keys:
//
//   1. Each warp of the cluster scores one page, and sends the scores to all blocks.
//   2. In every block, each warp turns one tile's scores into weights.
//   3. Each block has a slice of the channels. A warp for every eight of them adds the round's values, in order.
//
// It relies on mma.sync rounding a step of 16 channels or keys as wgmma does.
//
// Shape: that of attention.cuh, and
//   kTileRows, kTileKeys   the second as in the prefill kernel
//   kWarps, kCluster       of a block, and the blocks of a cluster
//   kSharedBytes           the dynamic shared memory that the launch has
//   kEarly                 the kernel before writes nothing to the cache, so the first round need not wait for it
#include "attention_prefill.cuh"
#include "cluster.cuh"

template <class Shape>
class OrderedAttention {
  using Op = Attention<Shape>;
  using Cache = KVCache<Shape>;
  using Cached = typename Cache::Cached;
  using Softmax = RunningSoftmax<Shape, 8>;
  static constexpr int kHeads = Shape::kHeads, kKVHeads = Shape::kKVHeads, kHeadDim = Shape::kHeadDim;
  static constexpr int kTileRows = Shape::kTileRows, kTileKeys = Shape::kTileKeys;
  static constexpr int kWarps = Shape::kWarps, kCluster = Shape::kCluster;
  static constexpr int kHeadTiles = ceilDiv(Cache::kGroup, kTileRows);
  static constexpr int kHeadVecs = kHeadDim / 8, kSliceVecs = kHeadVecs / kCluster;
  static constexpr int kTilePages = kTileKeys / kPageSize, kRoundKeys = kWarps * kTileKeys;

  static_assert(kTileRows == 8, "the heads are the upper rows of an mma");
  static_assert(Shape::kQKNorm != kNormAllHeads, "its sum depends on the size of a block");
  static_assert(kCluster == kWarps, "kTilePages warps of each block have a page");
  static_assert((kTileRows + 2) * Op::kHeadLanes <= 32 * kWarps, "the queries, the key and the value go at once");

  struct Shared {
    uint4 keys[kTilePages][kPageSize][kHeadVecs + 1];  // padded against bank conflicts, as are the queries
    uint4 values[kSliceVecs][kRoundKeys];
    // A lane's four scores in each page. Their weights take the place of the first two.
    float4 scores[kWarps][kTilePages][32];
    float2 terms[kWarps][32];  // of a lane in each tile: the factor for the sums before, and the sum of its weights
    float largest[kWarps][kTileRows];
    uint4 queries[kTileRows][kHeadVecs + 1];
    alignas(16) Cached own[2][kHeadDim];  // the token's key and value
    MBarrier received, vacated;           // a round's scores have come, and all blocks have room for the next round's
  };

  static_assert(sizeof(Shared) <= Shape::kSharedBytes);

  static DEVICE Shared& shared() {
    extern __shared__ uint4 memory[];
    return *reinterpret_cast<Shared*>(memory);
  }

  const Op& a;
  const QueryTile<Shape> tile;
  const int warp = warpId(), member = blockIdx.y % kCluster, position = tile.firstPosition;
  const int scoredPage = warp * kCluster + member;  // within a round

  static DEVICE QueryTile<Shape> tileOf(const Op& a, int token) {
    const int skipped = blockIdx.x % kHeadTiles * kTileRows, kvHead = blockIdx.x / kHeadTiles;
    const int* table = a.blockTables + a.blockTableStarts[token];
    return {min(kTileRows, Cache::kGroup - skipped), kvHead, skipped, token, a.positions[token], table, token};
  }

  // These three take the first key of a round.
  DEVICE bool scores(int first) const { return warp < kTilePages && first + scoredPage * kPageSize <= position; }
  DEVICE bool weighs(int first) const { return first + warp * kTileKeys <= position; }
  // The first lanes get the pages of the warp's tile, and the last the page that it scores.
  DEVICE int pagesOf(int first) const {
    const int key = first + (laneId() < kTilePages ? warp * kTilePages + laneId() : scoredPage) * kPageSize;
    return key <= position && key + kPageSize > tile.hidden(0) ? tile.table[key / kPageSize] : 0;
  }

  // Visits this lane's share of some vectors of a page: each with its key in the page, and its place among those.
  template <int kVecs, class Visit>
  static DEVICE void forVecs(Visit visit) {
#pragma unroll
    for (int i = laneId(), j = 0; j < ceilDiv(kPageSize * kVecs, 32); i += 32, j++) {
      if (kVecs > 1 || i < kPageSize) visit(i / kVecs, i % kVecs);
    }
  }

  // These visit where each vector goes that this lane copies, with the lane of pagesOf, its key and its channel.
  template <class Visit>
  DEVICE void forKeys(int first, Visit visit) const {
    if (!scores(first)) return;
    forVecs<kHeadVecs>([&](int key, int vec) {
      visit(shared().keys[warp][key][vec], 31, first + scoredPage * kPageSize + key, 8 * vec);
    });
  }

  template <class Visit>
  DEVICE void forValues(int first, Visit visit) const {
    if (!weighs(first)) return;
#pragma unroll
    for (int page = 0; page < kTilePages; page++) {
      forVecs<kSliceVecs>([&](int key, int vec) {
        key += warp * kTileKeys + page * kPageSize;
        visit(shared().values[vec][key], page, first + key, 8 * (member * kSliceVecs + vec));
      });
    }
  }

  // Zeros stand in for the keys that the token does not see, and at first for its own.
  template <bool kValues>
  DEVICE void copy(int first, int pages) const {
    int of[32];
#pragma unroll
    for (int lane = 0; lane < 32; lane++) {
      if (kValues ? lane < kTilePages : lane == 31) of[lane] = __shfl_sync(kAllLanes, pages, lane);
    }
    const auto start = [&](uint4& to, int lane, int key, int channel) {
      const Cached* page = (kValues ? a.values : a.keys) + Op::pageOffset(of[lane], tile.kvHead);
      Cache::copy(sharedAddress(&to), page + u32(key) % kPageSize * kHeadDim + channel,
                  key < position && key >= tile.hidden(0));
    };
    if (kValues) forValues(first, start);
    else forKeys(first, start);
    commitCopies();
  }

  // Completes the older of two copies.
  template <bool kValues>
  DEVICE void finishCopy(int first) const {
    awaitCopies<1>();
    if (Shape::kFP8Cache) {
      const auto widen = [](uint4& vec, int, int, int) { widenCopied(sharedAddress(&vec)); };
      if (kValues) forValues(first, widen);
      else forKeys(first, widen);
    }
    __syncwarp();
    const u32 key = position - first;
    const bool mine = kValues ? key / kTileKeys == warp : warp < kTilePages && key / kPageSize == scoredPage;
    if (mine && laneId() < (kValues ? kSliceVecs : kHeadVecs)) {
      const Cached* from = shared().own[kValues] + 8 * (kValues * member * kSliceVecs + laneId());
      (kValues ? shared().values[laneId()][key] : shared().keys[warp][key % kPageSize][laneId()]) =
          Shape::kFP8Cache ? widenFP8(*reinterpret_cast<const uint2*>(from)) : *reinterpret_cast<const uint4*>(from);
    }
    __syncwarp();
  }

  // It calls `meanwhile` before it waits for the kernel before.
  template <class Meanwhile>
  DEVICE void prepareHeads(Meanwhile meanwhile) const {
    const auto ownHead = [&](int which) { return kHeads + which * kKVHeads + tile.kvHead; };
    const int job = threadIdx.x / Op::kHeadLanes, token = tile.firstToken, slot = a.slotMapping[token];
    const int head = job < tile.rows ? tile.head(job) : job / 2 == kTileRows / 2 ? ownHead(job % 2) : -1;
    const HeadRope<Shape> rotation(a, position, head);
    meanwhile();
    pdlWait();
    rotation.apply(a, token, {}, job < kTileRows ? static_cast<void*>(shared().queries[job]) : shared().own[job % 2]);
    __syncthreads();
    const int which = kWarps - 1 - warp;
    if (member == 0 && tile.firstRow == 0 && which < 2 && 16 * laneId() < sizeof(shared().own[0])) {
      reinterpret_cast<uint4*>(a.cached(slot, ownHead(which)))[laneId()] =
          reinterpret_cast<const uint4*>(shared().own[which])[laneId()];
    }
  }

  // Step 1, up to the sending.
  DEVICE float4 score() const {
    const u32 queries = sharedAddress(&shared().queries[min(laneId() % 8, tile.rows - 1)][laneId() / 8]);
    const u32 keys = sharedAddress(&shared().keys[warp][laneId() % 8][laneId() / 8]);
    float c[2][4] = {};
#pragma unroll
    for (int vec = 0; vec < kHeadVecs; vec += 4) {
      const uint4 q = loadMatrices(queries + 16 * vec);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const uint4 k = loadMatrices(keys + half * 8 * sizeof(shared().keys[0][0]) + 16 * vec);
        mma(c[half], {q.x, 0, q.y, 0}, k.x, k.y);
        mma(c[half], {q.z, 0, q.w, 0}, k.z, k.w);
      }
    }
    return {c[0][0], c[0][1], c[1][0], c[1][1]};
  }

  // Step 2. It takes the largest score of the rounds before, and returns that with this one's.
  DEVICE float weigh(int first, float before) const {
    Shared& s = shared();
    typename Softmax::Scores own = {};
    float top = -infinity();
    if (weighs(first)) {
#pragma unroll
      for (int page = 0; page < kTilePages; page++) {
        const float4 x = s.scores[warp][page][laneId()];
        own[8 * page] = x.x, own[8 * page + 1] = x.y, own[8 * page + 4] = x.z, own[8 * page + 5] = x.w;
      }
      Softmax::mask(own, tile, 0, first + warp * kTileKeys);
#pragma unroll
      for (int j = 0; j < kTileKeys / 8; j++) top = fmaxf(top, fmaxf(own[4 * j], own[4 * j + 1]));
    }
    top = reduceLanes<1, 4>(top, Max());
    if (laneId() % 4 == 0) s.largest[warp][laneId() / 4] = top;
    __syncthreads();

    typename Softmax::Online softmax(before);
#pragma unroll
    for (int other = 0; other < kWarps; other++) {
      before = fmaxf(before, s.largest[other][laneId() / 4]);
      if (other < warp) softmax.largest[0] = before;
    }
    if (weighs(first)) {
      const float keep = softmax.weighRow(own, 0, a.scale);
      s.terms[warp][laneId()] = {keep, softmax.total[0]};
#pragma unroll
      for (int page = 0; page < kTilePages; page++) {
        const uint4 weights = Softmax::operand(own, page);
        reinterpret_cast<uint2&>(s.scores[warp][page][laneId()]) = {weights.x, weights.z};
      }
    }
    return before;
  }

  // Step 3.
  DEVICE void addValues(int first, Softmax& softmax) const {
    const Shared& s = shared();
#pragma unroll 1
    for (int i = 0; i < kWarps && first + i * kTileKeys <= position; i++) {
      const float2 terms = s.terms[i][laneId()];
      softmax.rescale({terms.x, 1});
      softmax.total[0] = fmaf(softmax.total[0], terms.x, terms.y);
#pragma unroll
      for (int page = 0; page < kTilePages; page += 2) {
        const int key = page * kPageSize + (page + 1 < kTilePages ? laneId() : laneId() % kPageSize);
        const uint4 v = loadMatricesTransposed(sharedAddress(&s.values[warp][i * kTileKeys + key]));
        const auto add = [&](int page, u32 b0, u32 b1) {
          const uint2 weights = reinterpret_cast<const uint2&>(s.scores[i][page][laneId()]);
          mma(softmax.out, {weights.x, 0, weights.y, 0}, b0, b1);
        };
        add(page, v.x, v.y);
        if (page + 1 < kTilePages) add(page + 1, v.z, v.w);
      }
    }
  }

  DEVICE void expectScores(int first) const {
    const int pages = min((position - first) / kPageSize + 1, kWarps * kTilePages);
    shared().received.arriveExpecting(pages * sizeof(shared().scores[0][0]));
  }

 public:
  DEVICE OrderedAttention(const Op& a, int token) : a(a), tile(tileOf(a, token)) {}

  DEVICE void run() const {
    Shared& s = shared();
    int first = tile.firstKey(), pages = pagesOf(first);
    if (threadIdx.x == 0) {
      s.received.init(1), s.vacated.init(kCluster);
      expectScores(first);
      fenceBarrierInit();
    }
    arriveAtCluster();
    prepareHeads([&] {
      awaitCluster();
      if (!Shape::kEarly) pdlWait();
      copy<false>(first, pages);
      copy<true>(first, pages);
    });

    Softmax softmax;
#pragma unroll 1
    for (u32 round = 0;; round++, first += kRoundKeys) {
      const int next = first + kRoundKeys;
      pages = pagesOf(next);
      finishCopy<false>(first);
      const float4 own = scores(first) ? score() : float4{};
      s.vacated.await(round % 2 ^ 1);
      if (scores(first)) {
        float4& to = s.scores[scoredPage / kTilePages][scoredPage % kTilePages][laneId()];
#pragma unroll
        for (int block = 0; block < kCluster; block++) sendToTwin(to, s.received, (member + block) % kCluster, own);
      }
      __syncwarp();
      copy<false>(next, pages);

      awaitTwins(s.received, round % 2);
      softmax.largest[0] = weigh(first, softmax.largest[0]);
      finishCopy<true>(first);
      __syncthreads();
      if (warp < kSliceVecs) addValues(first, softmax);
      if (next > position) break;
      __syncthreads();
      if (threadIdx.x == 0) expectScores(next);
      if (threadIdx.x < kCluster) arriveAtTwin(s.vacated, threadIdx.x);
      copy<true>(next, pages);
    }
    if (warp < kSliceVecs) storeResults(a, softmax, tile, 0, 8 * (member * kSliceVecs + warp));
  }
};

template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kWarps, 2) attention_ordered(const __grid_constant__ Attention<Shape> a) {
  const int token = blockIdx.y / Shape::kCluster;
  if (token >= *a.decodes) return pdlLeave();
  OrderedAttention<Shape>(a, token).run();
}
