// The cast to e4m3, as ops.ToFP8.
#pragma once
#include "base.cuh"

constexpr int kScaleOctets = 16;  // that share a scale

DEVICE u32 toFP8(float x) {
  if (x != x) return 0x7f;
  const float magnitude = fminf(fabsf(x), 448);
  const u32 sign = __float_as_uint(x) >> 24 & 0x80, bits = __float_as_uint(magnitude) - ((127 - 7) << 23);
  return sign | (magnitude < 0x1p-6f ? __float2uint_rn(magnitude * 0x1p9f) : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20);
}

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

// Each half of a warp casts one block. Lanes past a row's end bring zeros.
DEVICE uint2 toFP8(const Octet& x, bool powerOfTwo, float& scale) {
  float largest = 1e-4f;
#pragma unroll
  for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(x.at[i]));
  scale = reduceLanes<1, kScaleOctets>(largest, Max()) / 448;
  if (powerOfTwo) scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & ~0x7fffff);
  const float inverse = __frcp_rn(scale);
  const auto pair = [&](int i) { return toFP8(x.at[i] * inverse, x.at[i + 1] * inverse); };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}
