// The top-k of the lightning indexer (ops.Indexer), for one round of tokens. A cluster of kCluster blocks takes one row
// of picks, and each block a slice of its candidates.
//
// It sorts nothing. A radix select finds the least score that is picked, 11 bits at a time. Then each warp takes a run
// of the candidates, and writes those that reach it in their order, of the ties only the first few.
//
// Shape: that of indexer.cuh; kThreads; kCluster, which is 1 on cards without clusters; kMostAlone, the
// candidates up to which one block is faster than a cluster.
#include "cluster.cuh"
#include "indexer.cuh"

template <class Shape>
struct IndexerSelect {
  static constexpr int kThreads = Shape::kThreads, kTopK = Shape::kTopK, kCluster = Shape::kCluster;
  static constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits, kThreadDigits = kDigits / kThreads;

  struct Threshold {
    u32 score;
    int ties;  // how many of the picks have just that score
  };

  static_assert(kThreadDigits % 4 == 0, "counts are read four at a time");

  bool alone;  // this block has the whole row, and the others of its cluster have returned

  DEVICE void syncRow() const {
    if constexpr (kCluster > 1) {
      if (!alone) return syncCluster();
    }
    __syncthreads();
  }

  // Returns the sum of some counts over the first so many of the row's blocks.
  DEVICE uint4 addBlocks(const uint4& counts, int blocks) const {
    if constexpr (kCluster > 1) {
      if (!alone) {
        uint4 sum = {};
#pragma unroll
        for (int block = 0; block < kCluster; block++) {
          const uint4 x = loadFromTwin(counts, block);
          if (block < blocks) sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
        }
        return sum;
      }
    }
    return blocks > 0 ? counts : uint4{};
  }

  // The scores of candidates `first` to first + 3, as far as they lie before `end`.
  struct Four {
    uint4 scores;
    int first, end;

    template <class Visit>
    DEVICE void each(Visit visit) const {
      const u32 four[] = {scores.x, scores.y, scores.z, scores.w};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (first + i < end) visit(first + i, four[i]);
      }
    }
  };

  // Takes the candidates from begin to end in steps of kStride, of which this thread has the four at `own`. All threads
  // take every step. Several loads are on their way at once, since a long row has few blocks, and would wait for each.
  template <int kStride, class Visit>
  static DEVICE void walk(const u32* scores, int begin, int end, int own, Visit visit) {
    constexpr int kLoads = 8;
#pragma unroll 1
    for (int at = begin; at < end; at += kLoads * kStride) {
      uint4 loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; i++)
        loaded[i] = loadOnce(scores + at + i * kStride + own, at + i * kStride + own < end);
#pragma unroll
      for (int i = 0; i < kLoads; i++) {
        if (at + i * kStride < end) visit(Four{loaded[i], at + i * kStride + own, end});
      }
    }
  }

  // The digits start at bits 21, 10 and 0. The last two share a bit, which does no harm.
  DEVICE Threshold findThreshold(const u32* scores, int begin, int end) const {
    __shared__ uint4 histograms[2][kDigits / 4];  // other blocks may still read that of the pass before
    __shared__ Threshold narrowed;
    Threshold found = {0, kTopK};
    u32 known = 0;  // the bits of found.score that are settled
#pragma unroll 1
    for (int pass = 0; pass < 3; pass++) {
      const int shift = max(32 - kDigitBits * (pass + 1), 0);
      uint4* histogram = histograms[pass % 2];
      u32* counts = &histogram->x;
      for (int i = threadIdx.x; i < kDigits / 4; i += kThreads) histogram[i] = {};
      __syncthreads();
      walk<4 * kThreads>(scores, begin, end, 4 * threadIdx.x, [&](const Four& four) {
        four.each([&](int, u32 score) {
          if ((score & known) == found.score) atomicAdd(&counts[score >> shift & kDigits - 1], 1);
        });
      });
      syncRow();

      // Threads take the digits from the highest down.
      const int highest = kDigits - 1 - threadIdx.x * kThreadDigits;
      int own[kThreadDigits], sum = 0;
#pragma unroll
      for (int i = 0; i < kThreadDigits; i += 4) {
        const uint4 all = addBlocks(histogram[(highest - i) / 4], kCluster);
        own[i] = all.w, own[i + 1] = all.z, own[i + 2] = all.y, own[i + 3] = all.x;
        sum += all.x + all.y + all.z + all.w;
      }
      int wanted = found.ties - sumBefore(sum);
#pragma unroll
      for (int i = 0; i < kThreadDigits; i++) {
        if (wanted > 0 && wanted <= own[i]) narrowed = {found.score | u32(highest - i) << shift, wanted};
        wanted -= own[i];
      }
      __syncthreads();
      found = narrowed, known |= u32(kDigits - 1) << shift;
    }
    return found;
  }

  DEVICE void writePicks(const u32* scores, int blockBegin, int blockEnd, Threshold least, int* picks) const {
    const int run = ceilDiv(blockEnd - blockBegin, 4 * kThreads) * 128;
    const int begin = blockBegin + warpId() * run, end = min(begin + run, blockEnd);
    int above = 0, tied = 0;
    walk<128>(scores, begin, end, 4 * laneId(), [&](const Four& four) {
      four.each([&](int, u32 score) { above += score > least.score, tied += score == least.score; });
    });
    __shared__ uint4 ofBlock;
    const int aboveBefore = sumBefore(above), tiedBefore = sumBefore(tied);
    if (threadIdx.x == kThreads - 1) ofBlock = {u32(aboveBefore + above), u32(tiedBefore + tied)};
    syncRow();
    // From here on they count the candidates before those that the warp is at.
    const uint4 earlier = addBlocks(ofBlock, blockIdx.x % kCluster);
    above = earlier.x + __shfl_sync(kAllLanes, aboveBefore, 0);
    tied = earlier.y + __shfl_sync(kAllLanes, tiedBefore, 0);

    constexpr int kTie = 1 << 16;  // so that one scan adds up both counts
    walk<128>(scores, begin, end, 4 * laneId(), [&](const Four& four) {
      int own = 0;
      four.each([&](int, u32 score) { own += score > least.score ? 1 : score == least.score ? kTie : 0; });
      const int upToHere = scanLanes(own), all = __shfl_sync(kAllLanes, upToHere, 31);
      int aboveHere = above + (upToHere - own) % kTie, tiedHere = tied + (upToHere - own) / kTie;
      if (own > 0) {
        four.each([&](int candidate, u32 score) {
          if (score > least.score || (score == least.score && tiedHere < least.ties)) {
            picks[aboveHere + min(tiedHere, least.ties)] = candidate;
          }
          aboveHere += score > least.score, tiedHere += score == least.score;
        });
      }
      above += all % kTie, tied += all / kTie;
    });
    if (!alone) syncRow();  // other blocks may still read this one's counts
  }
};

template <class Shape>
__global__ void
#if __CUDA_ARCH__ >= 900
__cluster_dims__(Shape::kCluster, 1, 1)
#endif
    __launch_bounds__(Shape::kThreads) indexer_select(const __grid_constant__ Indexer<Shape> a) {
  using Select = IndexerSelect<Shape>;
  constexpr int kPickers = Indexer<Shape>::kPickers, kCluster = Shape::kCluster;
  const int row = blockIdx.x / kCluster / kPickers, picker = blockIdx.x / kCluster % kPickers;
  const int block = blockIdx.x % kCluster;
  const int candidates = a.isLive(row) ? a.candidates(row) : 0;
  pdlWait();
  int* picks = a.picks + (u64(a.firstToken + row) * kPickers + picker) * Shape::kTopK;
  if (candidates <= Shape::kTopK) {
    for (int i = block * Shape::kThreads + threadIdx.x; i < candidates; i += kCluster * Shape::kThreads) picks[i] = i;
    return;
  }
  const u32* scores = a.scoresOf(row, picker);
  const Select select = {kCluster == 1 || candidates <= Shape::kMostAlone};
  if (select.alone && block > 0) return;
  const int slice = select.alone ? candidates : ceilDiv(candidates, 128 * kCluster) * 128, begin = block * slice;
  const int end = max(min(begin + slice, candidates), begin);
  select.writePicks(scores, begin, end, select.findThreshold(scores, begin, end), picks);
}
