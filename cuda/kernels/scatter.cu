// ops.Scatter, with a block for each row. The row is read once, however many ranks want it.
//
// Constants: kRanks, kHidden, kTopK, kExperts.
#include "base.cuh"

KERNEL void scatter(const int* rows, const uint4* in, const u32* ids, const int2* places,
                    const __grid_constant__ Array<uint4*, kRanks> toRows,
                    const __grid_constant__ Array<int*, kRanks> toSlots) {
  constexpr int kOctets = kHidden / 8;
  const int row = blockIdx.x, lane = laneId(), live = *rows;
  followPrevious();
  if (row >= live) return;

  // Lane k of every warp looks choice k up.
  const u32 id = lane < kTopK ? ids[row * kTopK + lane] : u32(kNoExpert);
  const int2 place = id < kExperts ? places[id] : int2{-1, kNoExpert};
  const int rank = place.x, slot = place.y;
  for (int to = warpId(); to < kRanks; to += blockDim.x / 32) {
    if (lane < kTopK) toSlots.at[to][row * kTopK + lane] = rank == to ? slot : kNoExpert;
  }

  // The first choice on each rank stands for all of them.
  const bool first = __ffs(__match_any_sync(kAllLanes, rank)) - 1 == lane;
  const u32 senders = __ballot_sync(kAllLanes, first && rank >= 0);
  for (int base = 0; base < kOctets; base += blockDim.x) {
    const int octet = base + threadIdx.x;
    const uint4 value = loadOnce(in + u64(row) * kOctets + octet, octet < kOctets);
    for (u32 left = senders; left; left &= left - 1) {
      const int to = __shfl_sync(kAllLanes, rank, __ffs(left) - 1);
      if (octet < kOctets) toRows.at[to][u64(row) * kOctets + octet] = value;
    }
  }
}
