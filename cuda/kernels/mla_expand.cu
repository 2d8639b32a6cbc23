// Computes the keys and values of one pass of MLA's expanded form (see mla_expand.cuh).
//
//   cache: [pages, kPageSize, kLatentDim + kRopeDim]
//   keyUp: [kHeads, kLatentDim, 128], valueUp: [kHeads, 128, kLatentDim] -> panels of bf16 in scratch
//
// Blocks are persistent. Two warpgroups hold a tile of 128 cached rows in their registers, as the left operands of
// wgmma, and multiply it by one head's matrices after another, which one thread streams in by TMA.
//
// Shape: that of mla_expand.cuh; kStages, each of which holds 64 latent channels of one matrix.
#include "mla_expand.cuh"

template <class Shape>
struct MlaExpand {
  using Cache = KVCache<Shape>;
  using Pass = ExpandedPass<Shape>;
  using Rows = uint4[Shape::kLatentDim / 16];
  static constexpr int kLatentDim = Shape::kLatentDim, kStages = Shape::kStages, kConsumerWarps = kExpandedKeys / 16;
  static constexpr int kStageBytes = kExpandedDim * kPanelRowBytes;

  static_assert(kLatentDim % kPanelK == 0, "a stage is a panel deep");

  // Calls f(tile, firstHead, endHead) for this block's share. All blocks work on one group of heads at a time, whose
  // matrices then stay in the L2 cache.
  template <class F>
  static DEVICE void forEachShare(const Pass& p, F f) {
    constexpr int kGroupHeads = 32;
#pragma unroll 1
    for (int group = 0; group < p.heads(); group += kGroupHeads) {
      const int heads = min(kGroupHeads, p.heads() - group), units = p.plan.tiles * heads;
      const int share = ceilDiv(units, gridDim.x), end = min(units, (blockIdx.x + 1) * share);
#pragma unroll 1
      for (int unit = blockIdx.x * share; unit < end;) {
        const int head = unit % heads, count = min(heads - head, end - unit);
        f(unit / heads, group + head, group + head + count);
        unit += count;
      }
    }
  }

  static DEVICE void fetchMatrices(const Pass& p, const TensorMap& keyUp, const TensorMap& valueUp, Stage* stages) {
    Ring<kStages> ring;
    forEachShare(p, [&](int, int firstHead, int endHead) {
#pragma unroll 1
      for (int head = p.firstHead() + firstHead; head < p.firstHead() + endHead; head++) {
#pragma unroll 1
        for (int k = 0; k < 2 * kLatentDim; k += kPanelK, ring.advance()) {
          const u32 to = alignedShared() + ring.slot * kStageBytes;
          MBarrier& full = stages[ring.slot].full;
          stages[ring.slot].empty.await(ring.lap ^ 1);
          full.arriveExpecting(kStageBytes);
          if (k < kLatentDim) {
            tmaLoad(to, keyUp, 0, head * kLatentDim + k, full);
            tmaLoad(to + kStageBytes / 2, keyUp, kPanelK, head * kLatentDim + k, full);
          } else {
            tmaLoad(to, valueUp, k - kLatentDim, head * kExpandedDim, full);
          }
        }
      }
    });
  }

  // Stores this lane's vector of a panel's row, where a row of the scratch and one of a warp are equal modulo 8.
  static DEVICE void storeVec(bf16* row, int vec, uint4 x) { reinterpret_cast<uint4*>(row)[vec ^ laneId() / 4] = x; }

  // Loads a warp's page of a tile. Its RoPE keys go straight to the scratch, if they are wanted there.
  static DEVICE void loadRows(const Pass& p, int tile, int warp, bool copyRope, Rows& rows) {
    const Mla<Shape>& a = p.a;
    const Expansion& plan = p.plan;
    const int index = findOwner(tile, 0, plan.end - plan.first, [&](int i) { return plan.firstTiles[i]; });
    const int s = plan.end - 1 - index, context = a.positions[a.starts[s + 1] - 1] + 1;
    const int firstKey = (tile - plan.firstTiles[index]) * kExpandedKeys + kPageSize * warp;
    const int page = firstKey < context ? a.blockTables[a.blockTableStarts[s] + firstKey / kPageSize] : 0;
    const int g = laneId() / 4, t = laneId() % 4;
    const auto* first = a.cache + (u64(page) * kPageSize + g) * Mla<Shape>::kWidth + 8 * t;
    const auto load = [&](int h, int channel) {
      return Cache::load(first + 8 * h * Mla<Shape>::kWidth + channel, firstKey + g + 8 * h < context);
    };
    if (copyRope) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int h = i / 2, vec = i % 2 * 4;
        storeVec(p.ropeRow(tile * kExpandedKeys + 16 * warp + g + 8 * h), vec + t, load(h, kLatentDim + 8 * vec));
      }
    }
#pragma unroll
    for (int step = 0; step < kLatentDim / 16; step++) rows[step] = load(step % 2, step / 2 * 32);
    const auto transposed = [](uint4 x) { return transposeInRow(x.x, x.y, x.z, x.w); };
#pragma unroll
    for (int step = 0; step < kLatentDim / 16; step += 2) {
      const uint4 upper = transposed(rows[step]), lower = transposed(rows[step + 1]);
      rows[step] = {upper.x, lower.x, upper.y, lower.y};
      rows[step + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
  }

  // Multiplies the rows by the next matrix in the ring. That of the keys has its rows along K.
  template <bool kValues>
  static DEVICE void multiply(const Rows& rows, Stage* stages, Ring<kStages>& ring, float (&c)[kExpandedDim / 2]) {
    int previous = 0;
    fenceRegisters(c);
#pragma unroll
    for (int panel = 0; panel < kLatentDim / kPanelK; panel++, ring.advance()) {
      const u64 b = wgmmaDescriptor(alignedShared() + ring.slot * kStageBytes, kValues ? 16 : kStageBytes / 2);
      stages[ring.slot].full.await(ring.lap);
      wgmmaFence();
#pragma unroll
      for (int step = 0; step < 4; step++) {
        if (kValues) wgmmaRegisters(c, rows[4 * panel + step], b + 2 * step, true);
        else wgmmaTransposed(c, rows[4 * panel + step], b + step * kPanelRowBytes);
      }
      wgmmaCommit();
      wgmmaWait<1>();
      if (panel > 0) stages[previous].release();
      previous = ring.slot;
    }
    wgmmaWait<0>();
    fenceRegisters(c);
    stages[previous].release();
  }

  template <bool kValues>
  static DEVICE void expand(const Pass& p, const Rows& rows, Stage* stages, Ring<kStages>& ring, int head, int row) {
    float c[kExpandedDim / 2] = {};
    multiply<kValues>(rows, stages, ring, c);
#pragma unroll
    for (int panel = 0; panel < 2; panel++) {
      bf16* first = p.headRow(head, 2 * kValues + panel, row);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int h = i / 2, vec = i % 2 * 4;
        const float* x = &c[4 * (8 * panel + vec) + 2 * h];
        const auto pair = [&](int j) { return packBF16(x[4 * j], x[4 * j + 1]); };
        storeVec(first + 8 * h * kPanelK, vec + laneId() % 4, transposeInRow(pair(0), pair(1), pair(2), pair(3)));
      }
    }
  }

  static DEVICE void expandTiles(const Pass& p, Stage* stages, int warp) {
    Ring<kStages> ring;
    forEachShare(p, [&](int tile, int firstHead, int endHead) {
      const int row = tile * kExpandedKeys + 16 * warp + laneId() / 4;
      Rows rows;
      loadRows(p, tile, warp, p.pass == 0 && firstHead == 0, rows);
#pragma unroll 1
      for (int head = firstHead; head < endHead; head++) {
        expand<false>(p, rows, stages, ring, head, row);
        expand<true>(p, rows, stages, ring, head, row);
      }
    });
  }

  static DEVICE void run(const Pass& p, const TensorMap& keyUp, const TensorMap& valueUp) {
    __shared__ Stage stages[kStages];
    if (p.heads() == 0) return pdlWait();
    if (threadIdx.x < kStages) {
      stages[threadIdx.x].init(1, kConsumerWarps);
      fenceAsyncProxy();
    }
    __syncthreads();
    const int warp = warpId();
    if (warp >= kConsumerWarps) {
      shrinkRegisters<40>();
      if (threadIdx.x == 32 * kConsumerWarps) fetchMatrices(p, keyUp, valueUp, stages);
    } else {
      growRegisters<232>();
      pdlWait();
      expandTiles(p, stages, warp);
    }
  }
};

// The boxes of both maps are a panel wide. Those of keyUp have 64 rows, and those of valueUp 128.
template <class Shape>
__global__ void __launch_bounds__(384, 1)
    mla_expand(const __grid_constant__ Mla<Shape> a, const Expansion* plan, int pass,
               const __grid_constant__ TensorMap keyUp, const __grid_constant__ TensorMap valueUp) {
  MlaExpand<Shape>::run({a, *plan, pass}, keyUp, valueUp);
}
