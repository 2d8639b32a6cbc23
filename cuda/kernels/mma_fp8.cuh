// mma.sync for operands in FP8, on every card.
#pragma once
#include "fp8.cuh"
#include "mma.cuh"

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
  mmaRows(c, widenFP8(upper), widenFP8(lower), widenFP8(b));
}
