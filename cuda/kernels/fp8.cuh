// Conversions between float or BF16 and FP8 (e4m3: a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa; no
// infinity; 448 at most). Those to FP8 give the same bits as ops.RoundFP8 and ops.ToFP8.
#pragma once
#include "base.cuh"

constexpr int kScaleVecs = 16;  // 128 channels share a scale

// Rounds to nearest even, and saturates, without the instruction that sm_89 has for it.
//
//   float, with the bias lowered from 127 to 7   0 0000eeee mmm rrrrrrrrrrrrrrrrrrrr
//   + 0x7ffff + the last m                       carries into mmm above a half, or at a half if mmm is odd
//   >> 20                                        eeee mmm
//
// Below 2^-6 the result is subnormal: a multiple of 2^-9.
DEVICE u32 toFP8(float x) {
  if (x != x) return 0x7f;
  const float magnitude = fminf(fabsf(x), 448);
  const u32 sign = __float_as_uint(x) >> 24 & 0x80, bits = __float_as_uint(magnitude) - ((127 - 7) << 23);
  return sign | (magnitude < 0x1p-6f ? __float2uint_rn(magnitude * 0x1p9f) : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20);
}

// Returns two values as FP8, with `low` in the lowest byte. kPortable does without the instruction on every card.
template <bool kPortable>
DEVICE u32 toFP8(float low, float high) {
#if __CUDA_ARCH__ >= 890
  if (!kPortable) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
#endif
  return toFP8(low) | toFP8(high) << 8;
}

// Returns the scale of a block, given its largest magnitude.
DEVICE float scaleFor(float largest) { return fmaxf(largest, 1e-4f) / 448; }

// Quantises a row in blocks of 128 channels, and gives the scale that restores this lane's block. Each half of a warp
// has one block, and the whole warp calls it; lanes past the row's end bring zeros.
template <bool kPortable>
DEVICE uint2 toFP8(const Vec8& x, bool powerOfTwo, float& scale) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(x.at[i]));
  scale = scaleFor(reduceLanes<1, kScaleVecs>(largest, Max()));
  // Any set bit of the mantissa carries into the exponent: [ e | m ] + [ 0 | 1...1 ], and then m is cleared.
  if (powerOfTwo) scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & ~0x7fffff);
  const float inverse = __frcp_rn(scale);
  const auto pair = [&](int i) { return toFP8<kPortable>(x.at[i] * inverse, x.at[i + 1] * inverse); };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

// Casts a lane's vector of a row of kWidth channels as above, and stores it and its scale.
template <bool kPortable, int kWidth>
DEVICE void storeFP8(char* row, float* scales, int channel, const Vec8& x) {
  float scale;
  const uint2 cast = toFP8<kPortable>(x, false, scale);
  if (channel >= kWidth) return;
  *reinterpret_cast<uint2*>(row + channel) = cast;
  if (channel % (8 * kScaleVecs) == 0) scales[channel / (8 * kScaleVecs)] = scale;
}

// Returns bytes kFirst and kFirst + 1 of a word, each in one half, with its sign extended:
//
//   s e e e e m m m  ->  s s s s s s s s s e e e e m m m
template <int kFirst>
DEVICE u32 signExtendBytes(u32 word) {
  u32 halves;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(halves) : "r"(word), "r"(0x9180 + 0x1111 * kFirst));
  return halves;
}

// Returns those two bytes as a pair of BF16. Its bias is 127 and not 7, so they have 2^-120 times their value, even if
// they are subnormal.
//
//   signExtendBytes   s s s s s s s s s e e e e m m m
//   << 4 & 0x87f0     s 0 0 0 0 e e e e m m m 0 0 0 0
template <int kFirst>
DEVICE u32 spreadFP8(u32 word) {
  return signExtendBytes<kFirst>(word) << 4 & 0x87f087f0;
}

// Turns a vector of FP8 into BF16, exactly. NaN becomes 480.
DEVICE uint4 widenFP8(uint2 bytes) {
  constexpr u32 kRebias = 0x7b807b80;  // a pair of 2^120
  return {multiplyPairs(spreadFP8<0>(bytes.x), kRebias), multiplyPairs(spreadFP8<2>(bytes.x), kRebias),
          multiplyPairs(spreadFP8<0>(bytes.y), kRebias), multiplyPairs(spreadFP8<2>(bytes.y), kRebias)};
}
