// What the kernels of the gated delta rule (Gated DeltaNet, ops.GatedDeltaRule) share. It is a linear attention: in
// place of a KV cache, each sequence has a state S of kKeyDim x kValueDim floats for each head. With the decay g and
// the rate β, a token does
//
//   δ = β (v - g Sᵀk)      S' = g S + k ⊗ δ      result = S'ᵀq = g Sᵀq + (k·q) δ
//
// The last form lets both sums, Sᵀk ("recalled") and Sᵀq ("read"), run side by side over the state as it was.
//
// convolution runs first. Then decodes take gated_delta_decode, short chunks gated_delta_scan, and long ones
// gated_delta_prepare and gated_delta_wgmma. gated_delta_norm ends the chunks of both kinds. A step with drafts takes
// gated_delta_draft in place of them all.
//
// Shape: kKeyHeads, kValueHeads; kKeyDim, kValueDim; kTaps, of the convolution; kDecodesToo, to treat every sequence as
// a chunk, and as long if it is a prompt's; kLongChunk, else the fewest tokens of a long chunk, or 0 if none counts as
// long; kSigmoidGate, as in the operation.
#pragma once
#include "activation.cuh"
#include "state_batch.cuh"

// As ops.GatedDeltaRule. Scratch holds the convolution's results. Heads are value heads.
template <class Shape>
struct GatedDelta : StateBatch {
  static constexpr int kKeyHeads = Shape::kKeyHeads, kValueHeads = Shape::kValueHeads, kKeyDim = Shape::kKeyDim;
  static constexpr int kValueDim = Shape::kValueDim;

  static_assert(kKeyDim % 16 == 0 && kKeyDim <= 128, "a warp takes 16 rows of a state, or a lane two vectors");
  static_assert(kValueDim % 16 == 0 && kValueDim <= 128, "a warp takes a row of a state, four channels to a lane");

  static constexpr int kFirstKey = kKeyHeads * kKeyDim, kFirstValue = 2 * kFirstKey;
  static constexpr int kOutWidth = kValueHeads * kValueDim, kChannels = kFirstValue + kOutWidth;
  static constexpr int kInWidth = kChannels + kOutWidth;

  bf16* in;  // [tokens, kInWidth]: queries, keys, values, and the output gates z
  const float *rates, *conv, *decayLog, *decayBias, *norm;
  bf16* history;  // [sequence slots, kTaps - 1, kChannels]
  float* state;   // [sequence slots, kValueHeads, kKeyDim, kValueDim]
  bf16 *scratch, *out;
  float eps;
  const int* prompts;  // as in ops.Batch

  // Says whether a sequence that brings so many tokens takes the chunked form.
  DEVICE bool isLong(int sequence, int tokens) const {
    if (Shape::kLongChunk == 0) return false;
    return Shape::kDecodesToo ? sequence >= *decodes + *chunks - *prompts : tokens >= Shape::kLongChunk;
  }

  DEVICE const bf16* query(int token, int h) const {
    return scratch + u64(token) * kChannels + h / (kValueHeads / kKeyHeads) * kKeyDim;
  }
  DEVICE const bf16* key(int token, int h) const { return query(token, h) + kFirstKey; }
  DEVICE bf16* value(int token, int h) const { return scratch + u64(token) * kChannels + kFirstValue + h * kValueDim; }
  DEVICE const bf16* z(int token, int h) const { return in + u64(token) * kInWidth + kChannels + h * kValueDim; }
  DEVICE bf16* result(int token, int h) const { return out + (u64(token) * kValueHeads + h) * kValueDim; }
  DEVICE float* stateIn(u64 slot, int h) const { return state + (slot * kValueHeads + h) * kKeyDim * kValueDim; }
  DEVICE float* stateOf(int sequence, int h) const { return stateIn(sequenceSlots[sequence], h); }
  DEVICE bf16* historyOf(int sequence, int row) const {
    return history + (u64(sequenceSlots[sequence]) * (Shape::kTaps - 1) + row) * kChannels;
  }
  // Returns the inputs of the rate and of the decay, which ops.GatedDeltaRule calls b and a.
  DEVICE float2 ratesOf(int token, int h) const {
    const float* row = rates + u64(token) * 2 * kValueHeads;
    return {row[h], row[kValueHeads + h]};
  }
};

// What a token does to one head's state, besides its vectors.
struct alignas(16) Update {
  float decay, rate, overlap;  // g, β and k·q

  // Takes a channel of v and of Sᵀk, and returns that of δ.
  DEVICE float correction(float value, float recalled) const { return rate * fmaf(-decay, recalled, value); }
  // Takes a channel of Sᵀq and of δ.
  DEVICE float result(float read, float correction) const { return fmaf(overlap, correction, decay * read); }

  DEVICE float4 correction(float4 v, float4 r) const {
    return {correction(v.x, r.x), correction(v.y, r.y), correction(v.z, r.z), correction(v.w, r.w)};
  }
  DEVICE float4 result(float4 r, float4 c) const {
    return {result(r.x, c.x), result(r.y, c.y), result(r.z, c.z), result(r.w, c.w)};
  }
};

// A head's decay.
struct Decay {
  float speed, bias;

  template <class Shape>
  DEVICE Decay(const GatedDelta<Shape>& d, int h) : speed(expf(d.decayLog[h])), bias(d.decayBias[h]) {}

  DEVICE Update update(float2 rates, float overlap) const {
    return {expf(-speed * softplus(rates.y + bias)), gateBy(1, rates.x), overlap};
  }
};

// Each takes a head's sum of squares, and returns the factor that normalises it.
DEVICE float keyFactor(float squares) { return rsqrtf(squares + 1e-6f); }
template <class Shape>
DEVICE float queryFactor(float squares) {
  return rsqrtf((squares + 1e-6f) * Shape::kKeyDim);
}

DEVICE float dot(float4 a, float4 b) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x))); }

// One lane's part in normalising and gating a head's result: four channels, or zeros past the last.
template <class Shape>
class Finish {
  static constexpr int kValueDim = Shape::kValueDim;

  float4 weight = {}, z = {};

 public:
  static DEVICE int channel() { return 4 * laneId(); }
  static DEVICE bool active() { return kValueDim == 128 || channel() < kValueDim; }

  DEVICE Finish(const GatedDelta<Shape>& d, int token, int h) {
    if (active()) {
      weight = *reinterpret_cast<const float4*>(d.norm + channel());
      z = loadVec4(d.z(token, h) + channel());
    }
  }

  // The whole warp calls it.
  DEVICE void store(const GatedDelta<Shape>& d, int token, int h, float4 x) const {
    const float factor = rsqrtf(reduceLanes(dot(x, x), Sum()) / kValueDim + d.eps);
    const auto gated = [&](float x, float weight, float z) {
      return x * factor * weight * gateBy(Shape::kSigmoidGate ? 1 : z, z);
    };
    if (!active()) return;
    storeVec4(d.result(token, h) + channel(), {gated(x.x, weight.x, z.x), gated(x.y, weight.y, z.y),
                                               gated(x.z, weight.z, z.z), gated(x.w, weight.w, z.w)});
  }
};
