// mma.sync for operands in FP8, on every card.
#pragma once
#include "mma.cuh"

// Returns eight FP8 values as BF16, exactly. Each half of a word goes through this, and is then 2^120 times too small:
//
//   prmt, which extends the sign   s s s s s s s s s e e e e m m m
//   << 4 & 0x87f0                  s 0 0 0 0 e e e e m m m 0 0 0 0
DEVICE uint4 widenFP8(u32 low, u32 high) {
  const auto pair = [](u32 word, u32 selector) {
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selector));
    word = word << 4 & 0x87f087f0;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(word) : "r"(0x7b807b80), "r"(0x80008000));  // times 2^120, plus -0
    return word;
  };
  return {pair(low, 0x9180), pair(low, 0xb3a2), pair(high, 0x9180), pair(high, 0xb3a2)};
}

// As mmaRows for FP8: each lane has eight channels of each operand.
template <bool kPortable>
DEVICE void mmaRowsFP8(float* c, uint2 upper, uint2 lower, uint2 b) {
#if __CUDA_ARCH__ >= 890
  if (!kPortable) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
    return;
  }
#endif
  mmaRows(c, widenFP8(upper.x, upper.y), widenFP8(lower.x, lower.y), widenFP8(b.x, b.y));
}
