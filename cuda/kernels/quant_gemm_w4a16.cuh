// The instructions that only quant_gemm_w4a16 uses.
#pragma once
#include "mma.cuh"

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
