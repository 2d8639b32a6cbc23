// Decode attention over the paged KV cache (ops.Attention), for sequences that bring one token. Its time is that of
// reading the cache, so it splits long contexts into parts (split-KV, as in Flash-Decoding) to keep every
// multiprocessor loading.
//
//   qkv: [tokens, heads, kHeadDim] bf16, keys, values: [pages, kKVHeads, kPageSize, kHeadDim]
//   -> out: [tokens, kHeads, kHeadDim] bf16
//
// The grid is (KV heads x kHeadTiles, parts of all sequences x kCluster). A cluster of blocks takes up to eight query
// heads that share a KV head, over one part of one sequence:
//
//   1. Each block applies the QK norm and RoPE to the queries. The one with the last page also stores the token's key
//      and value.
//   2. The warps of all blocks take a page each in turn, from the last one back, as attention_decode.cuh describes.
//   3. Each block merges its warps' results, and sends each head to the block that owns it, which merges those.
//   4. Where a sequence has several parts, each leaves a Partial in global memory, and the one that ends last merges
//      those. That takes far longer than step 3, so a lone sequence gets clusters, and then needs fewer parts.
//
// A head of 512 would not fit in registers. Each slice of kValueDim output channels then has a block of its own, which
// loads the keys in two rounds, and attention_rope has done step 1.
//
// Shape: that of attention.cuh, and
//   kWarps, kCluster   of a block, and the blocks of a cluster
//   kResident          the blocks that must fit on a multiprocessor
//   kSharedBytes       the dynamic shared memory that the launch has
//   kParts             the parts of all sequences that would fill the card, or 1 to split none
//   kRotated           attention_rope has done step 1
//   kEarly             the kernel before writes nothing to the cache, so a warp's first page need not wait for it
#include "attention_decode.cuh"
#include "attention_merge.cuh"
#include "cluster.cuh"

// A cluster's part of a sequence.
template <class Shape>
struct DecodePart {
  static constexpr int kParts = Shape::kParts, kWarps = Shape::kCluster * Shape::kWarps;

  int token = -1, position, slot, tableStart;
  u32 part, parts, firstPart;  // firstPart numbers the sequence's first among those of all

  DEVICE int firstPage() const { return KVCache<Shape>::windowStart(position) / kPageSize; }
  DEVICE u32 pages() const { return token < 0 ? 0 : u32(position) / kPageSize + 1 - firstPage(); }

  // Long sequences get more parts than short ones. Every warp finds the part for itself.
  static DEVICE DecodePart find(const Batch& b, int mostSequences, u32 index) {
    const int sequences = *b.decodes;
    const auto whole = [&](int s) {
      const int at = min(s, mostSequences - 1);  // so that no load waits for the count
      return DecodePart{
          s < sequences ? s : -1, b.positions[at], b.slotMapping[at], b.blockTableStarts[at], 0, 1, u32(s)};
    };
    if (kParts == 1) return whole(index);
    DecodePart own = whole(laneId());
    u32 total = own.pages();
#pragma unroll 1
    for (int s = 32 + laneId(); s < sequences; s += 32) total += whole(s).pages();
    const u32 partPages = max(kWarps, (__reduce_add_sync(kAllLanes, total) + kParts - 1) / kParts);

#pragma unroll 1
    for (int first = 0, before = 0; first < sequences; first += 32) {
      if (first > 0) own = whole(first + laneId());
      const int parts = (own.pages() + partPages - 1) / partPages, end = before + scanLanes(parts);
      if (const u32 past = __ballot_sync(kAllLanes, index < end)) {
        const auto get = [&](int x) { return __shfl_sync(kAllLanes, x, __ffs(past) - 1); };
        const u32 firstPart = get(end - parts);
        return {get(own.token),    get(own.position), get(own.slot), get(own.tableStart),
                index - firstPart, u32(get(parts)),   firstPart};
      }
      before = __shfl_sync(kAllLanes, end, 31);
    }
    return {};
  }
};

template <class Shape>
class DecodeBlock {
  using Op = Attention<Shape>;
  using Cache = KVCache<Shape>;
  using Cached = typename Cache::Cached;
  using Warp = DecodeWarp<Shape>;
  using Partial = typename Warp::Partial;
  static constexpr int kHeads = Shape::kHeads, kKVHeads = Shape::kKVHeads, kHeadDim = Shape::kHeadDim;
  static constexpr int kWarps = Shape::kWarps, kCluster = Shape::kCluster, kThreads = 32 * kWarps;
  static constexpr int kTileHeads = Warp::kTileHeads, kHeadTiles = ceilDiv(Cache::kGroup, kTileHeads);
  static constexpr int kVec4s = Warp::kVec4s, kHeadVecs = kHeadDim / 8, kPageStride = kCluster * kWarps;

  struct Shared {
    Partial ofWarps[kWarps];
    uint4 queries[kTileHeads][kHeadVecs + 4];  // padded against bank conflicts
    alignas(16) Cached own[2][kHeadDim];       // the token's key and value
    MBarrier received;
    // Only in a cluster: the heads that this block owns, from all blocks. Head h from block b is at h - member + b.
    Partial ofBlocks;
  };

  static DEVICE Shared& shared() {
    extern __shared__ uint4 memory[];
    return *reinterpret_cast<Shared*>(memory);
  }

  const Op& a;
  const DecodePart<Shape> work;
  const int member = blockIdx.y % kCluster;  // of the cluster, which owns every kCluster-th head from that on
  const int column = blockIdx.x / Warp::kSlices;
  const int firstChannel = blockIdx.x % Warp::kSlices * Shape::kValueDim;
  const int kvHead = column / kHeadTiles, skipped = column % kHeadTiles * kTileHeads;
  const int firstHead = kvHead * Cache::kGroup + skipped, heads = min(kTileHeads, Cache::kGroup - skipped);
  // The part's pages, numbered from the first that the token sees.
  const int begin = work.pages() * work.part / work.parts, end = work.pages() * (work.part + 1) / work.parts;
  const bool hasLastPage = work.part == work.parts - 1 && member == 0;

  DEVICE int pageAt(int i) const { return i >= begin ? a.blockTables[work.tableStart + work.firstPage() + i] : -1; }

  DEVICE void fetch(int page) const {
    if (page >= 0 && laneId() < 2)
      prefetch((laneId() ? a.values : a.keys) + Op::pageOffset(page, kvHead), sizeof(Cached) * Op::kPageElements);
  }

  DEVICE void load(typename Warp::Page& to, int i, int page) const {
    const int firstKey = (work.firstPage() + i) * kPageSize;
    const u64 offset = Op::pageOffset(page, kvHead);
    to.hidden = Cache::windowStart(work.position) - firstKey, to.filled = work.position + 1 - firstKey;
    to.load(a.keys + offset, a.values + offset + firstChannel);
  }

  // Step 1. It calls `meanwhile` before it waits for the kernel before.
  template <class Meanwhile>
  DEVICE void prepareHeads(Meanwhile meanwhile) const {
    if constexpr (Shape::kRotated) {
      meanwhile();
      pdlWait();
      for (int i = threadIdx.x; i < heads * kHeadVecs; i += kThreads) {
        const int h = i / kHeadVecs, vec = i % kHeadVecs;
        shared().queries[h][vec] = reinterpret_cast<const uint4*>(a.head(work.token, firstHead + h))[vec];
      }
      __syncthreads();
    } else {
      static_assert((kTileHeads + 2) * Op::kHeadLanes <= kThreads, "the queries, the key and the value go at once");
      const auto ownHead = [&](int which) { return kHeads + which * kKVHeads + kvHead; };
      const int job = threadIdx.x / Op::kHeadLanes;
      int head = job < heads ? firstHead + job : -1;
      if (hasLastPage && job / 2 == kTileHeads / 2) head = ownHead(job % 2);
      const HeadRope<Shape> rotation(a, work.position, head);
      meanwhile();
      pdlWait();
      rotation.apply(a, work.token, jointNorms(a, work.token),
                     job < kTileHeads ? static_cast<void*>(shared().queries[job]) : shared().own[job % 2]);
      __syncthreads();
      static_assert(kWarps >= 3 && sizeof(shared().own[0]) <= 32 * 16);
      // The first warp has the last page, and the next two put the token in the cache.
      if (const u32 which = threadIdx.x / 32 - 1; hasLastPage && which < 2 && 16 * laneId() < sizeof(shared().own[0])) {
        reinterpret_cast<uint4*>(a.cached(work.slot, ownHead(which)))[laneId()] =
            reinterpret_cast<const uint4*>(shared().own[which])[laneId()];
      }
    }
  }

  // Steps 1 and 2.
  DEVICE void attend() const {
    const int warp = warpId();
    int i = end - 1 - warp * kCluster - member;
    const int page = pageAt(i);
    int next = pageAt(i - kPageStride);
    typename Warp::Page held;
    prepareHeads([&] {
      if (!Shape::kEarly) fetch(page);
      else if (i >= begin) load(held, i, page);
      fetch(next);
    });
    if (!Shape::kEarly && i >= begin) load(held, i, page);
    if (!Shape::kRotated && hasLastPage && warp == 0) held.append(shared().own[0], shared().own[1]);

    const auto query = [&](int step) {
      const int h = laneId() / 4, vec = Warp::keyVec(step);
      return h < heads && vec < kHeadVecs ? shared().queries[h][vec] : uint4{};
    };
    typename Warp::Softmax softmax;
    while (i >= begin) {
      const int afterNext = pageAt(i - 2 * kPageStride);
      softmax.add(held, query, a.scale);
      if ((i -= kPageStride) < begin) break;
      load(held, i, next);
      fetch(next = afterNext);
    }
    softmax.store(shared().ofWarps[warp]);
    __syncthreads();
  }

  // Shares out the channels of every kStride-th head.
  template <int kStride, class Visit>
  DEVICE void forChannels(int first, Visit visit) const {
#pragma unroll 1
    for (u32 i = threadIdx.x; first + i / kVec4s * kStride < heads; i += kThreads)
      visit(first + i / kVec4s * kStride, i % kVec4s);
  }

  static DEVICE Merged::Addresses find(const Partial& p, int h, int vec4) { return {&p.out[h][vec4], &p.weight[h]}; }

  // Step 3. It visits the channels that this block owns.
  template <class Visit>
  DEVICE void mergeCluster(Visit visit) const {
    Shared& s = shared();
    const auto ofBlock = [&](int h, int vec4) {
      return Merged::of<kWarps>([&](int warp) { return find(s.ofWarps[warp], h, vec4); });
    };
    if constexpr (kCluster == 1) {
      forChannels<1>(0, [&](int h, int vec4) { visit(h, vec4, ofBlock(h, vec4)); });
    } else {
      awaitCluster();
      forChannels<1>(0, [&](u32 h, int vec4) {
        const Merged m = ofBlock(h, vec4);
        const int owner = h % kCluster, place = h - owner + member;
        sendToTwin(s.ofBlocks.out[place][vec4], s.received, owner, m.out);
        if (vec4 == 0) sendToTwin(s.ofBlocks.weight[place], s.received, owner, {m.largest, m.total});
      });
      forChannels<kCluster>(member, [&](int h, int vec4) {
        awaitTwins(s.received);
        visit(h, vec4, Merged::of<kCluster>([&](int block) { return find(s.ofBlocks, h - member + block, vec4); }));
      });
    }
  }

 public:
  DEVICE DecodeBlock(const Op& a, DecodePart<Shape> work) : a(a), work(work) {}

  DEVICE void run(Partial* partials, int* arrivals) const {
    static_assert(sizeof(Shared) - (kCluster > 1 ? 0 : sizeof(Partial)) <= Shape::kSharedBytes);
    if constexpr (kCluster > 1) {
      if (threadIdx.x == 0) {
        const int owned = (heads + kCluster - 1 - member) / kCluster;
        shared().received.init(1);
        shared().received.arriveExpecting(owned * kCluster * (kVec4s * sizeof(float4) + sizeof(float2)));
        fenceBarrierInit();
      }
      arriveAtCluster();
    }
    attend();

    const auto partial = [&](int part) -> Partial& {
      return partials[(work.firstPart + part) * gridDim.x + blockIdx.x];
    };
    const auto finish = [&](int h, int vec4, Merged m) {
      storeMerged(a, m, work.token, firstHead + h, firstChannel + 4 * vec4);
    };
    mergeCluster([&](int h, int vec4, Merged m) {
      if (work.parts == 1) return finish(h, vec4, m);
      partial(work.part).out[h][vec4] = m.out;
      if (vec4 == 0) partial(work.part).weight[h] = {m.largest, m.total};
    });
    if (work.parts == 1) return;

    // Step 4.
    __syncthreads();
    int before = 0;
    int* arrived = &arrivals[(work.firstPart * kCluster + member) * gridDim.x + blockIdx.x];
    if (threadIdx.x == 0)
      asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(before) : "l"(arrived) : "memory");
    if (!__syncthreads_or(before == work.parts - 1)) return;
    if (threadIdx.x == 0) *arrived = 0;
    forChannels<kCluster>(member, [&](int h, int vec4) {
      Merged m;
      m.addParts<8>(work.parts, [&](int part) { return find(partial(part), h, vec4); });
      finish(h, vec4, m);
    });
  }
};

// partials has an entry for each cluster, and arrivals one for each block. arrivals are zero between launches.
template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kWarps, Shape::kResident)
    attention_decode(const __grid_constant__ Attention<Shape> a, int mostSequences,
                     typename DecodeWarp<Shape>::Partial* partials, int* arrivals) {
  const auto work = DecodePart<Shape>::find(a, mostSequences, blockIdx.y / Shape::kCluster);
  if (work.token < 0) return pdlLeave();
  DecodeBlock<Shape>(a, work).run(partials, arrivals);
}
