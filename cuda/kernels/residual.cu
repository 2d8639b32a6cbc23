// The weighted sum of a token's expert outputs (ops.Combine), RMSNorm (ops.Norm), or both in one pass over the residual
// stream:
//
//   stream[row] += scale * Σₖ weights[row, k] * in[row, k]        over the k whose id is not kNoExpert
//   out[row] = weight * stream[row] / sqrt(mean(stream[row]²) + eps)
//
// A block takes a row at a time and keeps it in registers, eight channels to a thread.
//
// Shape:
//   kHidden, kThreads
//   kSplits   the blocks that share a row
//   kTopK     the choices of a token, or 0 for no combine
//   kStore    the stream is BF16, and the sum replaces it; with kAddend, a row of `addend` is added
//   kEager    load the rows of absent experts too, which spares waiting for the ids
//   kFilled   the combine is a filled round's: an id is the row of `in`, and the stream's rows begin with `firstRow`
//   kNorm     do the norm; with kPick, of the stream's row pick[row]
//   kCast     also store the norm's rows cast to FP8, for the next GEMM; kPortable is as in fp8.cuh
//   and those of barrier.cuh, for a wait that comes first. Its first count is then the rows of the combine
#include "barrier.cuh"
#include "fp8.cuh"

template <class Shape>
struct Combine {
  static constexpr int kHidden = Shape::kHidden, kThreads = Shape::kThreads, kTopK = Shape::kTopK;
  static constexpr bool kEager = Shape::kEager;

  const bf16* in;        // [rows, kTopK, kHidden]
  const int* ids;        // [rows, kTopK]
  const float* weights;  // [rows, kTopK]
  const bf16* addend;    // [rows, kHidden]
  const int* firstRow;
  float scale;

  DEVICE void addTo(Vec8& x, int row, int channel) const {
    constexpr int kBatch = kThreads > 512 ? 4 : 8;
    Vec8 sum = {};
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
      for (int i = 0; i < kBatch; i++) {
        const int from = Shape::kFilled ? max(ids[choice(i)], 0) : choice(i);
        outputs[i] = loadOnce(in + u64(from) * kHidden + channel, kEager || chosen[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; i++) sum.add(chosen[i] ? weight[i] : 0, Vec8::of(chosen[i] ? outputs[i] : uint4{}));
    }
    x.add(scale, sum);
  }
};

struct Norm {
  const int* pick;
  const float* weight;  // [kHidden]
  bf16* out;            // [rows, kHidden]
  char* cast;           // [rows, kHidden]
  float* castScales;    // [rows, ceil(kHidden/128)]
  float eps;
};

// stream: [any, kHidden], f32 unless kStore
template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    residual(const int* rows, void* stream, Combine<Shape> combine, Norm norm,
             const __grid_constant__ Barrier<Shape> barrier) {
  constexpr int kHidden = Shape::kHidden, kThreads = Shape::kThreads, kTopK = Shape::kTopK;
  constexpr bool kStore = Shape::kStore, kAddend = Shape::kAddend, kNorm = Shape::kNorm, kPick = Shape::kPick;
  constexpr int kSplits = Shape::kSplits;
  static_assert(kSplits == 1 || !kNorm, "a norm needs its whole row");
  constexpr int kVecs = ceilDiv(kHidden, 8 * kThreads * kSplits);  // of each thread

  const int live = *rows;
  const auto channel = [](int j) {
    return 8 * int(threadIdx.x + (j * kSplits + (kSplits > 1 ? blockIdx.y : 0)) * kThreads);
  };
  Vec8 x[kVecs], weight[kVecs];
#pragma unroll
  for (int j = 0; j < kVecs; j++) {
    if (kNorm && channel(j) < kHidden) weight[j] = Vec8::load(norm.weight + channel(j));
  }
  int summed = live;
  if constexpr (Shape::kAwaits > 0) {
    barrier.runFirst();
    summed = barrier.count(0);
  }
  pdlWait();

  const int firstRow = Shape::kFilled ? *combine.firstRow : 0;
  for (int row = blockIdx.x; row < (kNorm ? max(live, summed) : summed); row += gridDim.x) {
    float squares = 0;
#pragma unroll
    for (int j = 0; j < kVecs; j++) {
      if (channel(j) >= kHidden) continue;
      const u64 at = u64(kPick ? norm.pick[row] : firstRow + row) * kHidden + channel(j);
      x[j] = !kStore   ? Vec8::load(static_cast<float*>(stream) + at)
             : kAddend ? Vec8::load(combine.addend + at)
                       : Vec8{};
      if constexpr (kTopK > 0) {
        if (Shape::kAwaits == 0 || row < summed) combine.addTo(x[j], row, channel(j));
        if (kStore) x[j].store(static_cast<bf16*>(stream) + at);
        else x[j].store(static_cast<float*>(stream) + at);
      }
      squares += x[j].squares();
    }
    if (!kNorm || (Shape::kAwaits > 0 && row >= live)) continue;

    const float scale = rsqrtf(reduceBlock(squares, Sum()) / kHidden + norm.eps);
#pragma unroll
    for (int j = 0; j < kVecs; j++) {
      uint4 normed = {};
      if (channel(j) < kHidden) {
        const auto pair = [&](int i) {
          return packBF16(x[j].at[i] * scale * weight[j].at[i], x[j].at[i + 1] * scale * weight[j].at[i + 1]);
        };
        normed = {pair(0), pair(2), pair(4), pair(6)};
        *reinterpret_cast<uint4*>(norm.out + u64(row) * kHidden + channel(j)) = normed;
      }
      if constexpr (Shape::kCast) {
        storeFP8<Shape::kPortable, kHidden>(norm.cast + u64(row) * kHidden,
                                            norm.castScales + u64(row) * ceilDiv(kHidden, 128), channel(j),
                                            Vec8::of(normed));
      }
    }
  }
}
