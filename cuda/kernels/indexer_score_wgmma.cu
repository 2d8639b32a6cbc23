// The scores of the lightning indexer (ops.Indexer) for one round of tokens, on Hopper and without blocks.
//
// A tile of 64 keys is the left operand of wgmma, and the heads of kTokens tokens are the right one. So a lane ends up
// with two keys' products with a quarter of each token's heads, and a score has one order of sums wherever it is
// computed.
//
// A "group" is as many consecutive tokens of one sequence as the kConsumers warpgroups hold, which all multiply the
// same tiles. The four warps of a further warpgroup take turns to gather those. All groups' tiles stand in one line, of
// which each block takes an equal share, so contexts of unlike lengths load the card evenly.
//
// Shape: that of indexer.cuh; kConsumers; kTokens; kStages, the tiles in shared memory. No round has more tokens than a
// block has threads.
#include "indexer.cuh"
#include "wgmma.cuh"

template <class Shape>
struct IndexerScoreWgmma {
  using Op = Indexer<Shape>;
  static constexpr int kHeads = Shape::kHeads, kDim = Shape::kDim, kTokens = Shape::kTokens;
  static constexpr int kConsumers = Shape::kConsumers, kStages = Shape::kStages, kThreads = 128 * (kConsumers + 1);

  static constexpr int kTileKeys = 64, kColumns = kTokens * kHeads, kPanels = kDim / kPanelK, kVecs = kDim / 8;
  static constexpr int kTileBytes = kTileKeys * kDim * sizeof(bf16), kQueryBytes = kColumns * kDim * sizeof(bf16);

  static_assert(Shape::kBlock == 1 && kDim % kPanelK == 0 && kHeads % 8 == 0,
                "keys are whole panels, and every lane of a row has as many of a token's heads");
  static_assert(kStages >= 4, "a producer that skips three tiles must not miss a phase of a barrier");

  struct Group {
    const int* table;
    int tokens, entries;  // those that the last token sees
  };

  // By row. One that does not lead a group has no tiles, nor has a group that needs no scores.
  struct Shared {
    Group groups[kThreads];
    int starts[kThreads + 1];  // in the line of tiles
    Stage stages[kStages];
  };

  static DEVICE Group groupAt(const Op& a, int row) {
    if (!a.isLive(row)) return {};
    const int token = a.firstToken + row, sequence = sequenceOf(a, token);
    if ((token - max(a.starts[sequence], a.firstToken)) % (kConsumers * kTokens) != 0) return {};
    const int tokens = min(min(a.starts[sequence + 1] - token, a.roundTokens - row), kConsumers * kTokens);
    const int entries = a.entries(row + tokens - 1);
    return {a.blockTables + a.blockTableStarts[sequence], tokens, entries > Shape::kTopK ? entries : 0};
  }

  // Calls take(row, group, beginTile, endTile) for each group of which this block has tiles.
  template <class Take>
  static DEVICE void forEachGroup(const Shared& shared, Take take) {
    const int all = shared.starts[kThreads], share = ceilDiv(all, gridDim.x), end = min((blockIdx.x + 1) * share, all);
#pragma unroll 1
    for (int at = blockIdx.x * share; at < end;) {
      const int row = uniform(findOwner(at, 0, kThreads, [&](int i) { return shared.starts[i]; }));
      const int start = uniform(shared.starts[row]), stop = uniform(min(shared.starts[row + 1], end));
      take(row, shared.groups[row], at - start, stop - start);
      at = stop;
    }
  }

  static DEVICE u32 tileAddress(int slot) { return alignedShared() + kConsumers * kQueryBytes + slot * kTileBytes; }

  // Returns where a vector lies in a matrix of so many rows, which is kPanels panels.
  static DEVICE u32 vecOffset(int rows, int row, int vec) {
    return vec / 8 * rows * kPanelRowBytes + panelOffset(row, vec % 8);
  }

  // Returns where this lane's vector goes, as a warp copies one panel of four keys.
  static DEVICE u32 ownVec(int slot, int firstKey, int panel) {
    const u32 eight = tileAddress(slot) + (panel * kTileKeys + firstKey / 8 * 8) * kPanelRowBytes;
    return eight + panelOffset(firstKey % 8 + laneId() / 8, laneId() % 8);
  }

  // Keys past the last are copies of it.
  static DEVICE void produce(const Op& a, Shared& shared) {
    Ring<kStages> ring;
    int turn = warpId();
    forEachGroup(shared, [&](int, const Group group, int beginTile, int endTile) {
#pragma unroll 1
      for (int tile = beginTile; tile < endTile; tile++, turn++, ring.advance()) {
        if (turn % 4 != 0) continue;
        u32 rows[2];
#pragma unroll
        for (int i = 0; i < 2; i++)
          rows[i] = entryRow<Shape::kRatio>(group.table, min(tile * kTileKeys + 32 * i + laneId(), group.entries - 1));
        Stage& stage = shared.stages[ring.slot];
        stage.empty.await(ring.lap ^ 1);
#pragma unroll
        for (int first = 0; first < kTileKeys; first += 4) {
          const u64 row = __shfl_sync(kAllLanes, rows[first / 32], first % 32 + laneId() / 8);
          const auto* from = a.keys + row * kDim + laneId() % 8 * 8;
#pragma unroll
          for (int p = 0; p < kPanels; p++) KVCache<Shape>::copy(ownVec(ring.slot, first, p), from + p * kPanelK, true);
        }
        if (!Shape::kFP8Cache) {
          stage.full.arriveAfterCopies();
          continue;
        }
        commitCopies();
        awaitCopies<0>();
#pragma unroll 1
        for (int first = 0; first < kTileKeys; first += 16)
          widenCopied<4 * kPanels>([&](int i) { return ownVec(ring.slot, i % 4 * 4, i / 4) + first * kPanelRowBytes; });
        fenceAsyncProxy();
        stage.full.arrive();
      }
    });
    commitCopies();
    awaitCopies<0>();
  }

  // A consumer's tokens. Lane (g, t) has the weights of columns 8j + 2t and 8j + 2t + 1.
  struct Queries {
    u32 address;
    float2 weights[kColumns / 8];

    DEVICE Queries(const Op& a, int consumer, int firstToken, int tokens)
        : address(alignedShared() + consumer * kQueryBytes) {
      const u64 firstHead = u64(firstToken) * kHeads;
      waitAtBarrier(1 + consumer, 128);  // all warps are done with the queries before
#pragma unroll 4
      for (int i = threadIdx.x % 128; i < kColumns * kVecs; i += 128) {
        const bool live = i < tokens * kHeads * kVecs;
        copyAsync(address + vecOffset(kColumns, i / kVecs, i % kVecs),
                  a.queries + (live ? firstHead * kDim + 8 * i : 0), live);
      }
      commitCopies();
#pragma unroll
      for (int j = 0; j < kColumns / 8; j++) {
        weights[j] = {1, 1};
        if (a.weights && 8 * j < tokens * kHeads)
          weights[j] = reinterpret_cast<const float2*>(a.weights + firstHead)[4 * j + laneId() % 4];
      }
      awaitCopies<0>();
      fenceAsyncProxy();
      waitAtBarrier(1 + consumer, 128);
    }

    DEVICE void startProducts(float (&c)[kColumns / 2], u32 tile) const {
      wgmmaFence();
#pragma unroll
      for (int step = 0; step < kDim / 16; step++) {
        wgmmaShared(c, wgmmaDescriptor(tile) + vecOffset(kTileKeys, 0, 2 * step) / 16,
                    wgmmaDescriptor(address) + vecOffset(kColumns, 0, 2 * step) / 16, step > 0);
      }
      wgmmaCommit();
    }

    // Returns a token's score for key g + 8 (t % 2) of the warp's.
    DEVICE float score(const float (&c)[kColumns / 2], int token) const {
      float sums[2] = {};
#pragma unroll
      for (int eight = 0; eight < kHeads / 8; eight++) {
        const int j = token * kHeads / 8 + eight;
#pragma unroll
        for (int i = 0; i < 4; i++)
          sums[i / 2] = fmaf(i % 2 ? weights[j].y : weights[j].x, fmaxf(c[4 * j + i], 0), sums[i / 2]);
      }
      const bool odd = laneId() % 2;
      return reduceLanes<2, 4>((odd ? sums[1] : sums[0]) + __shfl_xor_sync(kAllLanes, odd ? sums[0] : sums[1], 1),
                               Sum());
    }
  };

  // A token also gets scores for the entries that only its group's later tokens see. Nothing reads them.
  static DEVICE void consume(const Op& a, Shared& shared, int consumer) {
    constexpr bool kTakeTurns = kConsumers == 2;  // so that one multiplies while the other adds up
    constexpr int kTurnBarrier = 3;
    const int ownKey = threadIdx.x / 32 % 4 * 16 + laneId() / 4 + laneId() % 2 * 8;
    Ring<kStages> ring;
    if (kTakeTurns && consumer == 1) passBarrier(kTurnBarrier, 256);
    forEachGroup(shared, [&](int groupRow, const Group group, int beginTile, int endTile) {
      const int row = groupRow + consumer * kTokens, tokens = uniform(group.tokens) - consumer * kTokens;
      const Queries q(a, consumer, a.firstToken + row, tokens);
#pragma unroll 1
      for (int tile = beginTile; tile < endTile; tile++, ring.advance()) {
        Stage& stage = shared.stages[ring.slot];
        stage.full.await(ring.lap);
        fenceAsyncProxy();
        if (kTakeTurns) waitAtBarrier(kTurnBarrier + consumer, 256);
        if (tokens <= 0) {
          if (kTakeTurns) passBarrier(kTurnBarrier + 1 - consumer, 256);
          stage.release();
          continue;
        }
        float c[kColumns / 2];
        q.startProducts(c, tileAddress(ring.slot));
        if (kTakeTurns) passBarrier(kTurnBarrier + 1 - consumer, 256);
        wgmmaWait<0>();
        fenceRegisters(c);
        stage.release();

        const int entry = tile * kTileKeys + ownKey;
#pragma unroll
        for (int token = 0; token < kTokens; token++) {
          const u32 key = scoreKey(q.score(c, token));
          if (laneId() % 4 < 2 && token < tokens && entry < group.entries) a.scoresOf(row + token, 0)[entry] = key;
        }
      }
    });
    if (kTakeTurns && consumer == 0) waitAtBarrier(kTurnBarrier, 256);
  }

  static DEVICE void run(const Op& a) {
    __shared__ Shared shared;
    const Group own = shared.groups[threadIdx.x] = groupAt(a, threadIdx.x);
    const int tiles = ceilDiv(own.entries, kTileKeys);
    shared.starts[threadIdx.x + 1] = sumBefore(tiles) + tiles;
    if (threadIdx.x == 0) shared.starts[0] = 0;
    if (threadIdx.x < kStages) shared.stages[threadIdx.x].init(32, 4 * kConsumers);
    __syncthreads();
    pdlWait();

    const int warpgroup = warpId() / 4;
    if (warpgroup == kConsumers) {
      if (kConsumers > 1) shrinkRegisters<40>();
      produce(a, shared);
    } else {
      if (kConsumers > 1) growRegisters<232>();
      consume(a, shared, warpgroup);
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(IndexerScoreWgmma<Shape>::kThreads, 1)
    indexer_score_wgmma(const __grid_constant__ Indexer<Shape> a) {
  IndexerScoreWgmma<Shape>::run(a);
}
