// ops.Combine, ops.Norm, or one and then the other in a single pass over the residual stream. A block takes a row at a
// time.
//
// Constants: kHidden; kThreads; kTopK, or 0 for no combine; kStore and kAddend, for a BF16 result; kEager, to read the
// rows of absent experts too, which spares waiting for the ids; kNorm; kPick.
#include "base.cuh"

constexpr int kOctets = ceilDiv(kHidden, 8 * kThreads);  // of each thread

struct Combine {
  const bf16* in;        // [rows, kTopK, kHidden]
  const int* ids;        // [rows, kTopK]
  const float* weights;  // [rows, kTopK]
  const bf16* addend;    // [rows, kHidden]
  float scale;

  DEVICE void addTo(Octet& x, int row, int channel) const {
    constexpr int kBatch = kThreads > 512 ? 4 : 8;
    Octet sum = {};
#pragma unroll 1
    for (int first = 0; first < kTopK; first += kBatch) {
      bool chosen[kBatch];
      float weight[kBatch];
      uint4 outputs[kBatch];
      const auto choice = [&](int i) { return row * kTopK + min(first + i, kTopK - 1); };
#pragma unroll
      for (int i = 0; i < kBatch; i++) {
        chosen[i] = (ids[choice(i)] != kNoExpert) & (first + i < kTopK);
        weight[i] = weights[choice(i)];
      }
#pragma unroll
      for (int i = 0; i < kBatch; i++)
        outputs[i] = loadOnce(in + u64(choice(i)) * kHidden + channel, kEager || chosen[i]);
#pragma unroll
      for (int i = 0; i < kBatch; i++) sum.add(chosen[i] ? weight[i] : 0, Octet::of(chosen[i] ? outputs[i] : uint4{}));
    }
    x.add(scale, sum);
  }
};

struct Norm {
  const int* pick;
  const float* weight;  // [kHidden]
  bf16* out;            // [rows, kHidden]
  float eps;
};

// stream: [any, kHidden], f32 unless kStore
KERNEL void __launch_bounds__(kThreads, 1) residual(const int* rows, void* stream, Combine combine, Norm norm) {
  const int live = *rows;
  const auto channel = [](int j) { return 8 * int(threadIdx.x + j * kThreads); };
  Octet x[kOctets], weight[kOctets];
#pragma unroll
  for (int j = 0; j < kOctets; j++) {
    if (kNorm && channel(j) < kHidden) weight[j] = Octet::load(norm.weight + channel(j));
  }
  followPrevious();

  for (int row = blockIdx.x; row < live; row += gridDim.x) {
    float squares = 0;
#pragma unroll
    for (int j = 0; j < kOctets; j++) {
      if (channel(j) >= kHidden) continue;
      const u64 at = u64(kPick ? norm.pick[row] : row) * kHidden + channel(j);
      x[j] = !kStore   ? Octet::load(static_cast<float*>(stream) + at)
             : kAddend ? Octet::load(combine.addend + at)
                       : Octet{};
      if constexpr (kTopK > 0) {
        combine.addTo(x[j], row, channel(j));
        if (kStore) x[j].store(static_cast<bf16*>(stream) + at);
        else x[j].store(static_cast<float*>(stream) + at);
      }
      squares += x[j].squares();
    }
    if (!kNorm) continue;

    const float scale = rsqrtf(reduceBlock(squares, Sum()) / kHidden + norm.eps);
#pragma unroll
    for (int j = 0; j < kOctets; j++) {
      if (channel(j) >= kHidden) continue;
#pragma unroll
      for (int i = 0; i < 8; i++) x[j].at[i] = x[j].at[i] * scale * weight[j].at[i];
      x[j].store(norm.out + u64(row) * kHidden + channel(j));
    }
  }
}
