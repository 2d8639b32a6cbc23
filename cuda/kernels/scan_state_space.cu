// The selective state-space model of Mamba-2 (ops.StateSpaceScan):
//
//   Δ = softplus(step)      S = exp(-exp(decayLog) Δ) S + B ⊗ Δ x      result = SᵀC + skip x
//
//   in: [tokens, kHeads kValueDim + 2 kGroups kKeyDim] bf16, which is x, B and C; steps: [tokens, kHeads] f32
//
// Shape: that of scan.cuh; kGroups, of heads that share B and C.
#include "scan.cuh"

template <class Shape>
struct StateSpaceRule {
  static constexpr int kHeads = Shape::kHeads, kKeyDim = Shape::kKeyDim, kGroups = Shape::kGroups;
  static constexpr int kRows = ScanLane<Shape>::kRows;
  static constexpr int kFirstB = kHeads * Shape::kValueDim, kInWidth = kFirstB + 2 * kGroups * kKeyDim;
  using Pairs = Part<u32, kRows / 2>;

  struct Token {
    Pairs b, c;
    uint2 x;
    float step;
  };

  const Scan& scan;
  ScanLane<Shape> lane;
  float speed, skip;

  DEVICE Token load(int token) const {
    const bf16* in = scan.in + u64(token) * kInWidth;
    const bf16* b = in + kFirstB + lane.head / (kHeads / kGroups) * kKeyDim + lane.row;
    return {Pairs::load(b), Pairs::load(b + kGroups * kKeyDim), *reinterpret_cast<const uint2*>(in + lane.channel),
            scan.steps[u64(token) * kHeads + lane.head]};
  }

  DEVICE float4 step(float4 (&state)[kRows], const Token& t) const {
    const float delta = softplus(t.step), decay = expf(-speed * delta);
    const float4 x = unpackBF16(t.x), written = scaleVec4(delta, x);
    float4 read = {};
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      state[i] = fmaVec4(element(t.b, i), written, scaleVec4(decay, state[i]));
      read = fmaVec4(element(t.c, i), state[i], read);
    }
    return fmaVec4(skip, x, sumRows(read));
  }
};

template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kWarps)
    scan_state_space(const __grid_constant__ Scan s, const float* decayLog, const float* skip) {
  const ScanLane<Shape> lane;
  const int head = min(lane.head, Shape::kHeads - 1);
  runScan(s, lane, StateSpaceRule<Shape>{s, lane, expf(decayLog[head]), skip[head]});
}
