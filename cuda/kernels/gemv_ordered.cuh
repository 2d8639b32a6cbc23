// The deterministic form of gemv.cuh, for BF16 on Hopper. It gives the bits of gemm_wgmma: one warp adds along all of a
// slab's K in order, 16 channels at a time, and mma.sync rounds such a step as wgmma does.
//
// That warp's registers would hold too few weights to keep the memory busy. So a second warp of the slab copies them to
// a ring in shared memory, which fills while the kernel before still runs. Any further warps only help with the input.
// The copies are by cp.async: TMA was no faster, and would need a proxy fence before it overwrites what ldmatrix reads.
//
// Shape: that of gemm.cuh; kSlabs; kStages and kPanels, the stages of a slab's ring and the panels in each.
#pragma once
#include "gemm.cuh"
#include "hopper.cuh"

// As copyAsync, for bytes that the L2 cache should evict first. The cache also fetches those beside them.
DEVICE void copyEvictFirst(u32 to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(wanted ? 16 : 0), "l"(evictFirst())
               : "memory");
}

// A step of gemv_formats.cuh whose weights lie in a panel, so it has only the input.
struct OrderedStep {
  static constexpr int kChannels = kPanelK;

  struct Input {
    alignas(16) u32 words[4][kChannels / 8];  // lane (g, t) wants word t of each vector

    DEVICE void store(int vec, uint4 x) {
      words[0][vec] = x.x, words[1][vec] = x.y, words[2][vec] = x.z, words[3][vec] = x.w;
    }
  };
};

// A warp's part in its slab.
template <class Shape>
class OrderedWarp {
  using Op = Gemm<Shape>;
  static constexpr int kK = Shape::kK, kSlabs = Shape::kSlabs, kStages = Shape::kStages, kPanels = Shape::kPanels;
  static constexpr int kPanelBytes = 16 * kPanelRowBytes, kStageK = kPanels * kPanelK, kSteps = ceilDiv(kK, kStageK);
  enum { kMultiplies, kCopies };

  struct Barriers {
    MBarrier full[kStages], empty[kStages];
  };

  const int ownSlab = slab(), role = u32(warpId()) / kSlabs, firstColumn;
  const bf16* const matrix;

  DEVICE Barriers& barriers() const {
    __shared__ Barriers ofSlabs[kSlabs];
    return ofSlabs[ownSlab];
  }

  DEVICE u32 stageAt(int slot) const {
    extern __shared__ __align__(kPanelRowBytes) char rings[];
    return sharedAddress(rings) + (ownSlab * kStages + slot) * kPanels * kPanelBytes;
  }

  // Eight lanes take a row. Past K it gives zeros.
  DEVICE void copy(int step) const {
    const int vec = laneId() % 8, channel = step * kStageK + 8 * vec;
#pragma unroll
    for (int firstRow = 0; firstRow < 16; firstRow += 4) {
      const int row = firstRow + laneId() / 8;
      const bf16* from = matrix + u32(Op::weightRow(firstColumn + row % 8, firstRow >= 8) * kK + channel);
      const u32 to = stageAt(step % kStages) + panelOffset(row, vec);
#pragma unroll
      for (int i = 0; i < kPanels; i++) {
        const bool inside = kK % kStageK == 0 || channel + i * kPanelK < kK;
        copyEvictFirst(to + i * kPanelBytes, inside ? from + i * kPanelK : matrix, inside);
      }
    }
    barriers().full[step % kStages].arriveAfterCopies();
  }

  DEVICE void copyRest() const {
#pragma unroll 1
    for (int step = kStages; step < kSteps; step++) {
      barriers().empty[step % kStages].await((step / kStages - 1) % 2);
      copy(step);
    }
    commitCopies();
    awaitCopies<0>();
  }

  // Every column of the mma gets the input row.
  static DEVICE void addPanel(float (&c)[4], u32 panel, const OrderedStep::Input& in) {
    const auto a = [&](int vec) { return loadMatrices(panel + panelOffset(laneId() % 16, vec + laneId() / 16)); };
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const uint4 b = reinterpret_cast<const uint4*>(in.words[laneId() % 4])[i];
      mma(c, a(4 * i), b.x, b.y);
      mma(c, a(4 * i + 2), b.z, b.w);
    }
  }

 public:
  // So the warps that multiply are neighbours, and have different schedulers.
  static DEVICE int slab() { return u32(warpId()) % kSlabs; }

  // Starts to load the weights. The whole block calls it.
  DEVICE OrderedWarp(const Op& p, int expert, int firstColumn)
      : firstColumn(firstColumn), matrix(p.weight + u64(expert) * Op::kWeightRows * kK) {
    static_assert(kStages <= kSteps && kStages <= 32);
    if (role == kCopies && laneId() < kStages) barriers().full[laneId()].init(32), barriers().empty[laneId()].init(1);
    __syncthreads();
    if (role != kCopies) return;
#pragma unroll 1
    for (int step = 0; step < kStages; step++) copy(step);
  }

  template <class Sums>
  DEVICE void multiply(const OrderedStep::Input* in, Sums& sums) const {
    if (role == kCopies) copyRest();
    if (role != kMultiplies) return;
    float c[4] = {};
    Ring<kStages> ring;
#pragma unroll 1
    for (int step = 0; step < kSteps; step++, ring.advance()) {
      barriers().full[ring.slot].await(ring.lap);
#pragma unroll
      for (int i = 0; i < kPanels; i++) {
        if (kK % kStageK == 0 || step * kStageK + i * kPanelK < kK)
          addPanel(c, stageAt(ring.slot) + i * kPanelBytes, in[step * kPanels + i]);
      }
      __syncwarp();
      if (kStages < kSteps && laneId() == 0) barriers().empty[ring.slot].arrive();
    }
    float* rows = sums.at[ownSlab][0];
    if (laneId() % 4 == 0) rows[laneId() / 4] = c[0], rows[8 + laneId() / 4] = c[2];
  }
};
