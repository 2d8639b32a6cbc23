// Attention to each token's own list of keys (ops.SparseAttention, and ops.MLA with picks), for Hopper and a cache
// with one KV head, whose rows of 512 or 576 channels hold the values too.
//
// A job is up to 64 heads of one token, over one part of its list, and the blocks take the jobs in turn. So the blocks
// that have a token's other heads read its keys at the same time. mla_pipeline.cuh does the arithmetic.
//
// A key's address is two dependent loads away: its pick, and then its page. The scheduler runs ahead and writes the
// addresses of each tile's rows to shared memory, so that the three loaders never wait for those.
//
// Shape: that of sparse_attention.cuh.
#include "mla_pipeline.cuh"
#include "sparse_attention.cuh"

template <class Shape>
struct SparseAttentionWgmma {
  using Op = SparseAttention<Shape>;
  using Pipeline = MlaPipeline<Op, 1, true>;
  using Cached = typename Op::Cached;
  using Job = MlaJob;
  using Place = typename Pipeline::Place;
  using Shared = typename Pipeline::Shared;
  static constexpr int kHeads = Shape::kHeads, kTileRows = Job::kTileRows, kTileKeys = Job::kTileKeys;
  static constexpr int kColumns = ceilDiv(kHeads, kTileRows), kLoaders = 3, kLists = 8;
  static constexpr int kHalfPanels = Pipeline::kHalfPanels;

  static_assert(Shape::kKVHeads == 1 && !Shape::kValuesApart, "all heads share one row for each key");
  static_assert(Shape::kTileKeys == kTileKeys && kTileRows == kTileKeys, "the queries come as a tile");

  struct Partials {
    typename Op::Partial* ofHeads;

    DEVICE float4* out(const Job& job, int row) const { return ofHeads[job.partial + row].out; }
    DEVICE float2& weight(const Job& job, int row) const { return ofHeads[job.partial + row].weight; }
  };

  // A ring of the addresses of tiles' rows.
  struct Lists {
    MBarrier written[kLists], read[kLists];
    const void* rows[kLists][kTileKeys];

    // Lane i gives rows i and i + 32.
    DEVICE void write(Ring<kLists>& ring, const void* low, const void* high) {
      read[ring.slot].await(ring.lap ^ 1);
      rows[ring.slot][laneId()] = low, rows[ring.slot][laneId() + 32] = high;
      written[ring.slot].arrive();
      ring.advance();
    }
  };

  static DEVICE void listQueries(const Op& a, const Job& job, Lists& lists, Ring<kLists>& ring) {
    const bf16* rows[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      rows[i] = a.absorbed(job.firstRow / kHeads, job.firstRow % kHeads + min(laneId() + 32 * i, job.rows - 1));
      if (laneId() + 32 * i < job.rows) prefetch(rows[i], sizeof(bf16) * Op::kWidth);
    }
    lists.write(ring, rows[0], rows[1]);
  }

  // It looks up two tiles at a time, and all of their picks before any page, so that the loads overlap.
  static DEVICE void listKeys(const Op& a, const Job& job, const int* table, const typename Op::Window& window,
                              Lists& lists, Ring<kLists>& ring) {
#pragma unroll 1
    for (int tile = job.beginTile; tile < job.endTile; tile += 2) {
      const auto key = [&](int i) { return min(tile * kTileKeys + 32 * i + laneId(), job.keys - 1); };
      const auto inWindow = [&](int i) { return Op::kRatio == 0 || Op::kRecent > 0 && key(i) < window.keys; };
      int entries[4];
      const void* rows[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        entries[i] = inWindow(i) ? 0 : a.entryOf(job.firstRow / kHeads, 0, key(i) - window.keys);
#pragma unroll
      for (int i = 0; i < 4; i++)
        rows[i] = inWindow(i) ? a.windowRow(window, 0, key(i)) : a.keysRow(table, 0, entries[i]);
      lists.write(ring, rows[0], rows[1]);
      if (tile + 1 < job.endTile) lists.write(ring, rows[2], rows[3]);
    }
  }

  static DEVICE void schedule(const Op& a, Shared& shared, Lists& lists) {
    Ring<Pipeline::kJobs> jobRing;
    Ring<kLists> listRing;
#pragma unroll 1
    for (int i = blockIdx.x; i < *a.tokens * a.mostParts * kColumns; i += gridDim.x) {
      const int firstHead = i % kColumns * kTileRows, part = i / kColumns % a.mostParts;
      const int token = i / kColumns / a.mostParts, keys = a.countKeys(token), tiles = ceilDiv(keys, kTileKeys);
      const auto split = a.splitOf(token);
      if (part >= split.parts) continue;
      Job job = {token * kHeads + firstHead, min(kHeads - firstHead, kTileRows), keys - 1, keys};
      job.beginTile = tiles * part / split.parts, job.endTile = tiles * (part + 1) / split.parts;
      job.partial = split.parts == 1 ? Job::kWhole : split.index(part, firstHead);
      const Job& published = shared.jobs[jobRing.slot];  // no registers are left for it
      Pipeline::publish(shared, jobRing, job);
      const int* table = Op::kRatio > 0 ? blockTableOf(a, token) : nullptr;
      const auto window = a.windowOf(token);
      pdlWait();  // the kernel before may write the picks
      listQueries(a, published, lists, listRing);
      listKeys(a, published, table, window, lists, listRing);
    }
    Pipeline::publish(shared, jobRing, {});
    pdlWait();
  }

  // Calls visit(row, offset) for this thread's vector in each of its rows of a panel. The loaders take eight rows in
  // turn, and eight lanes a row.
  template <class Visit>
  static DEVICE void forEachVec(Visit visit) {
    const int loader = warpId() - Pipeline::kSchedulerWarp - 1;
#pragma unroll 1
    for (int row = 8 * loader + laneId() / 8; row < kTileKeys; row += 8 * kLoaders) {
      visit(row, panelOffset(row, laneId() % 8));
      visit(row + 4, panelOffset(row + 4, laneId() % 8));
    }
  }

  // Starts to copy half of a tile. Element is bf16 for the queries, and the cache's for the keys.
  template <class Element, int kHalf>
  static DEVICE void copyHalf(Shared& shared, const Place& place, const void* const* rows) {
    place.awaitEmpty(shared, kHalf);
    forEachVec([&](int row, u32 offset) {
      const Element* from = static_cast<const Element*>(rows[row]) + laneId() % 8 * 8;
#pragma unroll
      for (int p = kHalf * kHalfPanels; p < (kHalf ? Pipeline::kPanels : kHalfPanels); p++) {
        if constexpr (sizeof(Element) == 1) KVCache<Shape>::copy(place.panel(p) + offset, from + p * kPanelK, true);
        else copyAsync(place.panel(p) + offset, from + p * kPanelK, true);
      }
    });
    if (sizeof(Element) == 1) commitCopies();
    else shared.loaded[place.half(kHalf).slot].arriveAfterCopies();
  }

  // Completes the copy of a half of FP8. After a second half, one more group of copies has been started.
  template <int kHalf>
  static DEVICE void widenHalf(Shared& shared, const Place& place) {
    awaitCopies<kHalf>();
    forEachVec([&](int, u32 offset) {
      widenCopied<kHalfPanels>([&](int p) { return place.panel(kHalf * kHalfPanels + p) + offset; });
    });
    if (kHalf == 1 && Pipeline::kPanels > 2 * kHalfPanels)
      forEachVec([&](int, u32 offset) { widenCopied(place.rope() + offset); });
    fenceAsyncProxy();
    shared.loaded[place.half(kHalf).slot].arrive();
  }

  // A tile's second half and the next one's first become empty together, so with FP8 they are fetched together.
  static DEVICE void load(Shared& shared, Lists& lists) {
    Place place;
    Ring<kLists> ring;
    const auto copyFirst = [&](auto element) {
      lists.written[ring.slot].await(ring.lap);
      copyHalf<decltype(element), 0>(shared, place, lists.rows[ring.slot]);
    };
    const auto copySecond = [&](auto element) {
      copyHalf<decltype(element), 1>(shared, place, lists.rows[ring.slot]);
      lists.read[ring.slot].arrive();
      place.advance(), ring.advance();
    };
    pdlWait();
    Pipeline::forEachJob(shared, [&](const Job& job) {
      copyFirst(bf16()), copySecond(bf16());
      copyFirst(Cached());
#pragma unroll 1
      for (int tiles = uniform(job.endTile - job.beginTile); tiles > 0; tiles--) {
        if (Shape::kFP8Cache) widenHalf<0>(shared, place);
        copySecond(Cached());
        if (tiles > 1) copyFirst(Cached());
        else if (Shape::kFP8Cache) commitCopies();  // an empty group stands in for that half
        if (Shape::kFP8Cache) widenHalf<1>(shared, place.previous());
      }
    });
    commitCopies();
    awaitCopies<0>();
  }

  static DEVICE void run(const Op& a, typename Op::Partial* partials) {
    __shared__ Shared shared;
    __shared__ Lists lists;
    if (threadIdx.x < kLists) lists.written[threadIdx.x].init(32), lists.read[threadIdx.x].init(32 * kLoaders);
    shared.init(32 * kLoaders, kLoaders);
    __syncthreads();

    const int warp = warpId();
    if (warp >= Pipeline::kSchedulerWarp) {
      shrinkRegisters<32>();
      if (warp == Pipeline::kSchedulerWarp) schedule(a, shared, lists);
      else load(shared, lists);
    } else {
      Pipeline::attend(a, shared, Partials{partials});
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(SparseAttentionWgmma<Shape>::Pipeline::kThreads, 1)
    sparse_attention_wgmma(const __grid_constant__ SparseAttention<Shape> a,
                           typename SparseAttention<Shape>::Partial* partials) {
  SparseAttentionWgmma<Shape>::run(a, partials);
}
