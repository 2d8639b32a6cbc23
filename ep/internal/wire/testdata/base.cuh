// Stands in for the back end's base.cuh, so that the wires' kernels run on the host, one thread after another.
#pragma once
#include <algorithm>
#include <cstdlib>

#define DEVICE inline
#define KERNEL static
#define __launch_bounds__(threads)
#define __grid_constant__
#define __shared__ static thread_local
// Between them, these two remove an `asm volatile(...)`.
#define asm
#define volatile(...)

using std::min;
using u32 = unsigned;
using u64 = unsigned long long;
struct alignas(16) uint4 {
  u32 x, y, z, w;
};
constexpr int kNoExpert = -1;

inline thread_local struct {
  int x, y;
} threadIdx, blockIdx, blockDim, gridDim;

inline int laneId() { return threadIdx.x % 32; }
inline int __ffs(u32 bits) { return __builtin_ffs(bits); }
inline int atomicExch(int* p, int value) { return __atomic_exchange_n(p, value, __ATOMIC_SEQ_CST); }
inline void atomicSub(int* p, int value) { *p -= value; }
inline void __threadfence_system() {}
inline void __syncthreads() {}
inline void __syncwarp() {}
inline void __nanosleep(u32) {}
inline void __trap() { abort(); }
