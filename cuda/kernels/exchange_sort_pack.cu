// The wait for a dispatch, exchange_sort and exchange_pack in one launch, for up to 32 tokens from all sources.
//
//   slots: [kSources, kCapacity, kTopK], and each source's rows -> what those two kernels give
//
// A warp takes one segment of one token. Every block waits for the flags itself, and gives each slot a bit for every
// token that chose it, so no block waits for another.
//
// Shape: that of barrier.cuh, for a wait whose counts are the sources'; and
//   kSources, kCapacity, kTopK, kSlots
//   kRows                   the most tokens of a source
//   kRowBytes, kUnitBytes   a row's size; the widest access that divides it
//   kScales                 of a row
#include "barrier.cuh"
#include "inbox.cuh"
#include "segments.cuh"

struct SortPack {
  const int* slots;
  int *sizes, *starts, *positions, *origins;
  void* rows;
  float* scales;
  int alignment;

  DEVICE int room(u32 choosers) const { return ceilDiv(__popc(choosers), alignment) * alignment; }

  // The whole warp calls these two.
  DEVICE int startOf(int slot, const u32* choosers) const {
    int rows = 0;
    for (int i = laneId(); i < slot; i += 32) rows += room(choosers[i]);
    return __reduce_add_sync(kAllLanes, rows);
  }

  DEVICE void describe(int slotCount, const u32* choosers) const {
    for (int first = 0, before = 0; first <= slotCount; first += 32) {
      const int slot = first + laneId();
      const u32 own = slot < slotCount ? choosers[slot] : 0;
      const int end = before + scanLanes(room(own));
      if (slot < slotCount) sizes[slot] = __popc(own);
      if (slot <= slotCount) starts[slot] = end - room(own);
      before = __shfl_sync(kAllLanes, end, 31);
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(1024, 1)
    exchange_sort_pack(const __grid_constant__ SortPack op, const __grid_constant__ Array<Inbox, Shape::kSources> ins,
                       const __grid_constant__ Barrier<Shape> barrier) {
  constexpr int kRows = Shape::kRows, kTokens = Shape::kSources * kRows, kTopK = Shape::kTopK, kSlots = Shape::kSlots;
  constexpr int kUnits = Shape::kRowBytes / Shape::kUnitBytes, kScales = Shape::kScales;
  constexpr int kSegments = ceilDiv(kUnits, kSegmentUnits);
  static_assert(kTokens <= 32, "a token has a bit");
  using Unit = Bytes<Shape::kUnitBytes>;

  __shared__ u32 choosers[kSlots];
  for (int slot = threadIdx.x; slot < kSlots; slot += blockDim.x) choosers[slot] = 0;
  const int warp = blockIdx.x * (blockDim.x / 32) + warpId(), token = warp / kSegments;
  barrier.runFirst();
  pdlWait();

  const auto live = [&](int token) { return token < kTokens && token % kRows < barrier.count(token / kRows); };
  const auto indexOf = [](int token) { return token / kRows * Shape::kCapacity + token % kRows; };
  const auto slotOf = [&](int token, int k) {
    return live(token) && k < kTopK ? op.slots[indexOf(token) * kTopK + k] : kNoExpert;
  };

  // The row is loaded before its choices are known, which spares a trip to memory.
  const Segment s{token % kRows, warp % kSegments * kSegmentUnits + laneId()};
  const Inbox& in = ins.at[min(token, kTokens - 1) / kRows];
  const int slot = slotOf(token, laneId());
  Unit units[kLaneUnits];
#pragma unroll
  for (int i = 0; i < kLaneUnits; i++) {
    if (live(token)) units[i] = static_cast<const Unit*>(in.rows)[s.row * kUnits + min(s.unit(i), kUnits - 1)];
  }
  for (int i = threadIdx.x; i < kTokens * kTopK; i += blockDim.x) {
    if (const int chosen = slotOf(i / kTopK, i % kTopK); chosen != kNoExpert)
      atomicOr(&choosers[chosen], 1u << i / kTopK);
  }
  __syncthreads();

  int ownPosition = kNoExpert;
  forEachLane(__ballot_sync(kAllLanes, slot != kNoExpert), [&](int k) {
    const int chosen = __shfl_sync(kAllLanes, slot, k);
    const u64 position = op.startOf(chosen, choosers) + __popc(choosers[chosen] & ((1u << token) - 1));
    if (laneId() == k) ownPosition = position;
#pragma unroll
    for (int i = 0; i < kLaneUnits; i++) {
      if (s.unit(i) < kUnits) static_cast<Unit*>(op.rows)[position * kUnits + s.unit(i)] = units[i];
    }
    for (int i = laneId(); s.leads() && i < kScales; i += 32) {
      op.scales[position * kScales + i] = in.scales[s.row * kScales + i];
    }
  });
  if (s.leads() && live(token) && laneId() < kTopK) {
    op.positions[indexOf(token) * kTopK + laneId()] = ownPosition;
    if (ownPosition != kNoExpert) op.origins[ownPosition] = indexOf(token);
  }
  if (warp == 0) op.describe(kSlots, choosers);
}
