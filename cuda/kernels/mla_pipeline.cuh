// Attention on wgmma to cached rows that all heads share, as keys and, in their first 512 channels, as values.
// mla_wgmma and sparse_attention_wgmma differ only in how they find a block's jobs and load its rows.
//
// A block stays on its multiprocessor and works through jobs. Its warps are specialised:
//
//   - the scheduler, one warp, finds the jobs;
//   - the loaders, up to three warps, fetch a job's 64 queries, and then each of its tiles;
//   - the scorers, a warpgroup, hold most of the queries in registers, and compute QKᵀ and the online softmax;
//   - the summers, two warpgroups, each hold 256 channels of the results, and add PV to them.
//
// So one tile is loaded while the second is scored and the third is summed. A tile is up to nine panels, and shared
// memory falls just short of three tiles, so they pass through two rings:
//
//   [ first half: 4 panels | second half: 4 panels | RoPE: 1 panel, or none ]
//    \___________ a ring of five halves __________/  a ring of three
//
// Each half is the values of one warpgroup of summers. Nothing needs the RoPE panel once the scores are known, so the
// weights P take its place. The queries come the same way as a tile.
//
// The second summers get a tile's weights only once the next tile's scores are known, so that the tensor cores have
// work during its softmax. The first cannot wait, since their half is the next to be loaded again:
//
//   scorers          | QKᵀ of tile 1        | softmax |  QKᵀ of tile 2
//   first summers    | PV of tile 0 |                 |  PV of tile 1
//   second summers                          | PV of 0 |
//
// Op: as in mla_tile.cuh. kCluster: the blocks that load for each other. kGathered: the rows come by copyAsync and not
// by TMA, and those past a job's last key are copies of that one.
#pragma once
#include "cluster.cuh"
#include "hopper_store.cuh"
#include "kv_cache.cuh"
#include "mla_job.cuh"
#include "online_softmax.cuh"
#include "wgmma.cuh"

template <class Op, int kCluster, bool kGathered>
struct MlaPipeline {
  using Job = MlaJob;
  static constexpr int kHeads = Op::kHeads, kTileRows = Job::kTileRows, kTileKeys = Job::kTileKeys;

  static_assert(Op::kLatentDim == 512 && (Op::kWidth == 512 || Op::kWidth == 576),
                "a tile is eight or nine panels of BF16");

  static constexpr int kThreads = 512, kSchedulerWarp = 12, kHalves = 5, kTiles = 3, kJobs = 4;
  static constexpr int kPanels = Op::kWidth / kPanelK, kHalfPanels = 4, kPanelBytes = kTileKeys * kPanelRowBytes;
  static constexpr int kPanelSteps = kPanelK / 16, kHeldPanels = 6;  // of the queries, that the scorers have room for

  struct Shared {
    // A RoPE panel is loaded with its tile's second half. It is empty by then, since all halves of the tile that had it
    // before are.
    MBarrier loaded[kHalves], empty[kHalves], jobReady[kJobs], jobDone[kJobs];
    MBarrier weighed[kTiles][2];  // for each warpgroup of summers
    Job jobs[kJobs];
    // For each tile and row: what the sums so far are multiplied by, and after a job's last tile the results.
    float keep[kTiles][kTileRows], normalizer[kTiles][kTileRows];

    // The whole block calls it, and then synchronises. A half is loaded after so many arrivals.
    DEVICE void init(int arrivals, int loaderWarps) {
      if (threadIdx.x < kHalves) {
        loaded[threadIdx.x].init(arrivals);
        empty[threadIdx.x].init(4 * kCluster);
      }
      if (threadIdx.x < 2 * kTiles) weighed[threadIdx.x / 2][threadIdx.x % 2].init(128);
      if (threadIdx.x < kJobs) {
        jobReady[threadIdx.x].init(1);
        jobDone[threadIdx.x].init(kSchedulerWarp + loaderWarps);
      }
      fenceAsyncProxy();
    }
  };

  static DEVICE u32 addressOf(int panelIndex) { return alignedShared() + panelIndex * kPanelBytes; }

  // Where a tile is in the rings.
  struct Place {
    Ring<kHalves> first;
    Ring<kTiles> tile;

    DEVICE Ring<kHalves> half(int i) const {
      Ring<kHalves> ring = first;
      if (i > 0) ring.advance();
      return ring;
    }
    DEVICE void advance() { first.advance(), first.advance(), tile.advance(); }
    // Returns the tile before, but not its laps.
    DEVICE Place previous() const {
      return {{(first.slot + kHalves - 2) % kHalves}, {(tile.slot + kTiles - 1) % kTiles}};
    }

    // Returns where one of the tile's panels is among all in shared memory.
    DEVICE int index(int p) const {
      return p < 2 * kHalfPanels ? half(p / kHalfPanels).slot * kHalfPanels + p % kHalfPanels
                                 : kHalves * kHalfPanels + tile.slot;
    }
    DEVICE u32 panel(int p) const { return addressOf(index(p)); }
    DEVICE u32 values(int i) const { return panel(i * kHalfPanels); }
    DEVICE u32 rope() const { return panel(2 * kHalfPanels); }
    DEVICE void awaitLoaded(Shared& shared, int i) const { shared.loaded[half(i).slot].await(half(i).lap); }
    DEVICE void awaitEmpty(Shared& shared, int i) const { shared.empty[half(i).slot].await(half(i).lap ^ 1); }
    // Each warp of a warpgroup calls it.
    DEVICE void release(Shared& shared, int i) const {
      MBarrier& empty = shared.empty[half(i).slot];
      if (kCluster == 1 && laneId() == 0) empty.arrive();
      if (kCluster > 1 && laneId() < kCluster) arriveAtTwin(empty, laneId());
    }
  };

  // Returns the index at which a panel of the queries stays, if the scorers do not hold it.
  static DEVICE int parkedQueries(int p) { return kHalves * kHalfPanels + kTiles + p - kHeldPanels; }

  // Returns row g + 8h of this warp, among its warpgroup's.
  static DEVICE int ownRow(int h) { return threadIdx.x / 32 % 4 * 16 + laneId() / 4 + 8 * h; }
  // Returns this lane's place in a panel for loadMatrices or storeMatrices, of its warp's rows and 16 channels.
  static DEVICE u32 fragmentOffset(int step) {
    return panelOffset(threadIdx.x / 32 % 4 * 16 + laneId() % 16, 2 * step + laneId() / 16);
  }
  static DEVICE void syncScorers() { waitAtBarrier(1, 128); }

  // The scheduler hands out a job, at its place in their ring.
  static DEVICE void publish(Shared& shared, Ring<kJobs>& ring, const Job& job) {
    shared.jobDone[ring.slot].await(ring.lap ^ 1);
    if (laneId() == 0) {
      shared.jobs[ring.slot] = job;
      shared.jobReady[ring.slot].arrive();
    }
    __syncwarp();
    ring.advance();
  }

  template <class Work>
  static DEVICE void forEachJob(Shared& shared, Work work) {
#pragma unroll 1
    for (Ring<kJobs> ring;; ring.advance()) {
      shared.jobReady[ring.slot].await(ring.lap);
      if (uniform(shared.jobs[ring.slot].rows) == 0) return;
      work(shared.jobs[ring.slot]);
      __syncwarp();
      if (laneId() == 0) shared.jobDone[ring.slot].arrive();
    }
  }

  struct Softmax : OnlineSoftmax<kTileKeys> {
    using Online = OnlineSoftmax<kTileKeys>;

    // A part of a context may lie wholly after a row's token, and then its largest score must still be finite.
    DEVICE Softmax() : Online(-1e30f) {}

    DEVICE void addSinks(const Op& a, const Job& job) {
#pragma unroll
      for (int h = 0; h < 2; h++) {
        Online::largest[h] = fmaxf(Online::largest[h], a.sink((job.firstRow + ownRow(h)) % kHeads));
        Online::total[h] = laneId() % 4 == 0;  // the four lanes of a row add theirs up
      }
    }

    static DEVICE void mask(float (&s)[kTileKeys / 2], const Job& job, int firstKey) {
#pragma unroll
      for (int h = 0; h < 2; h++)
        Online::showFirst(s, h, min(job.firstPosition + ownRow(h) / kHeads + 1, job.keys) - firstKey);
    }

    // Turns scores into weights, and gives the factors of the sums so far.
    DEVICE void weigh(float (&s)[kTileKeys / 2], float scale, float (&keeps)[kTileRows]) {
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const float keep = Online::weighRow(s, h, scale);
        if (laneId() % 4 == 0) keeps[ownRow(h)] = keep;
      }
    }
  };

  // The rest of a context's last page may hold NaN, which a weight of zero would not hide.
  static DEVICE void clearValues(const Place& place, int firstRow) {
    const int vec = threadIdx.x % 64;
#pragma unroll 1
    for (int row = firstRow + threadIdx.x / 64; row < ceilDiv(firstRow, kPageSize) * kPageSize; row += 2) {
      const u32 address = place.values(vec / 32) + vec / 8 % kHalfPanels * kPanelBytes + panelOffset(row, vec % 8);
      sharedAt<uint4>(address) = {};
    }
  }

  template <class Partials>
  static DEVICE void score(const Op& a, const Job& job, Shared& shared, Place& place, const Partials& partials) {
    uint4 queries[kHeldPanels][kPanelSteps];
    place.awaitLoaded(shared, 0), place.awaitLoaded(shared, 1);
#pragma unroll
    for (int p = kPanels - 1; p >= 0; p--) {
#pragma unroll
      for (int step = 0; step < kPanelSteps; step++) {
        const uint4 q = loadMatrices(place.panel(p) + fragmentOffset(step));
        if (p < kHeldPanels) queries[p][step] = q;
        else storeMatrices(addressOf(parkedQueries(p)) + fragmentOffset(step), q);
      }
    }
    fenceAsyncProxy();
    syncScorers();
    place.release(shared, 0), place.release(shared, 1);  // in place of the summers

    Softmax softmax;
    if constexpr (Op::kSinks) {
      if (job.beginTile == 0) softmax.addSinks(a, job);
    }
    // The scorers set the pace, so what can be read or computed before the loop is.
    const int endTile = uniform(job.endTile), firstPosition = uniform(job.firstPosition);
    const u64 firstPanel = wgmmaDescriptor(uniform(addressOf(0)));
    const auto descriptor = [&](int index, int step) {  // in the lower word alone, which saves a carry
      return firstPanel >> 32 << 32 | (u32(firstPanel) + index * (kPanelBytes / 16) + 2 * step);
    };
#pragma unroll 1
    for (int tile = uniform(job.beginTile); tile < endTile; tile++) {
      // The barriers of the tile before, or of the queries, which keeps the phases in step.
      auto& weighed = shared.weighed[place.tile.slot];
      weighed[0].arrive();
      place.advance();

      float s[kTileKeys / 2] = {};
#pragma unroll
      for (int p = 0; p < kPanels; p++) {
        if (p == 0 || p == kHalfPanels) {
          if (p > 0) wgmmaCommit();
          place.awaitLoaded(shared, p / kHalfPanels);
          if (kGathered) fenceAsyncProxy();
          wgmmaFence();
        }
#pragma unroll
        for (int step = 0; step < kPanelSteps; step++) {
          const u64 keys = descriptor(place.index(p), step);
          if (p < kHeldPanels) wgmmaRegisters(s, queries[p][step], keys, p + step > 0);
          else wgmmaShared(s, descriptor(parkedQueries(p), step), keys, true);
        }
      }
      wgmmaCommit();
      wgmmaWait<0>();
      fenceRegisters(s);
      weighed[1].arrive();

      const int firstKey = tile * kTileKeys;
      if (firstKey + kTileKeys > firstPosition + 1) Softmax::mask(s, job, firstKey);
      softmax.weigh(s, a.scale, shared.keep[place.tile.slot]);
      syncScorers();  // all have read the keys' RoPE dimensions
#pragma unroll
      for (int step = 0; step < kTileKeys / 16; step++) {
        storeMatrices(place.rope() + fragmentOffset(step), Softmax::operand(s, step));
      }
      if (!kGathered && firstKey + kTileKeys > job.keys) clearValues(place, job.keys - firstKey);
      fenceAsyncProxy();
    }

#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float total = softmax.sum(h);
      if (laneId() % 4 > 0) continue;
      shared.normalizer[place.tile.slot][ownRow(h)] = __fdividef(1, total);
      if (job.partial != Job::kWhole && ownRow(h) < job.rows) {
        partials.weight(job, ownRow(h)) = {softmax.largest[h] * a.scale, total};
      }
    }
    for (MBarrier& weighed : shared.weighed[place.tile.slot]) weighed.arrive();
    place.advance();
  }

  static DEVICE void scaleRows(float (&out)[2][64], const float (&factors)[kTileRows]) {
    const float own[] = {factors[ownRow(0)], factors[ownRow(1)]};
    if (__all_sync(kAllLanes, own[0] == 1 && own[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < 128; i++) out[i / 64][i % 64] *= own[i / 2 % 2];
  }

  template <class Partials>
  static DEVICE void sum(const Op& a, const Job& job, Shared& shared, Place& place, const Partials& partials) {
    const int half = warpId() / 4 - 1, firstChannel = 256 * half;
    float out[2][64] = {};
#pragma unroll 1
    for (int tiles = uniform(job.endTile - job.beginTile); tiles > 0; tiles--) {
      place.advance();  // first past the queries
      shared.weighed[place.tile.slot][half].await(place.tile.lap);
      scaleRows(out, shared.keep[place.tile.slot]);
      const u64 weights = wgmmaDescriptor(place.rope());
      const u64 values = wgmmaDescriptor(place.values(half), kPanelBytes);
      fenceRegisters(out[0]), fenceRegisters(out[1]);
      wgmmaFence();
#pragma unroll
      for (int step = 0; step < kTileKeys / 16; step++) {
        wgmmaSharedTransposed(out[0], weights + 2 * step, values + step * kPanelRowBytes);
        wgmmaSharedTransposed(out[1], weights + 2 * step, values + step * kPanelRowBytes + 2 * kPanelBytes / 16);
      }
      wgmmaCommit();
      wgmmaWait<0>();
      fenceRegisters(out[0]), fenceRegisters(out[1]);
      if (tiles > 1) place.release(shared, half);
    }
    if (job.partial == Job::kWhole) scaleRows(out, shared.normalizer[place.tile.slot]);
    __syncwarp();
    place.release(shared, half);
    place.advance();

    const auto pair = [&](int h, int j) {
      return float2{out[j / 16][j % 16 * 4 + 2 * h], out[j / 16][j % 16 * 4 + 2 * h + 1]};
    };
    if (job.partial == Job::kWhole) {
      u32 rounded[2][32];  // at once, which frees registers for the rest
#pragma unroll
      for (int i = 0; i < 64; i++) rounded[i / 32][i % 32] = packBF16(pair(i / 32, i % 32).x, pair(i / 32, i % 32).y);
#pragma unroll
      for (int h = 0; h < 2; h++) {
        storeRow<32>(a.attended(0, job.firstRow + ownRow(h)) + firstChannel, ownRow(h) < job.rows ? 256 : 0,
                     [&](int j) { return rounded[h][j]; });
      }
      return;
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
      if (ownRow(h) >= job.rows) continue;
      float4* to = partials.out(job, ownRow(h)) + firstChannel / 4;
#pragma unroll
      for (int j = 0; j < 32; j++) reinterpret_cast<float2*>(to)[4 * j + laneId() % 4] = pair(h, j);
    }
  }

  // The warps before the scheduler call it. Where a job has a part of a context, partials.out(job, row) and
  // partials.weight(job, row) say where a row's result goes.
  template <class Partials>
  static DEVICE void attend(const Op& a, Shared& shared, const Partials& partials) {
    growRegisters<160>();
    pdlWait();
    Place place;
    if (warpId() < 4) forEachJob(shared, [&](const Job& job) { score(a, job, shared, place, partials); });
    else forEachJob(shared, [&](const Job& job) { sum(a, job, shared, place, partials); });
  }
};
