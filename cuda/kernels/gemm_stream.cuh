// How the blocks of a GEMM of few rows share out its tiles. A rank among several may get many more tiles than it
// usually does, and a block for each would take longer to start and end than the work does. So the grid may have rows
// only for the usual number, and they take any others in turn.
//
// Shape: kRevisits, if there may be more tiles than the grid has rows.
#pragma once
#include "gemm.cuh"

template <class Shape, class Visit>
DEVICE void forEachGridRow(const Gemm<Shape>& p, Visit visit) {
  for (int y = blockIdx.y;; __syncthreads()) {
    visit(y);
    if (!Shape::kRevisits || (y += gridDim.y) >= p.rowTiles()) break;
  }
}
