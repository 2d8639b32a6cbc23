#pragma once
#include "base.cuh"

// Takes pdlWait's place in a block that has no work. Only the grid's first block waits, which is enough to keep the
// next kernel from starting too early. The others give their places to blocks that have work, perhaps another rank's.
DEVICE void pdlLeave() {
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) pdlWait();
}
