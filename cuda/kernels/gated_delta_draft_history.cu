// Ends the replay of gated_delta_draft: takes the accepted tokens into the histories of the layers' convolutions.
//
//   in: [tokens, kInWidth] bf16 -> history: [sequence slots, kTaps - 1, kChannels] bf16
//
// The grid is (layers, sequences). A thread takes eight channels at a time.
//
// Shape: that of gated_delta.cuh; kLayers.
#include "convolution.cuh"
#include "gated_delta_rows.cuh"

template <class Shape>
__global__ void gated_delta_draft_history(const __grid_constant__ GatedDeltaLayers<Shape> layers) {
  using Op = GatedDelta<Shape>;
  const Op& d = layers.at[blockIdx.x];
  const int s = blockIdx.y;
  if (s >= *d.chunks) return pdlLeave();
  const ConvolutionInputs<Op::kChannels, Op::kInWidth, Shape::kTaps - 1> inputs(d, s, d.in, d.history);
  const int slot = d.sequenceSlots[s], end = d.keptEnd(s);
  pdlWait();
  for (int channel = 8 * threadIdx.x; channel < Op::kChannels; channel += 8 * blockDim.x) {
    inputs.storeHistory(slot, end, channel);
  }
}
