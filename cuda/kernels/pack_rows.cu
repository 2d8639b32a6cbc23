// ops.Pack.
//
// Constants: kSources, kCapacity, kTopK; kRowBytes; kUnitBytes, the widest access that divides a row.
#include "segments.cuh"

constexpr int kUnits = kRowBytes / kUnitBytes;

struct alignas(kUnitBytes) Unit {
  u32 words[kUnitBytes / 4];
};

KERNEL void __launch_bounds__(1024, 1) pack_rows(const int* counts, const int* positions,
                                                 const __grid_constant__ Array<const Unit*, kSources> ins, Unit* out) {
  followPrevious();
  forEachSegment<kUnits, kSources>(counts, [&](int source, Segment s) {
    const int token = source * kCapacity + s.row;
    const int position = laneId() < kTopK ? positions[token * kTopK + laneId()] : kNoExpert;
    const u32 chosen = __ballot_sync(kAllLanes, position != kNoExpert);
    if (!chosen) return;
    Unit units[kLaneUnits];
#pragma unroll
    for (int i = 0; i < kLaneUnits; i++) units[i] = ins.at[source][u64(s.row) * kUnits + min(s.unit(i), kUnits - 1)];
    forEachLane(chosen, [&](int k) {
      Unit* row = out + u64(__shfl_sync(kAllLanes, position, k)) * kUnits;
#pragma unroll
      for (int i = 0; i < kLaneUnits; i++) {
        if (s.unit(i) < kUnits) row[s.unit(i)] = units[i];
      }
    });
  });
}
