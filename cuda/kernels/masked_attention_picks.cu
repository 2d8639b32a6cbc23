// Turns picks into the masks of pick_masks.cuh. A block takes one list of one token.
//
// Shape: that of pick_masks.cuh; kTopK and kTail, as in sparse_attention.cuh; kMostWords, of a mask; kThreads.
#include "pick_masks.cuh"

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    masked_attention_picks(const __grid_constant__ Batch b, const int* picks, const PickMasks masks) {
  constexpr int kBlock = Shape::kBlock, kTopK = Shape::kTopK, kThreads = Shape::kThreads;
  __shared__ u32 words[Shape::kMostWords];
  const int token = blockIdx.x / Shape::kLists;
  pdlWait();
  if (token < *b.decodes || token >= *b.tokens || b.positions[token] >= masks.context) return;

  for (int i = threadIdx.x; i < masks.stride; i += kThreads) words[i] = 0;
  __syncthreads();
  const auto show = [&](int block) { atomicOr(&words[block / 32], 1u << block % 32); };
  const int seen = b.positions[token] + 1, candidates = Shape::kTail ? seen / kBlock : ceilDiv(seen, kBlock);
#pragma unroll 4
  for (int i = threadIdx.x; i < min(candidates, kTopK); i += kThreads) show(picks[u64(blockIdx.x) * kTopK + i]);
  if (threadIdx.x == 0 && candidates * kBlock < seen) show(candidates);
  __syncthreads();
  for (int i = threadIdx.x; i < masks.stride; i += kThreads) masks.words[blockIdx.x * masks.stride + i] = words[i];
}
