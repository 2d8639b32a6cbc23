// ops.Return.
//
// Constants: kSources, kCapacity, kTopK, kHidden; kIndexed; kSum; kLoneSent.
#include "segments.cuh"

constexpr int kOctets = kHidden / 8;

KERNEL void __launch_bounds__(768, 1)
    give_back(const int* counts, const uint4* in, const int* choices, const float* weights,
              const __grid_constant__ Array<uint4*, kSources> outs) {
  followPrevious();
  forEachSegment<kOctets, kSources>(counts, [&](int source, Segment s) {
    const int mine = (source * kCapacity + s.row) * kTopK + laneId();
    const int choice = laneId() < kTopK ? choices[mine] : kNoExpert;
    const float weight = kSum && laneId() < kTopK ? weights[mine] : 0;
    const u32 chosen = __ballot_sync(kAllLanes, choice != kNoExpert);
    if (kLoneSent && __popc(chosen) == 1) return;
    const bool sum = kSum && __popc(chosen) > 1;
    const auto out = [&](int k, int i) { return outs.at[source] + u64(s.row * kTopK + k) * kOctets + s.unit(i); };

    Octet sums[kLaneUnits] = {};
    forEachLane(chosen, [&](int k) {
      const uint4* row = in + u64(__shfl_sync(kAllLanes, kIndexed ? choice : mine, k)) * kOctets;
      uint4 y[kLaneUnits];
#pragma unroll
      for (int i = 0; i < kLaneUnits; i++) y[i] = loadOnce(row + s.unit(i), s.unit(i) < kOctets);
#pragma unroll
      for (int i = 0; i < kLaneUnits; i++) {
        if (sum) sums[i].add(__shfl_sync(kAllLanes, weight, k), Octet::of(y[i]));
        else if (s.unit(i) < kOctets) *out(k, i) = y[i];
      }
    });
#pragma unroll
    for (int i = 0; i < kLaneUnits; i++) {
      if (sum && s.unit(i) < kOctets) sums[i].store(reinterpret_cast<bf16*>(out(__ffs(chosen) - 1, i)));
    }
  });
}
