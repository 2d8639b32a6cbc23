// Hopper's warpgroup matrix multiplications (wgmma). mma.cuh describes panels, and the layout of each warp's 16 rows of
// accumulators.
#pragma once
#include "hopper.cuh"

// Returns wgmma's descriptor of an operand in a panel. A transposed one continues in another panel, panelStride bytes
// further.
//
//   bits 63-62             45-32                           29-16              13-0
//   1: 128-byte swizzle    bytes from row to row + 8, /16  panelStride / 16   address / 16
//
// So adding n to a descriptor moves it on by n vectors.
DEVICE u64 wgmmaDescriptor(u32 address, u32 panelStride = 16) {
  constexpr u64 kSwizzle128 = 1ull << 62, kEightRows = u64(8 * kPanelRowBytes / 16) << 32;
  return kSwizzle128 | kEightRows | (panelStride / 16) << 16 | (address & 0x3ffff) / 16;
}

DEVICE void wgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmmaCommit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void wgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps NVVM from moving uses of accumulators across the calls above. It emits nothing, so ptxas does not see it.
template <int n>
DEVICE void fenceRegisters(float (&c)[n]) {
#pragma unroll
  for (int i = 0; i < n; i++) asm volatile("" : "+f"(c[i])::"memory");
}

// Inline PTX must name each accumulator, in a string literal, so macros write an overload for each N. Their arguments
// are N, a lane's N / 2 accumulators, and the numbers of the operands that follow those.
#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 NAMES_4 ", %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_24 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_32 NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_48 NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_56 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_64 NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_72 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_80 NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_88 NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_96 NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_104 NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_112 NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_120 NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_128 NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define BIND_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define BIND_8(i) BIND_4(i), BIND_4(i + 4)
#define BIND_16(i) BIND_8(i), BIND_8(i + 8)
#define BIND_24(i) BIND_16(i), BIND_8(i + 16)
#define BIND_32(i) BIND_24(i), BIND_8(i + 24)
#define BIND_40(i) BIND_32(i), BIND_8(i + 32)
#define BIND_48(i) BIND_40(i), BIND_8(i + 40)
#define BIND_56(i) BIND_48(i), BIND_8(i + 48)
#define BIND_64(i) BIND_56(i), BIND_8(i + 56)
#define BIND_72(i) BIND_64(i), BIND_8(i + 64)
#define BIND_80(i) BIND_72(i), BIND_8(i + 72)
#define BIND_88(i) BIND_80(i), BIND_8(i + 80)
#define BIND_96(i) BIND_88(i), BIND_8(i + 88)
#define BIND_104(i) BIND_96(i), BIND_8(i + 96)
#define BIND_112(i) BIND_104(i), BIND_8(i + 104)
#define BIND_120(i) BIND_112(i), BIND_8(i + 112)
#define BIND_128(i) BIND_120(i), BIND_8(i + 120)

// wgmmaShared: c[64 x n] = a[64 x 16] b[n x 16]^T, plus c if `add`. Both operands are in panels.
#define DEFINE_SHARED(n, count, operands, flag)                                                                    \
  DEVICE void wgmmaShared(float (&c)[count], u64 a, u64 b, bool add) {                                             \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag                                                        \
                 ", 0;\n"                                                                                          \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NAMES_##count "}, " operands         \
                                                                                            ", add, 1, 1, 0, 0; }" \
                 : BIND_##count(0)                                                                                 \
                 : "l"(a), "l"(b), "r"(int(add)));                                                                 \
  }
DEFINE_SHARED(16, 8, "%8, %9", "%10")
DEFINE_SHARED(32, 16, "%16, %17", "%18")
DEFINE_SHARED(48, 24, "%24, %25", "%26")
DEFINE_SHARED(64, 32, "%32, %33", "%34")
DEFINE_SHARED(80, 40, "%40, %41", "%42")
DEFINE_SHARED(96, 48, "%48, %49", "%50")
DEFINE_SHARED(112, 56, "%56, %57", "%58")
DEFINE_SHARED(128, 64, "%64, %65", "%66")
DEFINE_SHARED(144, 72, "%72, %73", "%74")
DEFINE_SHARED(160, 80, "%80, %81", "%82")
DEFINE_SHARED(176, 88, "%88, %89", "%90")
DEFINE_SHARED(256, 128, "%128, %129", "%130")

// wgmmaTransposed: c[64 x n] += a[64 x 16] b[16 x n], with a in registers as for mma, and b's rows along K.
#define DEFINE_TRANSPOSED(n, count, operands)                                                               \
  DEVICE void wgmmaTransposed(float (&c)[count], uint4 a, u64 b) {                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NAMES_##count "}, " operands  \
                                                                                            ", 1, 1, 1, 1;" \
                 : BIND_##count(0)                                                                          \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));                                         \
  }
DEFINE_TRANSPOSED(64, 32, "{%32, %33, %34, %35}, %36")
DEFINE_TRANSPOSED(128, 64, "{%64, %65, %66, %67}, %68")
DEFINE_TRANSPOSED(256, 128, "{%128, %129, %130, %131}, %132")

// c[64 x 128] += a[64 x 16] b[16 x 128], with both in panels and b's rows along K.
DEVICE void wgmmaSharedTransposed(float (&c)[64], u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" NAMES_64 "}, %64, %65, 1, 1, 1, 0, 1;"
               : BIND_64(0)
               : "l"(a), "l"(b));
}

// wgmmaRegisters is wgmmaShared with a in registers, as for mma.
#define DEFINE_REGISTERS(n, count, operands, flag)                                                              \
  DEVICE void wgmmaRegisters(float (&c)[count], uint4 a, u64 b, bool add) {                                     \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag                                                     \
                 ", 0;\n"                                                                                       \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NAMES_##count "}, " operands      \
                                                                                            ", add, 1, 1, 0; }" \
                 : BIND_##count(0)                                                                              \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(int(add)));                              \
  }
DEFINE_REGISTERS(8, 4, "{%4, %5, %6, %7}, %8", "%9")
DEFINE_REGISTERS(16, 8, "{%8, %9, %10, %11}, %12", "%13")
DEFINE_REGISTERS(32, 16, "{%16, %17, %18, %19}, %20", "%21")
DEFINE_REGISTERS(48, 24, "{%24, %25, %26, %27}, %28", "%29")
DEFINE_REGISTERS(64, 32, "{%32, %33, %34, %35}, %36", "%37")
DEFINE_REGISTERS(80, 40, "{%40, %41, %42, %43}, %44", "%45")
DEFINE_REGISTERS(96, 48, "{%48, %49, %50, %51}, %52", "%53")
DEFINE_REGISTERS(128, 64, "{%64, %65, %66, %67}, %68", "%69")
DEFINE_REGISTERS(160, 80, "{%80, %81, %82, %83}, %84", "%85")
DEFINE_REGISTERS(192, 96, "{%96, %97, %98, %99}, %100", "%101")
DEFINE_REGISTERS(224, 112, "{%112, %113, %114, %115}, %116", "%117")
DEFINE_REGISTERS(256, 128, "{%128, %129, %130, %131}, %132", "%133")
