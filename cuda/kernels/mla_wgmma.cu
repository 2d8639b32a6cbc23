// The attention of multi-head latent attention (MLA, ops.MLA) in its absorbed form, for Hopper and a BF16 cache with
// rows of 512 + 64 channels. All heads attend to one cached row for each position, which is their key and, in its first
// 512 channels, their value.
//
//   absorbed queries: [tokens, kHeads, 576] bf16, cache: [pages, kPageSize, 576] bf16
//   -> [tokens, kHeads, 512] bf16, or partial results; the queries and the results lie in scratch
//
// The grid is (columns of 64 heads, kBlocks). mla_schedule.cuh describes a block's jobs, and mla_pipeline.cuh does the
// arithmetic. One warp loads, and has TMA fetch whole pages.
//
// Neighbouring columns read the same tiles. As a cluster of two, each loads half of the pages for both.
//
// Shape: that of mla_schedule.cuh; kCluster, 1 or 2.
#include "mla_pipeline.cuh"
#include "mla_schedule.cuh"

template <class Shape>
struct MlaWgmma {
  using Op = Mla<Shape>;
  using Schedule = MlaSchedule<Shape>;
  using Pipeline = MlaPipeline<Op, Shape::kCluster, false>;
  using Job = MlaJob;
  using Partial = typename Schedule::Partial;
  using Split = typename Schedule::Split;
  using Shared = typename Pipeline::Shared;
  static constexpr int kTileRows = Job::kTileRows, kTilePages = Job::kTileKeys / kPageSize;
  static constexpr int kHalfPanels = Pipeline::kHalfPanels, kCluster = Shape::kCluster;

  static_assert(Op::kRopeDim == 64 && !Shape::kFP8Cache, "TMA copies nine panels of BF16");

  struct Partials {
    Partial* ofUnits;

    DEVICE float4* out(const Job& job, int row) const { return ofUnits[job.partial].out[kTileRows * blockIdx.x + row]; }
    DEVICE float2& weight(const Job& job, int row) const {
      return ofUnits[job.partial].weight[kTileRows * blockIdx.x + row];
    }
  };

  static DEVICE void schedule(const Op& a, Shared& shared, Split* splits) {
    __shared__ Split split;
    Ring<Pipeline::kJobs> ring;
    if (laneId() == 0) split = {};
    Schedule::forEachJob(a, blockIdx.y, [&](Job job, int parts) {
      if (laneId() == 0 && parts > 1 && job.beginTile == 0) split = {job.firstRow, job.rows, parts};
      job.firstRow += kTileRows * blockIdx.x;
      job.rows = min(job.rows - kTileRows * int(blockIdx.x), kTileRows);
      Pipeline::publish(shared, ring, job);
    });
    Pipeline::publish(shared, ring, {});
    pdlWait();
    if (Shape::kSplit && blockIdx.x == 0 && laneId() == 0) splits[blockIdx.y] = split;
  }

  static DEVICE void load(const Op& a, const TensorMap& queries, const TensorMap& cache, Shared& shared) {
    typename Pipeline::Place place;
    // Loads a tile of some runs of 16 rows. Lane i gives the first row of run i. The blocks of a cluster take
    // turns at the runs of a common one.
    const auto fill = [&](const TensorMap& map, int firstRow, int runs, u64 policy, bool common) {
      constexpr int kRunBytes = kPageSize * kPanelRowBytes;  // in a panel
#pragma unroll
      for (int i = 0; i < 2; i++) {
        MBarrier& loaded = shared.loaded[place.half(i).slot];
        place.awaitEmpty(shared, i);
        if (electOne()) loaded.arriveExpecting(runs * (kHalfPanels + i) * kRunBytes);
#pragma unroll 1
        for (int run = common ? blockIdx.x % kCluster : 0; run < runs; run += common ? kCluster : 1) {
          const int row = __shfl_sync(kAllLanes, firstRow, run);
          if (!electOne()) continue;
#pragma unroll
          for (int p = i * kHalfPanels; p < (i + 1) * kHalfPanels + i; p++) {
            const u32 to = place.panel(p) + run * kRunBytes;
            if (common) tmaMulticast(to, map, p * kPanelK, row, loaded, policy);
            else tmaLoad(to, map, p * kPanelK, row, loaded, policy);
          }
        }
      }
      place.advance();
    };
    Pipeline::forEachJob(shared, [&](const Job& job) {
      // Returns the first row of the lane's page of a tile. Past the job's end it lies outside the cache, where
      // TMA reads zeros.
      const auto pageRow = [&](int tile) {
        const int index = tile * kTilePages + laneId();
        const bool inside = laneId() < kTilePages && index < job.endTile * kTilePages && index * kPageSize < job.keys;
        return inside ? a.blockTables[job.table + index] * kPageSize : -kPageSize;
      };
      // Partial results should stay in the L2 cache until they are merged.
      const u64 policy = cachePolicy(uniform(job.partial) != Job::kWhole);
      int row = pageRow(job.beginTile);
      fill(queries, job.firstRow + kPageSize * laneId(), ceilDiv(job.rows, kPageSize), policy, false);
#pragma unroll 1
      for (int tile = job.beginTile; tile < job.endTile; tile++) {
        const int next = pageRow(tile + 1);
        fill(cache, row, kTilePages, policy, kCluster > 1);
        row = next;
      }
    });
  }

  static DEVICE void run(const Op& a, const TensorMap& queries, const TensorMap& cache, Partial* partials,
                         Split* splits) {
    constexpr int kSchedulerWarp = Pipeline::kSchedulerWarp, kLoaderWarp = kSchedulerWarp + 1;
    __shared__ Shared shared;
    shared.init(1, 1);
    if (kCluster > 1) syncCluster();
    else __syncthreads();

    const int warp = warpId();
    if (warp >= kSchedulerWarp) {
      shrinkRegisters<32>();
      if (warp == kSchedulerWarp) schedule(a, shared, splits);
      if (warp == kLoaderWarp) prefetch(queries), prefetch(cache);
      pdlWait();
      if (warp == kLoaderWarp) load(a, queries, cache, shared);
    } else {
      Pipeline::attend(a, shared, Partials{partials});
    }
    if (kCluster > 1) syncCluster();  // the other block may still arrive at this one's barriers
  }
};

template <class Shape>
__global__ void __cluster_dims__(Shape::kCluster) __launch_bounds__(MlaWgmma<Shape>::Pipeline::kThreads, 1)
    mla_wgmma(const __grid_constant__ Mla<Shape> a, const __grid_constant__ TensorMap queries,
              const __grid_constant__ TensorMap cache, typename MlaWgmma<Shape>::Partial* partials,
              typename MlaWgmma<Shape>::Split* splits) {
  MlaWgmma<Shape>::run(a, queries, cache, partials, splits);
}
