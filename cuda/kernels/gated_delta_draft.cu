// The gated delta rule (Gated DeltaNet, ops.GatedDeltaRule) in a step with drafts, from its convolution to its norm.
// Verifying gives the results and stores no state. The replay takes the accepted tokens into the states, of many
// layers at once, and gives no results. Neither writes a history, which is left to gated_delta_draft_history.
//
//   in: [tokens, kInWidth] bf16, state: [sequence slots, kValueHeads, kKeyDim, kValueDim] f32
//   -> out: [tokens, kValueHeads, kValueDim] bf16, or state
//
// The grid is (layers x value heads, sequences). A block holds a head's state in registers, as in gated_delta_decode.
// It convolves and normalises all tokens first, so that only the sums over the state go token after token.
//
// Shape: that of gated_delta.cuh; kLayers; kReplay; kMostTokens, of a sequence.
#include "gated_delta_rows.cuh"

template <class Shape>
struct GatedDeltaDraft {
  using Op = GatedDelta<Shape>;
  static constexpr int kKeyDim = Shape::kKeyDim, kValueDim = Shape::kValueDim, kTaps = Shape::kTaps;
  static constexpr int kMostTokens = Shape::kMostTokens, kWarps = kKeyDim / 16, kThreads = 32 * kWarps;
  static constexpr bool kReplay = Shape::kReplay;

  // A head's channels lie in this order, so that a replay can leave out the queries.
  static constexpr int kValue = 0, kKey = kValueDim, kQuery = kKey + kKeyDim;
  static constexpr int kWidth = kReplay ? kQuery : kQuery + kKeyDim;

  // The convolution of two neighbouring channels.
  class Pair {
    int place, channel;
    float2 weights[kTaps];
    u32 inputs[kTaps - 1 + kMostTokens];

   public:
    DEVICE void begin(const Op& d, int s, int head, int pair, bool resumes) {
      const int keyHead = head / (Shape::kValueHeads / Shape::kKeyHeads);
      place = 2 * pair;
      if (place >= kWidth) return;
      if (place < kKey) channel = Op::kFirstValue + head * kValueDim + place;
      else if (place < kQuery) channel = Op::kFirstKey + keyHead * kKeyDim + place - kKey;
      else channel = keyHead * kKeyDim + place - kQuery;
#pragma unroll
      for (int i = 0; i < kTaps; i++) {
        weights[i] = *reinterpret_cast<const float2*>(d.conv + i * Op::kChannels + channel);
        if (i < kTaps - 1) inputs[i] = resumes ? *reinterpret_cast<const u32*>(d.historyOf(s, i) + channel) : 0;
      }
    }

    DEVICE void convolve(const Op& d, int start, int tokens, float (&to)[kMostTokens][kWidth]) {
      if (place >= kWidth) return;
      const bf16* in = d.in + u64(start) * Op::kInWidth + channel;
#pragma unroll
      for (int t = 0; t < kMostTokens; t++) {
        inputs[kTaps - 1 + t] = t < tokens ? *reinterpret_cast<const u32*>(in + t * Op::kInWidth) : 0;
      }
#pragma unroll
      for (int t = 0; t < kMostTokens; t++) {
        if (t >= tokens) break;
        float2 sum = {};
#pragma unroll
        for (int i = 0; i < kTaps; i++) {
          const float2 x = unpackBF16(inputs[t + i]);
          sum = {fmaf(weights[i].x, x.x, sum.x), fmaf(weights[i].y, x.y, sum.y)};
        }
        *reinterpret_cast<float2*>(&to[t][place]) = unpackBF16(packBF16(gateBy(sum.x, sum.x), gateBy(sum.y, sum.y)));
      }
    }
  };

  // Normalises a token's query and key in place. The whole warp calls it.
  static DEVICE Update prepare(float* x, const Decay& decay, float2 rates) {
    const bool active = 4 * laneId() < kKeyDim;
    float4 *key = reinterpret_cast<float4*>(x + kKey) + laneId(), *query = key + kKeyDim / 4;
    float4 k = active ? *key : float4{};
    k = scaleVec4(keyFactor(reduceLanes(dot(k, k), Sum())), k);
    if (active) *key = k;
    if (kReplay) return decay.update(rates, 0);
    float4 q = active ? *query : float4{};
    q = scaleVec4(queryFactor<Shape>(reduceLanes(dot(q, q), Sum())), q);
    if (active) *query = q;
    return decay.update(rates, reduceLanes(dot(k, q), Sum()));
  }

  static DEVICE void run(const Op& d, int head, int s) {
    __shared__ __align__(16) float x[kMostTokens][kWidth];
    __shared__ float4 recalledBy[2][kWarps][32], readBy[2][kWarps][32];  // for even and odd tokens
    __shared__ float2 rates[kMostTokens];
    __shared__ Update updates[kMostTokens];

    if (s >= *d.chunks) return pdlLeave();
    const int warp = warpId(), start = d.starts[s], tokens = (kReplay ? d.keptEnd(s) : d.starts[s + 1]) - start;
    const bool resumes = d.positions[start] > 0;
    StateRows<Shape> state(d, s, head, resumes);
    Pair pairs[ceilDiv(kWidth / 2, kThreads)];
#pragma unroll
    for (int i = 0; i < ceilDiv(kWidth / 2, kThreads); i++)
      pairs[i].begin(d, s, head, i * kThreads + threadIdx.x, resumes);
    const Decay decay(d, head);
    pdlWait();

    const float2 ownRates = threadIdx.x < tokens ? d.ratesOf(start + threadIdx.x, head) : float2{};
#pragma unroll
    for (Pair& pair : pairs) pair.convolve(d, start, tokens, x);
    if (threadIdx.x < tokens) rates[threadIdx.x] = ownRates;
    __syncthreads();
    for (int t = warp; t < tokens; t += kWarps) {
      const Update u = prepare(x[t], decay, rates[t]);
      if (laneId() == 0) updates[t] = u;
    }
    __syncthreads();

    // Warp w ends tokens w, w + kWarps and so on. It loads a token's gates a round ahead.
    const auto finishOf = [&](int t) { return Finish<Shape>(d, start + min(t, max(tokens - 1, 0)), head); };
    Finish<Shape> finish = finishOf(warp);
#pragma unroll 1
    for (int t = 0; t < tokens; t++) {
      const float *k = &x[t][kKey + 16 * warp], *q = k + kKeyDim;
      recalledBy[t % 2][warp][laneId()] = state.times([&](int row) { return k[row]; });
      if (!kReplay) readBy[t % 2][warp][laneId()] = state.times([&](int row) { return q[row]; });
      __syncthreads();
      const Update u = updates[t];
      const float4 v = Finish<Shape>::active() ? reinterpret_cast<const float4*>(x[t] + kValue)[laneId()] : float4{};
      const float4 delta = u.correction(v, sumOfWarps(recalledBy[t % 2]));
      state.update(u.decay, [&](int row) { return k[row]; }, delta);
      if (!kReplay && t % kWarps == warp) {
        finish.store(d, start + t, head, u.result(sumOfWarps(readBy[t % 2]), delta));
        finish = finishOf(t + kWarps);
      }
    }
    if (kReplay) state.store();
  }
};

template <class Shape>
__global__ void __launch_bounds__(2 * Shape::kKeyDim, 256 / Shape::kKeyDim)
    gated_delta_draft(const __grid_constant__ GatedDeltaLayers<Shape> layers) {
  GatedDeltaDraft<Shape>::run(layers.at[blockIdx.x / Shape::kValueHeads], blockIdx.x % Shape::kValueHeads, blockIdx.y);
}
