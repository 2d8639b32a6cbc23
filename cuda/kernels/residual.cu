// ops.Combine, ops.Norm, or one and then the other in a single pass over the residual stream. A block takes a row.
//
// Constants: kHidden; kThreads; kTopK, or 0 for no combine; kNorm; kPick.
#include "base.cuh"

constexpr int kOctets = ceilDiv(kHidden, 8 * kThreads); // of each thread

struct Combine {
  const bf16* in;       // [rows, kTopK, kHidden]
  const int* ids;       // [rows, kTopK]
  const float* weights; // [rows, kTopK]
  float scale;

  // All loads go out before the ids are known; the rows of absent experts are read, and dropped.
  DEVICE void addTo(Octet& x, int row, int k) const {
    Octet sum = {};
#pragma unroll 8
    for (int choice = row * kTopK; choice < (row + 1) * kTopK; choice++) {
      const Octet y = Octet::load(in + u64(choice) * kHidden + k);
      const float weight = weights[choice];
      const bool chosen = ids[choice] != kNoExpert;
#pragma unroll
      for (int i = 0; i < 8; i++) sum.at[i] = chosen ? fmaf(weight, y.at[i], sum.at[i]) : sum.at[i];
    }
#pragma unroll
    for (int i = 0; i < 8; i++) x.at[i] = fmaf(scale, sum.at[i], x.at[i]);
  }
};

struct Norm {
  const int* pick;
  const float* weight; // [kHidden]
  bf16* out;           // [rows, kHidden]
  float eps;
};

KERNEL void __launch_bounds__(kThreads) residual(const int* rows, float* stream, Combine combine, Norm norm) {
  const int row = blockIdx.x;
  if (row >= *rows) return followPrevious();
  const auto channel = [](int j) { return 8 * int(threadIdx.x + j * kThreads); };
  Octet x[kOctets], weight[kOctets];
#pragma unroll
  for (int j = 0; j < kOctets; j++) {
    if (kNorm && channel(j) < kHidden) weight[j] = Octet::load(norm.weight + channel(j));
  }
  followPrevious();

  stream += u64(kPick ? norm.pick[row] : row) * kHidden;
  float squares = 0;
#pragma unroll
  for (int j = 0; j < kOctets; j++) {
    if (channel(j) >= kHidden) continue;
    x[j] = Octet::load(stream + channel(j));
    if (kTopK > 0) {
      combine.addTo(x[j], row, channel(j));
      x[j].store(stream + channel(j));
    }
    squares += x[j].squares();
  }
  if (!kNorm) return;

  const float scale = rsqrtf(reduceBlock(squares, Sum()) / kHidden + norm.eps);
#pragma unroll
  for (int j = 0; j < kOctets; j++) {
    if (channel(j) >= kHidden) continue;
#pragma unroll
    for (int i = 0; i < 8; i++) x[j].at[i] = x[j].at[i] * scale * weight[j].at[i];
    x[j].store(norm.out + u64(row) * kHidden + channel(j));
  }
}
