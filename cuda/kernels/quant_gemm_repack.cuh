// The order of 4-bit weights in which a GEMM can dequantise two at a time, with a shift and a mask.
//
// A chunk is 16 bytes, which is 32 channels in four words. As published, word i has the eight channels from 8i on.
// Afterwards, channel 8i + 2w lies in the lower half of word w, and the next in its upper half. A half then
// holds one weight for each i:
//
//   bit     15 14 13 12 11 10  9  8  7  6  5   4  3  2   1  0
//   Int4    [   i = 3  ][   i = 2  ][   i = 1   ][   i = 0   ]
//   FP4     s0 E2 e2 m2 E1 e1 m1 E0 e0 m0 s2' m3 s3 s1' E3 e3
//
// A weight of MXFP4 or NVFP4 is e2m1: a sign s, an exponent E e, and a mantissa m. For i < 3, rotating the word by 3i
// puts those bits where BF16 has them, so the primed signs belong to the other half. The fourth weight fills the gaps.
//
// Shape: kFloats, for those two.
#pragma once
#include "base.cuh"

// Returns weight i of the lower or the upper half in its place within a word.
template <class Shape>
DEVICE u32 place(u32 weight, int i, int half) {
  if (!Shape::kFloats) return weight << 4 * i << 16 * half;
  const u32 sign = weight >> 3, magnitude = weight & 7;
  if (i == 3) return ((magnitude & 1) << 4 | sign << 3 | magnitude >> 1) << 16 * half;
  const u32 spread = sign << 15 | magnitude << 6;
  return __funnelshift_l(spread, spread, 3 * i + 16 * half);
}

template <class Shape>
DEVICE uint4 repackChunk(uint4 chunk) {
  const u32 from[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  u32 to[4] = {};
#pragma unroll
  for (int i = 0; i < 4; i++) {
#pragma unroll
    for (int w = 0; w < 4; w++)
      to[w] |= place<Shape>(from[i] >> 8 * w & 15, i, 0) | place<Shape>(from[i] >> (8 * w + 4) & 15, i, 1);
  }
  return {to[0], to[1], to[2], to[3]};
}
