// ops.Layout. One block runs it, with a warp for each row in turn.
//
// Constants: those of places.cuh; kRanks; kDomains.
#include "places.cuh"

KERNEL void __launch_bounds__(1024, 1) layout(const int* rows, const int* ids, int rank, const Place* places,
                                              const int* domains, int* perExpert, int* perRank, int* perDomain) {
  followPrevious();
  const auto clear = [](int* counts, int n) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) counts[i] = 0;
  };
  clear(perExpert, kIds), clear(perRank, kRanks), clear(perDomain, kDomains);
  __syncthreads();

  const auto countOnce = [](int* counts, int i) {
    if (firstWith(i) && i >= 0) atomicAdd(counts + i, 1);
  };
  for (int row = warpId(), live = *rows; row < live; row += blockDim.x / 32) {
    const Choice choice(ids, row, places, rank + row);
    countOnce(perExpert, choice.goes() ? choice.id : -1);
    countOnce(perRank, choice.place.to);
    countOnce(perDomain, choice.goes() ? domains[choice.place.to] : -1);
  }
}
