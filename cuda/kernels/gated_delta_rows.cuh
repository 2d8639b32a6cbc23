// What the kernels share that keep a whole head's state of the gated delta rule in a block's registers.
#pragma once
#include "gated_delta.cuh"

// The operations of several layers, which have one shape and one batch.
template <class Shape>
struct GatedDeltaLayers {
  GatedDelta<Shape> at[Shape::kLayers];
};

template <int kWarps>
DEVICE float4 sumOfWarps(const float4 (&ofWarp)[kWarps][32]) {
  float4 sum = {};
#pragma unroll
  for (int w = 0; w < kWarps; w++) sum = fmaVec4(1, ofWarp[w][laneId()], sum);
  return sum;
}

// A warp's 16 rows of a state, of which a lane has four columns. A Vector gives its channel for each of those rows.
template <class Shape>
class StateRows {
  float* memory;
  float4 rows[16];

 public:
  // It starts from zeros unless the sequence resumes.
  DEVICE StateRows(const GatedDelta<Shape>& d, int sequence, int head, bool resumes)
      : memory(d.stateOf(sequence, head) + 16 * warpId() * Shape::kValueDim + Finish<Shape>::channel()) {
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const uint4 x = loadOnce(memory + i * Shape::kValueDim, resumes && Finish<Shape>::active());
      rows[i] = {__uint_as_float(x.x), __uint_as_float(x.y), __uint_as_float(x.z), __uint_as_float(x.w)};
    }
  }

  // Returns this warp's part of Sᵀx.
  template <class Vector>
  DEVICE float4 times(Vector x) const {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < 16; i++) sum = fmaVec4(x(i), rows[i], sum);
    return sum;
  }

  // S = g S + k ⊗ δ
  template <class Vector>
  DEVICE void update(float decay, Vector k, float4 delta) {
#pragma unroll
    for (int i = 0; i < 16; i++) {
      rows[i] = scaleVec4(decay, rows[i]);
      rows[i] = fmaVec4(k(i), delta, rows[i]);
    }
  }

  DEVICE void store() const {
    if (!Finish<Shape>::active()) return;
#pragma unroll
    for (int i = 0; i < 16; i++) *reinterpret_cast<float4*>(memory + i * Shape::kValueDim) = rows[i];
  }
};
