// ops.Borrow. One block runs it, and each expert finds its own position in the line.
//
// Constants: those of places.cuh; kLoans and kSlots, the shape of the picks.
#include "places.cuh"

constexpr int kToHost = 1, kToFirstLoan = 2;

// As ops.Costs.
struct Costs {
  u64 copy, read, row;
};

KERNEL void __launch_bounds__(1024, 1)
    borrow(const int* live, const int* ids, const Place* places, Costs costs, int* picks, Place* out) {
  // It stays below 1 for an expert that is not the host's. The compiler reads four at a time, even past the last.
  __shared__ int rows[4 * ceilDiv(kIds, 4)];
  const int choices = *live * kTopK;
  for (int id = threadIdx.x; id < kIds; id += blockDim.x) rows[id] = places[id * kCopies].to == kToHost ? 0 : -choices;
  __syncthreads();
  followPrevious();

  for (int i = threadIdx.x; i < kLoans * kSlots; i += blockDim.x) picks[i] = kNoExpert;
  for (int i = threadIdx.x; i < choices; i += blockDim.x) {
    if (const u32 id = ids[i]; id < kIds) atomicAdd(rows + id, 1);
  }
  __syncthreads();

  for (int id = threadIdx.x; id < kIds; id += blockDim.x) {
    Place place = places[id * kCopies];
    if (const int mine = rows[id]; mine > 0) {
      int ahead = 0, rest = 0, restRows = 0;
#pragma unroll 8
      for (int other = 0; other < kIds; other++) {
        const int theirs = rows[other];
        if (theirs > mine || (theirs == mine && other < id)) ahead++;
        else if (theirs > 0) rest++, restRows += theirs;
      }
      if (ahead < kLoans * kSlots && (ahead + 1) * costs.copy < rest * costs.read + restRows * costs.row) {
        picks[ahead] = place.id;
        place = {kToFirstLoan + ahead / kSlots, ahead % kSlots};
      }
    }
    out[id] = {place.to, place.id, 1};
  }
}
