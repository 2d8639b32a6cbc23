// Makes a block's input of the residual streams, and the weights with which they will take its output (steps 3 and 4
// of ops.HyperConnection).
//
// In the first `mixingBlocks` blocks, a warp finds one token's gains and mixes. Each of the others adds up one token's
// streams, so none waits for Sinkhorn's long chain of divisions.
//
// Shape: that of streams.cuh; kThreads; kIterations; kNorm; kCast and kPortable, as in residual.cu.
#include "activation.cuh"
#include "fp8.cuh"
#include "streams.cuh"

template <class Shape>
struct Collapse {
  using Op = HyperConnection<Shape>;
  static constexpr int kStreams = Op::kStreams, kHidden = Op::kHidden, kLogits = Op::kLogits, kSums = Op::kSums;
  static constexpr int kThreads = Shape::kThreads, kVecs = ceilDiv(kHidden, 8 * kThreads);  // of each thread

  const Op& p;
  u64 row;

  // Lane i gets the token's i-th sum.
  DEVICE float sumSlices() const {
    const float* sums = p.sums + row * Op::kSlices * kSums + min(laneId(), kLogits);
    float sum = 0;
#pragma unroll
    for (int slice = 0; slice < Op::kSlices; slice++) sum += sums[slice * kSums];
    return sum;
  }

  // Turns that into the i-th logit, after step 3.
  DEVICE float logitOf(float sum) const {
    const int i = min(laneId(), kLogits - 1);
    const float factor = rsqrtf(__shfl_sync(kAllLanes, sum, kLogits) / Op::kWidth + p.normEps);
    return fmaf(sum * factor, p.scale[min(i / kStreams, 2)], p.bias[i]);
  }

  // Turns logits into mixes. Lane 4i + j has element (i, j), and the lanes outside the matrix have zeros.
  DEVICE float sinkhorn(float logit, bool inside) const {
    const auto divided = [&](float x, float sum) { return inside ? __fdividef(x, sum) : 0; };
    const float largest = reduceLanes<1, 4>(inside ? logit : -infinity(), Max());
    float x = inside ? expf(logit - largest) : 0;
    x = divided(x, reduceLanes<1, 4>(x, Sum())) + (inside ? p.eps : 0);
#pragma unroll 1
    for (int i = 0; i < Shape::kIterations; i++) {
      if (i > 0) x = divided(x, reduceLanes<1, 4>(x, Sum()) + p.eps);
      x = divided(x, reduceLanes<4, 16>(x, Sum()) + p.eps);
    }
    return x;
  }

  DEVICE void findMixes() const {
    const int lane = laneId(), element = lane / 4 * kStreams + lane % 4;
    const float sum = sumSlices();
    if (lane < kLogits) p.logits[row * kLogits + lane] = sum;
    if (kLogits == kStreams) return;
    const float logit = logitOf(sum);
    if (lane / kStreams == 1) p.gains[row * kStreams + lane - kStreams] = 2 * sigmoid(logit);
    const bool inside = lane / 4 < kStreams && lane % 4 < kStreams;
    const float mix = sinkhorn(__shfl_sync(kAllLanes, logit, inside ? 2 * kStreams + element : 0), inside);
    if (inside) p.mixes[row * kStreams * kStreams + element] = mix;
  }

  DEVICE void addStreams() const {
    const auto channel = [](int j) { return 8 * int(threadIdx.x + j * kThreads); };
    Vec8 streams[kVecs][kStreams] = {}, x[kVecs] = {};
#pragma unroll
    for (int j = 0; j < kVecs; j++) {
#pragma unroll
      for (int i = 0; i < kStreams; i++) {
        if (channel(j) < kHidden) streams[j][i] = Vec8::load(p.streams + (row * kStreams + i) * kHidden + channel(j));
      }
    }
    float share = 1.0f / kStreams, squares = 0;
    if constexpr (kLogits > 0) share = sigmoid(logitOf(sumSlices())) + p.eps;
#pragma unroll
    for (int j = 0; j < kVecs; j++) {
#pragma unroll
      for (int i = 0; i < kStreams; i++) x[j].add(__shfl_sync(kAllLanes, share, i), streams[j][i]);
      squares += x[j].squares();
      if (!Shape::kNorm && channel(j) < kHidden) x[j].store(static_cast<float*>(p.out) + row * kHidden + channel(j));
    }
    if (!Shape::kNorm) return;

    const float factor = rsqrtf(reduceBlock(squares, Sum()) / kHidden + p.normEps);
#pragma unroll
    for (int j = 0; j < kVecs; j++) {
      uint4 normed = {};
      if (channel(j) < kHidden) {
        const Vec8 weight = Vec8::load(p.norm + channel(j));
#pragma unroll
        for (int i = 0; i < 8; i++) x[j].at[i] = x[j].at[i] * factor * weight.at[i];
        x[j].store(reinterpret_cast<bf16*>(&normed));
        *reinterpret_cast<uint4*>(static_cast<bf16*>(p.out) + row * kHidden + channel(j)) = normed;
      }
      if constexpr (Shape::kCast) {
        storeFP8<Shape::kPortable, kHidden>(p.cast + row * kHidden, p.castScales + row * ceilDiv(kHidden, 128),
                                            channel(j), Vec8::of(normed));
      }
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1024 / Shape::kThreads)
    streams_collapse(const __grid_constant__ HyperConnection<Shape> p, int mixingBlocks) {
  const bool mixes = blockIdx.x < mixingBlocks;
  const int rows = *p.rows, row = mixes ? blockIdx.x * (Shape::kThreads / 32) + warpId() : blockIdx.x - mixingBlocks;
  pdlWait();
  if (row >= rows) return;
  const Collapse<Shape> token{p, u64(row)};
  if (mixes) token.findMixes();
  else token.addStreams();
}
