// Finds the most rounds that any sender needs, and leaves only the rows in their counts (ops.AgreeRounds). One warp
// runs it.
//
//   counts: [kCounts] -> the same, and optionally passed: [kCounts] and most: [1]
#include "rounds.cuh"
#include "segments.cuh"

template <class Shape>
__global__ void exchange_rounds_agree(int* counts, int* passed, int* most) {
  pdlWait();
  const int rounds = roundsIn(largestCount<Shape::kCounts>(counts));
  for (int i = laneId(); i < Shape::kCounts; i += 32) {
    counts[i] = rowsIn(counts[i]);
    if (passed) passed[i] = withRounds(counts[i], rounds);
  }
  if (most && laneId() == 0) *most = rounds;
}
