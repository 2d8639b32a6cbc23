// Ends the replay of gated_delta_draft: takes the accepted tokens into the histories of the layers' convolutions.
//
//   in: [tokens, kInWidth] bf16 -> history: [sequence slots, kTaps - 1, kChannels] bf16
//
// The grid is (layers, sequences). A thread takes eight channels at a time.
//
// Shape: that of gated_delta.cuh; kLayers.
#include "gated_delta_rows.cuh"

template <class Shape>
__global__ void gated_delta_draft_history(const __grid_constant__ GatedDeltaLayers<Shape> layers) {
  using Op = GatedDelta<Shape>;
  constexpr int kPast = Shape::kTaps - 1;
  const Op& d = layers.at[blockIdx.x];
  const int s = blockIdx.y;
  if (s >= *d.chunks) return pdlLeave();
  const int start = d.starts[s], first = d.keptEnd(s) - kPast;
  const bool resumes = d.positions[start] > 0;
  pdlWait();
  for (int channel = 8 * threadIdx.x; channel < Op::kChannels; channel += 8 * blockDim.x) {
    uint4 last[kPast];
#pragma unroll
    for (int i = 0; i < kPast; i++) {
      const int token = first + i;
      if (token >= start) last[i] = *reinterpret_cast<const uint4*>(d.in + u64(token) * Op::kInWidth + channel);
      else if (resumes) last[i] = *reinterpret_cast<const uint4*>(d.historyOf(s, token - start + kPast) + channel);
      else last[i] = {};
    }
#pragma unroll
    for (int i = 0; i < kPast; i++) *reinterpret_cast<uint4*>(d.historyOf(s, i) + channel) = last[i];
  }
}
