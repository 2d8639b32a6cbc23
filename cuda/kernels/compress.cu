// DeepSeek-V4's compressor (ops.Compress). A block takes a token, and has work only if that ends a group. A thread
// pools one channel with an online softmax, and then the first warp finishes the entry.
//
//   recent: [pages, kPageSize, 2, kSeries, kDim] bf16, bias: [kRatio, kSeries, kDim] f32 -> out: entries of kDim
//
// Shape: that of norm_rope.cuh and kv_cache.cuh; kRatio; kSeries; kGated, or else recent has values only; kThreads,
// which is kDim in whole warps.
#include "entries.cuh"
#include "norm_rope.cuh"

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    compress(const __grid_constant__ Batch batch, const __grid_constant__ Batch windowBatch,
             const __grid_constant__ NormRope<Shape> steps, const bf16* recent, const float* bias,
             typename KVCache<Shape>::Cached* out) {
  constexpr int kDim = Shape::kDim, kRatio = Shape::kRatio, kSeries = Shape::kSeries;

  __shared__ float4 memory[kDim / 4];
  float* entry = reinterpret_cast<float*>(memory);
  const int token = blockIdx.x, channel = threadIdx.x;
  pdlWait();
  if (token >= *batch.tokens) return;
  const int end = batch.positions[token] + 1, first = end - kSeries * kRatio;
  if (end % kRatio != 0) return;

  out += entryRow<kRatio>(blockTableOf(batch, token), end / kRatio - 1) * kDim;
  if (channel < kDim) {
    constexpr int kPooled = kSeries * kRatio, kBatch = kPooled % 16 == 0 ? 16 : kPooled;  // positions in flight
    const int* table = blockTableOf(windowBatch, token);
    float largest = -infinity(), total = 0, sum = 0;
#pragma unroll 1
    for (int done = 0; done < kPooled; done += kBatch) {
      float values[kBatch], gates[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; i++) {
        const int position = max(first + done + i, 0), column = (done + i) / kRatio * kDim + channel;
        const bf16* row = recent + entryRow<1>(table, position) * ((Shape::kGated ? 2 : 1) * kSeries * kDim);
        values[i] = unpackBF16(u32(row[column])).x;
        if (Shape::kGated) {
          gates[i] =
              unpackBF16(u32(row[kSeries * kDim + column])).x + bias[(done + i) % kRatio * kSeries * kDim + column];
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; i++) {
        const float top = fmaxf(largest, gates[i]), keep = expf(largest - top), weight = expf(gates[i] - top);
        if (first + done + i >= 0)
          largest = top, total = fmaf(total, keep, weight), sum = fmaf(sum, keep, weight * values[i]);
      }
    }
    entry[channel] = sum / total;
  }
  __syncthreads();
  if (warpId() > 0) return;

  using Steps = NormRope<Shape>;
  Vec8 x[Steps::kVecs];
#pragma unroll
  for (int j = 0; j < Steps::kVecs; j++) x[j] = Vec8::load(entry + min(Steps::channel(j), kDim - 8));
  __syncwarp();
  steps.apply(x, end - kRatio, entry);
#pragma unroll
  for (int j = 0; j < Steps::kVecs; j++) {
    if (laneId() < Steps::kLanes && Steps::channel(j) < kDim) KVCache<Shape>::store(out + Steps::channel(j), x[j]);
  }
}
