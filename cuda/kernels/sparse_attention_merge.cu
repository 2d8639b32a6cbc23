// Joins the parts into which sparse_attention has split the tokens' lists of keys. The blocks take the tokens' heads in
// turn, and a thread takes four channels.
//
// Shape: that of sparse_attention.cuh; kBatch, the parts that a thread loads at once.
#include "sparse_attention.cuh"

template <class Shape>
__global__ void __launch_bounds__(Shape::kValueDim / 4)
    sparse_attention_merge(const __grid_constant__ SparseAttention<Shape> a,
                           const typename SparseAttention<Shape>::Partial* partials) {
  const int rows = *a.tokens * Shape::kHeads;
#pragma unroll 1
  for (int row = blockIdx.x; row < rows; row += gridDim.x) {
    const int token = row / Shape::kHeads, head = row % Shape::kHeads;
    const auto split = a.splitOf(token);
    if (split.parts == 1) continue;
    pdlWait();
    storeVec4(a.attended(token, head) + 4 * threadIdx.x, split.template merge<Shape::kBatch>(partials, head));
  }
  pdlWait();
}
