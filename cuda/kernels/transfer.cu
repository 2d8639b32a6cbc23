// ops.Transfer. The copy engine is a few percent faster, but a graph cannot tell it which slots a step has picked.
//
// Constants: kSlots, of the output.
#include "base.cuh"

KERNEL void __launch_bounds__(128) transfer(const int* picks, const uint4* in, uint4* out, u64 slotUnits) {
  constexpr int kBatch = 4;  // loads that a thread has in flight
  followPrevious();
  for (int slot = 0; slot < kSlots; slot++) {
    if (picks[slot] == kNoExpert) continue;
    const uint4* from = in + picks[slot] * slotUnits;
    for (u64 first = blockIdx.x * 128 * kBatch + threadIdx.x; first < slotUnits; first += gridDim.x * 128 * kBatch) {
      uint4 units[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; i++) units[i] = loadOnce(from + first + 128 * i, first + 128 * i < slotUnits);
#pragma unroll
      for (int i = 0; i < kBatch; i++) {
        if (first + 128 * i < slotUnits) out[slot * slotUnits + first + 128 * i] = units[i];
      }
    }
  }
}
