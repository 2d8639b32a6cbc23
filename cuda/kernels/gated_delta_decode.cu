// One step of the gated delta rule (Gated DeltaNet, ops.GatedDeltaRule), for sequences that bring one token, with the
// output's norm and gate. Its time is that of reading and writing the state S:
//
//   δ = β (v - g Sᵀk)      result = g Sᵀq + (k·q) δ      S = g S + k ⊗ δ
//
//   scratch: the convolved q, k and v; state: [sequence slots, kValueHeads, kKeyDim, kValueDim] f32
//   -> out: [tokens, kValueHeads, kValueDim] bf16
//
// The grid is (value heads, decodes). A block holds one head's state in registers, 16 rows to a warp and four columns
// to a lane. It loads them while the convolution still runs. The warps add up Sᵀk and Sᵀq through shared memory.
//
// Shape: that of gated_delta.cuh.
#include "gated_delta_rows.cuh"

template <class Shape>
struct GatedDeltaDecode {
  using Op = GatedDelta<Shape>;
  static constexpr int kKeyDim = Shape::kKeyDim, kValueDim = Shape::kValueDim;

  static constexpr int kWarps = kKeyDim / 16;

  // Returns channel i of this warp's 16, from a vector of which each lane has four.
  static DEVICE float rowOf(float4 x, int warp, int i) {
    const float channels[] = {x.x, x.y, x.z, x.w};
    return __shfl_sync(kAllLanes, channels[i % 4], 4 * warp + i / 4);
  }

  static DEVICE void run(const Op& d) {
    __shared__ float4 recalledBy[kWarps][32], readBy[kWarps][32];
    const int head = blockIdx.x, token = blockIdx.y, warp = warpId(), channel = Finish<Shape>::channel();
    if (token >= *d.decodes) return pdlWait();
    StateRows<Shape> state(d, token, head, d.positions[token] > 0);
    const Decay decay(d, head);
    pdlWait();

    float4 q = {}, k = {}, v = {};
    if (channel < kKeyDim) {
      q = loadVec4(d.query(token, head) + channel);
      k = loadVec4(d.key(token, head) + channel);
    }
    if (Finish<Shape>::active()) v = loadVec4(d.value(token, head) + channel);
    const float2 rates = d.ratesOf(token, head);
    const Finish<Shape> finish(d, token, head);
    q = scaleVec4(queryFactor<Shape>(reduceLanes(dot(q, q), Sum())), q);
    k = scaleVec4(keyFactor(reduceLanes(dot(k, k), Sum())), k);
    const Update u = decay.update(rates, reduceLanes(dot(k, q), Sum()));

    const auto key = [&](int row) { return rowOf(k, warp, row); };
    recalledBy[warp][laneId()] = state.times(key);
    readBy[warp][laneId()] = state.times([&](int row) { return rowOf(q, warp, row); });
    __syncthreads();
    const float4 delta = u.correction(v, sumOfWarps(recalledBy));
    state.update(u.decay, key, delta);
    state.store();
    if (warp == 0) finish.store(d, token, head, u.result(sumOfWarps(readBy), delta));
  }
};

template <class Shape>
__global__ void __launch_bounds__(32 * GatedDeltaDecode<Shape>::kWarps, 16 / GatedDeltaDecode<Shape>::kWarps)
    gated_delta_decode(const __grid_constant__ GatedDelta<Shape> d) {
  GatedDeltaDecode<Shape>::run(d);
}
