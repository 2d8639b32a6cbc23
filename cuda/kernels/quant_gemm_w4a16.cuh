// The instructions that only quant_gemm_w4a16 uses.
#pragma once
#include "hopper.cuh"

// wgmmaRegisters for the heights that only this kernel has.
#define NAMES_24 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_48 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_80 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_96 NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_112 \
  NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define BIND_24(i) BIND_16(i), BIND_8(i + 16)
#define BIND_48(i) BIND_32(i), BIND_16(i + 32)
#define BIND_80(i) BIND_64(i), BIND_16(i + 64)
#define BIND_96(i) BIND_64(i), BIND_32(i + 64)
#define BIND_112(i) BIND_96(i), BIND_16(i + 96)
DEFINE_REGISTERS(48, 24, "{%24, %25, %26, %27}, %28", "%29")
DEFINE_REGISTERS(96, 48, "{%48, %49, %50, %51}, %52", "%53")
DEFINE_REGISTERS(160, 80, "{%80, %81, %82, %83}, %84", "%85")
DEFINE_REGISTERS(192, 96, "{%96, %97, %98, %99}, %100", "%101")
DEFINE_REGISTERS(224, 112, "{%112, %113, %114, %115}, %116", "%117")
DEFINE_REGISTERS(256, 128, "{%128, %129, %130, %131}, %132", "%133")

// Returns a value as it is. The compiler then holds it in a register, rather than work it out again in every loop.
DEVICE u32 held(u32 value) { return __shfl_sync(kAllLanes, value, laneId()); }

// Returns the address of a row. It is volatile so that a loop holds the rows' numbers, and not their wider addresses.
DEVICE const bf16* offsetBy(const bf16* first, u32 row, u32 rowBytes) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(row), "r"(rowBytes));
  return first;
}

// Starts to copy eight entries of one or two bytes to shared memory.
template <int kEntryBytes>
DEVICE void copyEightAsync(u32 to, const void* from) {
  if (kEntryBytes == 2)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  else asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8;" ::"r"(to), "l"(from) : "memory");
}

template <int kEntryBytes>
DEVICE u32 loadEntry(u32 address) {
  if (kEntryBytes == 2) return loadHalfWord(address);
  u32 v;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
  return v;
}

// Waits for the block's first kThreads threads.
template <int kThreads>
DEVICE void syncFirstThreads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}
