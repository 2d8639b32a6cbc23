// The delta rule with a gate for each channel (ops.DeltaScan). With q and k normalised:
//
//   S = diag(decays) S      S += k ⊗ sigmoid(rate) (v - Sᵀk)      result = Sᵀq / sqrt(kKeyDim)
//
//   in: [tokens, kHeads (2 kKeyDim + kValueDim)] bf16, which is q, k and v; rates: [tokens, kHeads] f32
//   steps: [tokens, kHeads, kKeyDim] f32, which scan_decay has turned into decays
//
// Shape: that of scan.cuh.
#include "scan.cuh"

template <class Shape>
struct DeltaRule {
  static constexpr int kHeads = Shape::kHeads, kKeyDim = Shape::kKeyDim, kRows = ScanLane<Shape>::kRows;
  static constexpr int kFirstKey = kHeads * kKeyDim, kInWidth = 2 * kFirstKey + kHeads * Shape::kValueDim;
  using Pairs = Part<u32, kRows / 2>;
  using Decays = Part<float, kRows>;

  struct Token {
    Pairs q, k;
    Decays decays;
    uint2 v;
    float rate;
  };

  const Scan& scan;
  ScanLane<Shape> lane;
  const float* rates;

  DEVICE Token load(int token) const {
    const bf16* in = scan.in + u64(token) * kInWidth;
    const int row = lane.head * kKeyDim + lane.row;
    return {Pairs::load(in + row), Pairs::load(in + kFirstKey + row),
            Decays::load(scan.steps + u64(token) * kFirstKey + row),
            *reinterpret_cast<const uint2*>(in + 2 * kFirstKey + lane.channel), rates[u64(token) * kHeads + lane.head]};
  }

  // Returns the factor that normalises a query or a key. It is applied to their products, which are fewer.
  static DEVICE float inverseLength(const Pairs& x) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kRows; i++) squares = fmaf(element(x, i), element(x, i), squares);
    return rsqrtf(sumRows(squares) + 1e-6f);
  }

  DEVICE float4 step(float4 (&state)[kRows], const Token& t) const {
    const float keyFactor = inverseLength(t.k), queryFactor = inverseLength(t.q) / sqrtf(kKeyDim);
    float4 recalled = {}, read = {};
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      state[i] = scaleVec4(t.decays.at[i], state[i]);
      recalled = fmaVec4(element(t.k, i), state[i], recalled);
    }
    const float4 written =
        scaleVec4(gateBy(keyFactor, t.rate), fmaVec4(-keyFactor, sumRows(recalled), unpackBF16(t.v)));
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      state[i] = fmaVec4(element(t.k, i), written, state[i]);
      read = fmaVec4(element(t.q, i), state[i], read);
    }
    return scaleVec4(queryFactor, sumRows(read));
  }
};

template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kWarps) scan_delta(const __grid_constant__ Scan s, const float* rates) {
  const ScanLane<Shape> lane;
  runScan(s, lane, DeltaRule<Shape>{s, lane, rates});
}
