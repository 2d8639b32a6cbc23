// The scores of the lightning indexer (ops.Indexer), for one round of tokens.
//
// A warp holds one token's queries in registers, and takes its keys straight from global memory, 16 at a time, as the
// left operand of mma. So a lane ends up with two keys' products with some of the heads, and a score has one order of
// sums wherever it is computed.
//
// A block's warps take a tile of kTileTokens neighbouring tokens, which in a chunk read the same keys and share them
// through the L1 cache. With fewer tokens than warps, those of one token take turns. The work is counted in "units", of
// 16 keys or of one block. All tiles' units stand in one line, of which each block takes an equal share, so contexts of
// unlike lengths load the card evenly.
//
// Shape: that of indexer.cuh; kTileTokens; kThreads, which no round has more tokens than.
#include "indexer.cuh"

template <class Shape>
struct IndexerScore {
  using Op = Indexer<Shape>;
  static constexpr int kHeads = Shape::kHeads, kDim = Shape::kDim, kBlock = Shape::kBlock;
  static constexpr int kThreads = Shape::kThreads, kTileTokens = Shape::kTileTokens;

  static constexpr int kTiles = kThreads / kTileTokens, kTurns = kThreads / 32 / kTileTokens;
  static constexpr int kUnit = kBlock > 1 ? kBlock : 16;
  static constexpr int kHeadTiles = ceilDiv(kHeads, 8), kSteps = kDim / 32;

  static_assert(kDim % 32 == 0 && kUnit % 16 == 0, "mmaRows takes 16 keys and 32 channels");
  static_assert(kBlock == 1 || kHeads <= 8, "a lane keeps the best products of two heads");

  // Lane (g, t) has channels 8t to 8t + 7 of each step, of keys g and g + 8.
  struct Keys {
    uint4 at[2][kSteps];

    // Keys past the last are copies of it.
    DEVICE void load(const Op& a, const int* table, int first, int entries) {
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const int entry = min(first + laneId() / 4 + 8 * h, entries - 1);
        const auto* key = a.keys + entryRow<Shape::kRatio>(table, entry) * kDim + 8 * (laneId() % 4);
#pragma unroll
        for (int step = 0; step < kSteps; step++) {
          if (Shape::kFP8Cache) {
            const uint2 bytes = *reinterpret_cast<const uint2*>(key + 32 * step);
            at[h][step] = {bytes.x, bytes.y};
          } else {
            at[h][step] = *reinterpret_cast<const uint4*>(key + 32 * step);
          }
        }
      }
    }

    DEVICE Keys widened() const {
      Keys k = *this;
#pragma unroll
      for (int i = 0; Shape::kFP8Cache && i < 2 * kSteps; i++) {
        k.at[i % 2][i / 2] = widenFP8({at[i % 2][i / 2].x, at[i % 2][i / 2].y});
      }
      return k;
    }
  };

  // Lane (g, t) has the same channels of head g of each eight.
  struct Queries {
    uint4 at[kHeadTiles][kSteps];

    // The weights of heads 8j + 2t and 8j + 2t + 1, for which no registers are left.
    static DEVICE volatile float* weights(int j) {
      __shared__ float ofWarp[kThreads / 32][kHeadTiles][8];
      return &ofWarp[threadIdx.x / 32][j][2 * (laneId() % 4)];
    }

    DEVICE Queries(const Op& a, int token) {
      const int g = laneId() / 4, t = laneId() % 4;
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kHeadTiles; j++) {
        const uint4* query = reinterpret_cast<const uint4*>(a.queries + (u64(token) * kHeads + 8 * j + g) * kDim);
#pragma unroll
        for (int step = 0; step < kSteps; step++) at[j][step] = 8 * j + g < kHeads ? query[4 * step + t] : uint4{};
#pragma unroll
        for (int i = 0; i < 2; i++) {
          const int head = 8 * j + 2 * t + i;
          if (kBlock == 1 && g == 0)
            weights(j)[i] = head >= kHeads ? 0 : a.weights ? a.weights[u64(token) * kHeads + head] : 1;
        }
      }
      __syncwarp();
    }

    // Adds the products with heads 8j to 8j + 7 to accumulators, as mma.cuh describes them.
    DEVICE void multiply(float (&c)[4], const Keys& k, int j) const {
#pragma unroll
      for (int step = 0; step < kSteps; step++) mmaRows(c, k.at[0][step], k.at[1][step], at[j][step]);
    }
  };

  static DEVICE void scoreEntries(const Queries& q, const Keys& k, u32* scores, int first, int entries) {
    float sums[2] = {};
#pragma unroll
    for (int j = 0; j < kHeadTiles; j++) {
      float c[4] = {};
      q.multiply(c, k, j);
      const float weights[] = {q.weights(j)[0], q.weights(j)[1]};
#pragma unroll
      for (int i = 0; i < 4; i++) sums[i / 2] = fmaf(weights[i % 2], fmaxf(c[i], 0), sums[i / 2]);
    }
    const float upper = reduceLanes<1, 4>(sums[0], Sum()), lower = reduceLanes<1, 4>(sums[1], Sum());
    const int t = laneId() % 4, entry = first + laneId() / 4 + 8 * t;
    if (t < 2 && entry < entries) scores[entry] = scoreKey(t == 0 ? upper : lower);
  }

  // Best has the largest products so far of this lane's two heads. At a block's end they are written, and start anew.
  static DEVICE void scoreBlocks(const Op& a, const Queries& q, const Keys& k, float (&best)[2], int row, int first,
                                 int entries) {
    float c[4] = {};
    q.multiply(c, k, 0);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      best[i] = fmaxf(best[i], fmaxf(c[i], c[2 + i]));
      if ((first + 16) % kBlock != 0) continue;
      const float score = reduceLanes<4>(best[i], Max());
      const int block = first / kBlock, head = 2 * laneId() + i;
      const bool local = block >= ceilDiv(entries, kBlock) - Shape::kLocal;
      if (head < kHeads) a.scoresOf(row, head)[block] = scoreKey(local ? infinity() : score);
      best[i] = -infinity();
    }
  }

  // Takes every kTurns-th unit of a row from firstUnit on, and loads the next keys while it multiplies.
  static DEVICE void scoreUnits(const Op& a, int row, const int* table, int entries, int firstUnit, int endUnit) {
    const Queries q(a, a.firstToken + row);
    float best[2] = {-infinity(), -infinity()};
    Keys next;
    next.load(a, table, firstUnit * kUnit, entries);
#pragma unroll 1
    for (int first = firstUnit * kUnit; first < endUnit * kUnit;) {
      const Keys k = next.widened();
      const int following = first + 16 + ((first + 16) % kUnit == 0 ? (kTurns - 1) * kUnit : 0);
      if (following < endUnit * kUnit) next.load(a, table, following, entries);
      if constexpr (kBlock == 1) scoreEntries(q, k, a.scoresOf(row, 0), first, entries);
      else scoreBlocks(a, q, k, best, row, first, entries);
      first = following;
    }
  }

  static DEVICE void run(const Op& a) {
    __shared__ int entriesOf[kThreads];  // by row: 0 if it needs no scores
    __shared__ const int* tableOf[kThreads];
    __shared__ int starts[kTiles + 1];  // each tile's place in the line of units

    const int own = threadIdx.x;
    const bool scored = a.isLive(own) && a.candidates(own) > Shape::kTopK;
    entriesOf[own] = scored ? a.entries(own) : 0;
    tableOf[own] = scored ? blockTableOf(a, a.firstToken + own) : nullptr;
    const int units = reduceLanes<1, kTileTokens>(ceilDiv(entriesOf[own], kUnit), Max());
    const bool leads = own % kTileTokens == 0;
    const int before = sumBefore(leads ? units : 0);
    if (leads) starts[own / kTileTokens + 1] = before + units;
    if (own == 0) starts[0] = 0;
    __syncthreads();
    pdlWait();

    const int share = ceilDiv(starts[kTiles], gridDim.x), warp = warpId();
    const int begin = blockIdx.x * share, end = min(begin + share, starts[kTiles]);
    if (begin >= end) return;
#pragma unroll 1
    for (int tile = findOwner(begin, 0, kTiles, [&](int i) { return starts[i]; }); starts[tile] < end; tile++) {
      const int row = tile * kTileTokens + warp % kTileTokens, entries = entriesOf[row];
      const int firstUnit = max(begin - starts[tile], 0) + warp / kTileTokens;
      const int endUnit = min(end - starts[tile], ceilDiv(entries, kUnit));
      if (firstUnit < endUnit) scoreUnits(a, row, tableOf[row], entries, firstUnit, endUnit);
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1) indexer_score(const __grid_constant__ Indexer<Shape> a) {
  IndexerScore<Shape>::run(a);
}
