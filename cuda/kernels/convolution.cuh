// A sequence's inputs to a causal convolution: those of the step's tokens, and before them the kPast of its history.
//
//   in: [tokens, kInWidth] bf16, histories: [sequence slots, kPast, kChannels] bf16
#pragma once
#include "state_batch.cuh"

// The constructor reads only the batch, so it may run before pdlWait. The methods take eight channels.
template <int kChannels, int kInWidth, int kPast>
class ConvolutionInputs {
  const bf16* in;
  bf16* histories;
  int start, end, ownSlot;
  bool fresh;

  DEVICE uint4& remembered(u64 slot, int row, int channel) const {
    return reinterpret_cast<uint4*>(histories + slot * kPast * kChannels + channel)[row * (kChannels / 8)];
  }

 public:
  DEVICE ConvolutionInputs(const StateBatch& b, int sequence, const bf16* in, bf16* histories)
      : in(in),
        histories(histories),
        start(b.starts[sequence]),
        end(b.starts[sequence + 1]),
        ownSlot(b.sequenceSlots[sequence]),
        fresh(b.positions[start] == 0) {}

  // Zeros stand before position 0, and past the sequence's last token.
  DEVICE uint4 at(int token, int channel) const {
    if (token >= end || (token < start && fresh)) return {};
    if (token < start) return remembered(ownSlot, token - start + kPast, channel);
    return *reinterpret_cast<const uint4*>(in + u64(token) * kInWidth + channel);
  }

  // Makes the inputs before a token the history of a slot, which may be the sequence's own.
  DEVICE void storeHistory(int slot, int storedEnd, int channel) const {
    uint4 last[kPast];
#pragma unroll
    for (int i = 0; i < kPast; i++) last[i] = at(storedEnd - kPast + i, channel);
#pragma unroll
    for (int i = 0; i < kPast; i++) remembered(slot, i, channel) = last[i];
  }
};
