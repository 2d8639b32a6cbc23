// Compares each residual stream with its key (ops.NGramMatch). A block takes a row, and a warp a stream.
//
//   queries: [rows, kStreams, kHidden] bf16, keys: [tokens, kStreams, kHidden] bf16
//   -> the start of out: [rows, kOutWidth] f32
//
// Shape: kStreams, kHidden, kOutWidth.
#include "base.cuh"

template <class Shape>
__global__ void ngram_match(const int* rows, int first, int stride, const bf16* queries, const bf16* keys, float* out) {
  constexpr int kStreams = Shape::kStreams, kHidden = Shape::kHidden;
  const u64 row = blockIdx.x;
  const int stream = warpId();
  pdlWait();
  if (row >= *rows) return;
  queries += (row * kStreams + stream) * kHidden, keys += ((first + row * stride) * kStreams + stream) * kHidden;
  float x = 0;
  for (int k = 8 * laneId(); k < kHidden; k += 8 * 32) {
    const Vec8 query = Vec8::load(queries + k), key = Vec8::load(keys + k);
#pragma unroll
    for (int i = 0; i < 8; i++) x = fmaf(query.at[i], key.at[i], x);
  }
  x = reduceLanes(x, Sum()) / sqrtf(kHidden);
  const float root = sqrtf(fmaxf(fabsf(x), 1e-6f));
  if (laneId() == 0) out[row * Shape::kOutWidth + stream] = x > 0 ? root : x < 0 ? -root : x;
}
