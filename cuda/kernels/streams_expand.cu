// Takes a block's output into the residual streams, clears it, and projects the new streams while they are in registers
// (steps 1 and 2 of ops.HyperConnection).
//
// The grid is (slices of channels, blocks that take tiles of eight tokens by turns). A block keeps its slice of the
// weight in shared memory. A warp takes 32 channels of every stream, and the tokens are the N side of its mma: lane
// (g, t) has channels 4t to 4t + 3 and 16 + 4t to 16 + 4t + 3 of token g, so that each access covers whole sectors.
//
// Shape: that of streams.cuh; kMixed, or else the streams stay as they are.
#include "mma.cuh"
#include "streams.cuh"

template <class Shape>
struct Expand {
  using Op = HyperConnection<Shape>;
  static constexpr int kStreams = Op::kStreams, kHidden = Op::kHidden, kLogits = Op::kLogits, kWidth = Op::kWidth;
  static constexpr int kWarps = Shape::kSliceWarps, kThreads = 32 * kWarps, kTokens = 8;
  static constexpr int kEighths = ceilDiv(kLogits, 8);  // runs of eight rows of the weight

  const Op& p;
  int first = 32 * (blockIdx.x * kWarps + warpId()) + 4 * (laneId() % 4);

  DEVICE bool inside(int half) const { return kHidden % (32 * kWarps) == 0 || first + 16 * half < kHidden; }

  // A thread reads only the weights that it has put there itself.
  static DEVICE uint4& weights(int stream, int eighth) {
    extern __shared__ uint4 kept[];
    return kept[(stream * kEighths + eighth) * kThreads + threadIdx.x];
  }

  DEVICE void keepWeights() const {
#pragma unroll
    for (int i = 0; i < kStreams * kEighths; i++) {
      const int stream = i % kStreams, eighth = i / kStreams, row = 8 * eighth + laneId() / 4;
      const uint2* from = reinterpret_cast<const uint2*>(p.weight + row * kWidth + stream * kHidden + first);
      const auto load = [&](int half) { return row < kLogits && inside(half) ? from[4 * half] : uint2{}; };
      const uint2 low = load(0), high = load(1);
      weights(stream, eighth) = {low.x, low.y, high.x, high.y};
    }
  }

  DEVICE Vec8 load(const float* row, bool live) const {
    Vec8 x;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint4 v = loadOnce(row + first + 16 * half, live && inside(half));
      const u32 words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int i = 0; i < 4; i++) x.at[4 * half + i] = __uint_as_float(words[i]);
    }
    return x;
  }

  DEVICE void store(float* row, bool live, const Vec8& x) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float* v = x.at + 4 * half;
      if (live && inside(half)) *reinterpret_cast<float4*>(row + first + 16 * half) = {v[0], v[1], v[2], v[3]};
    }
  }

  // Takes this lane's token. It gives the warp's logits, [32, kTokens], and returns the lane's squares.
  DEVICE float run(u64 token, bool live, float (&logits)[2][4]) const {
    float* streams = p.streams + token * kWidth;
    Vec8 before[kStreams], output;
    float gains[kStreams], mixes[kStreams * kStreams];
#pragma unroll
    for (int i = 0; i < kStreams; i++) before[i] = load(streams + i * kHidden, live);
    if constexpr (Shape::kMixed) {
      output = load(p.in + token * kHidden, live);
#pragma unroll
      for (int i = 0; i < kStreams; i++) gains[i] = p.gains[token * kStreams + i];
#pragma unroll
      for (int i = 0; i < kStreams * kStreams; i++) mixes[i] = p.mixes[token * kStreams * kStreams + i];
      store(p.in + token * kHidden, live, {});
    }

    float squares = 0;
#pragma unroll
    for (int j = 0; j < kStreams; j++) {
      Vec8 x = before[j];
      if constexpr (Shape::kMixed) {
        x = {};
        x.add(gains[j], output);
#pragma unroll
        for (int i = 0; i < kStreams; i++) x.add(mixes[i * kStreams + j], before[i]);
        store(streams + j * kHidden, live, x);
      }
      squares += x.squares();
      uint4 rounded;
      x.store(reinterpret_cast<bf16*>(&rounded));
#pragma unroll
      for (int i = 0; i < kEighths; i += 2)
        mmaRows(logits[i / 2], weights(j, i), i + 1 < kEighths ? weights(j, i + 1) : uint4{}, rounded);
    }
    return squares;
  }
};

template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kSliceWarps, 2)
    streams_expand(const __grid_constant__ HyperConnection<Shape> p) {
  using Block = Expand<Shape>;
  constexpr int kWarps = Block::kWarps, kTokens = Block::kTokens, kLogits = Block::kLogits, kSums = Block::Op::kSums;
  static_assert(kTokens * kSums <= Block::kThreads, "a thread adds up one sum");

  __shared__ float sums[kWarps][kTokens][kSums];
  const Block block{p};
  const int rows = *p.rows, warp = warpId(), g = laneId() / 4, t = laneId() % 4;
  if (blockIdx.y * kTokens < rows) block.keepWeights();
  pdlWait();

#pragma unroll 1
  for (int first = blockIdx.y * kTokens; first < rows; first += gridDim.y * kTokens) {
    float logits[2][4] = {};
    const float squares = reduceLanes<1, 4>(block.run(min(first + g, rows - 1), first + g < rows, logits), Sum());
    if (kLogits == 0) continue;

    __syncthreads();  // the last tile's sums have been read
    if (t == 0) sums[warp][g][kLogits] = squares;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int logit = i / 2 * 8 + g;
      if (logit < kLogits) sums[warp][2 * t + i % 2][logit] = logits[i / 4][i % 4];
    }
    __syncthreads();
    const int token = threadIdx.x / kSums, which = threadIdx.x % kSums;
    if (token >= min(kTokens, rows - first)) continue;
    float sum = 0;
#pragma unroll
    for (int w = 0; w < kWarps; w++) sum += sums[w][token][which];
    p.sums[(u64(first + token) * Block::Op::kSlices + blockIdx.x) * kSums + which] = sum;
  }
}
