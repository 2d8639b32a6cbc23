// Prepares heads for an indexer or for sparse attention (ops.NormRoPE). kLanes lanes take one head of one token.
//
//   in: [tokens, kInWidth] bf16 -> a cache, [pages, kPageSize, kHeads, kDim]; or groups, [kHeads / kGroupHeads,
//   capacity, kGroupHeads, kDim] bf16; or where it was
//
// Shape: that of norm_rope.cuh and kv_cache.cuh; kInWidth; kCached; kGroupHeads, or 0 for no groups; kThreads.
#include "kv_cache.cuh"
#include "norm_rope.cuh"

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    norm_rope(const __grid_constant__ Batch batch, const __grid_constant__ NormRope<Shape> steps, bf16* in, void* out,
              int capacity) {
  using Cache = KVCache<Shape>;
  using Steps = NormRope<Shape>;
  constexpr int kHeads = Shape::kHeads, kDim = Shape::kDim, kGroupHeads = Shape::kGroupHeads;
  constexpr int kBlockHeads = Shape::kThreads / Shape::kLanes;
  constexpr bool kKeepsOthers = Steps::kOnlyRotates && !Shape::kCached && kGroupHeads == 0;

  __shared__ float4 spare[kBlockHeads][kDim / 4];
  const int own = threadIdx.x / Shape::kLanes, index = blockIdx.x * kBlockHeads + own;
  const int token = index / kHeads, head = index % kHeads, tokens = *batch.tokens;
  pdlWait();
  if (blockIdx.x * kBlockHeads >= tokens * kHeads) return;

  const auto wanted = [&](int j) {
    return token < tokens && (kKeepsOthers ? Steps::rotates(j) : Steps::channel(j) < kDim);
  };
  bf16* given = in + u64(token) * Shape::kInWidth + head * kDim;
  const int position = batch.positions[min(token, tokens - 1)];
  const int slot = Shape::kCached ? batch.slotMapping[min(token, tokens - 1)] : 0;
  Vec8 x[Steps::kVecs];
#pragma unroll
  for (int j = 0; j < Steps::kVecs; j++) x[j] = Vec8::of(loadOnce(given + Steps::channel(j), wanted(j)));
  steps.apply(x, position, reinterpret_cast<float*>(spare[own]));
#pragma unroll
  for (int j = 0; j < Steps::kVecs; j++) {
    if (!wanted(j)) continue;
    const int channel = Steps::channel(j);
    if constexpr (Shape::kCached) {
      Cache::store(static_cast<typename Cache::Cached*>(out) + (u64(slot) * kHeads + head) * kDim + channel, x[j]);
    } else if constexpr (kGroupHeads > 0) {
      const u64 row = (u64(head / kGroupHeads) * capacity + token) * kGroupHeads + head % kGroupHeads;
      x[j].store(static_cast<bf16*>(out) + row * kDim + channel);
    } else {
      x[j].store(given + channel);
    }
  }
}
