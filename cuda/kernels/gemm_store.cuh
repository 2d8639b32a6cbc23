// The epilogue of a dense layer's large tiles on Hopper. A warp writes its results to shared memory, a box of 16 rows
// and 128 bytes at a time, and TMA takes them from there to `out`, or adds them to it, while the warp multiplies again.
#pragma once
#include "gemm.cuh"
#include "hopper_store.cuh"

constexpr int kOutBoxBytes = 16 * kPanelRowBytes;

// As storeSums, for a warp whose 16 rows are all live. It uses its kBoxes boxes at `boxes` in turn. Lane 0 must
// awaitStores before it exits.
template <int kBoxes, class Shape, int n>
DEVICE void storeSumsAsync(const Gemm<Shape>& p, const TensorMap& out, u32 boxes, const OutRows<Shape>& rows,
                           int firstRow, int firstColumn, const float (&c)[n]) {
  constexpr bool kGated = Gemm<Shape>::kGated, kBF16 = kGated || Shape::kMode == kStoreBF16;
  constexpr int kVecs = kGated ? n / 8 : n / 4, kUp = kGated ? n / 2 : 0, kBoxVecs = kBF16 ? 8 : 4;
  static_assert(kVecs % (kBoxes * kBoxVecs) == 0, "each tile begins with the first box");
  const int g = laneId() / 4, t = laneId() % 4;
  const auto values = [&](int j, int half) {
    const auto value = [&](int next) {
      const int i = 4 * j + 2 * half + next;
      return p.finish(rows.scales[half], p.biasOf(0, firstColumn + 8 * j + 2 * t + next), c[i], c[kUp + i]);
    };
    return float2{value(0), value(1)};
  };
  const auto pair = [&](int j, int half) {
    const float2 v = values(j, half);
    return packBF16(v.x, v.y);
  };
#pragma unroll
  for (int first = 0; first < kVecs; first += kBoxVecs) {
    const u32 box = boxes + first / kBoxVecs % kBoxes * kOutBoxBytes;
    if (laneId() == 0) awaitStoresRead<kBoxes - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if constexpr (kBF16) {
        const int j = first + 2 * i;
        storeMatrices(box + panelOffset(laneId() % 16, 2 * i + laneId() / 16),
                      {pair(j, 0), pair(j, 1), pair(j + 1, 0), pair(j + 1, 1)});
      } else {
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const u32 to = box + panelOffset(g + 8 * half, 2 * i + t / 2) + t % 2 * 8;
          sharedAt<float2>(to) = values(first + i, half);
        }
      }
    }
    fenceAsyncProxy();
    __syncwarp();
    if (laneId() == 0) tmaStore<Shape::kMode == kAccumulate>(out, firstColumn + 8 * first, firstRow, box);
  }
}
