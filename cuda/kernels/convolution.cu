// The causal depthwise convolution, with SiLU, that comes before a recurrence (ops.Convolution).
//
//   in: [tokens, kInWidth] bf16, weight: [kTaps, kChannels] f32, bias: [kChannels] f32 -> out: [tokens, kChannels] bf16
//   histories: [sequence slots, (kTaps - 1) kDilation, kChannels] bf16, a sequence's last inputs, is read and replaced
//
// The grid is (runs, groups of channels). A thread takes eight channels over a run of one sequence's tokens. A run has
// as many tokens as a history or more, or is a whole sequence. So only a sequence's first run reads the history, and
// that one can write it too.
//
// Shape: kChannels, kInWidth, kTaps, kDilation; kBias; kThreads; kRun, the tokens of a run.
#include "activation.cuh"
#include "convolution.cuh"

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    convolution(const __grid_constant__ StateBatch d, const bf16* in, const float* weight, const float* bias,
                bf16* histories, bf16* out) {
  constexpr int kTaps = Shape::kTaps, kThreads = Shape::kThreads, kRun = Shape::kRun;
  constexpr int kChannels = Shape::kChannels, kInWidth = Shape::kInWidth;
  constexpr int kDilation = Shape::kDilation, kPast = (kTaps - 1) * kDilation;

  const auto firstBlock = [&](int s) { return kRun == 1 ? s : d.starts[s] / kRun + s; };
  const int s = findOwner(blockIdx.x, 0, *d.decodes + *d.chunks, firstBlock);
  const int channel = 8 * (blockIdx.y * kThreads + threadIdx.x);
  if (s < 0) return pdlWait();
  const int start = d.starts[s], end = d.starts[s + 1], first = start + (blockIdx.x - firstBlock(s)) * kRun;
  const bool idle = first >= end || channel >= kChannels;
  const ConvolutionInputs<kChannels, kInWidth, kPast> inputs(d, s, in, histories);
  Vec8 weights[kTaps];
#pragma unroll
  for (int i = 0; i < kTaps; i++) weights[i] = Vec8::load(weight + i * kChannels + (idle ? 0 : channel));
  const Vec8 addend = Shape::kBias && !idle ? Vec8::load(bias + channel) : Vec8{};
  pdlWait();
  if (idle) return;

  uint4 x[kPast + kRun];
#pragma unroll
  for (int i = 0; i < kPast + kRun; i++) x[i] = inputs.at(first - kPast + i, channel);
  if (first == start) d.forEachStore(s, [&](int slot, int before) { inputs.storeHistory(slot, before, channel); });

#pragma unroll
  for (int i = 0; i < kRun; i++) {
    if (first + i >= end) break;
    Vec8 sum = addend;
#pragma unroll
    for (int tap = 0; tap < kTaps; tap++) {
      const Vec8 term = Vec8::of(x[i + tap * kDilation]);
#pragma unroll
      for (int c = 0; c < 8; c++) sum.at[c] = fmaf(weights[tap].at[c], term.at[c], sum.at[c]);
    }
#pragma unroll
    for (int c = 0; c < 8; c++) sum.at[c] = gateBy(sum.at[c], sum.at[c]);
    sum.store(out + u64(first + i) * kChannels + channel);
  }
}
