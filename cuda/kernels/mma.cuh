// Tensor cores (mma.sync, ldmatrix) and asynchronous copies to shared memory (cp.async), from sm_80 on.
//
// Kernels call a lane (g, t), with g = lane / 4 and t = lane % 4. A warp's 16 x N accumulators are a float[N / 2] in
// each lane, of which elements 4j to 4j + 3 lie in the j-th eight columns:
//
//   column       8j + 2t     8j + 2t + 1
//   row g        c[4j]       c[4j + 1]
//   row g + 8    c[4j + 2]   c[4j + 3]
#pragma once
#include "base.cuh"

// c[16 x 8] += a[16 x 16] b[16 x 8]
DEVICE void mma(float* c, uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same with K = 32, from operands loaded straight from rows in memory: lane (g, t) holds channels 8t to 8t + 7 of
// a's rows g and g + 8, and of b's column g. That is not the order that mma documents, but a dot product does not mind
// the order of channels if both sides share it.
DEVICE void mmaRows(float* c, uint4 upper, uint4 lower, uint4 b) {
  mma(c, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
  mma(c, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

// PTX addresses shared memory with 32 bits. These two convert to such an address, and back.
DEVICE u32 sharedAddress(const void* p) { return u32(__cvta_generic_to_shared(p)); }
template <class T>
DEVICE T& sharedAt(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Loads four 8 x 8 matrices. Lanes 8i to 8i + 7 give the addresses of matrix i's rows.
DEVICE uint4 loadMatrices(u32 address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address)
               : "memory");
  return m;
}

DEVICE uint4 loadMatricesTransposed(u32 address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(address)
               : "memory");
  return m;
}

DEVICE u32 loadHalfWord(u32 address) {
  u32 v;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
  return v;
}

// Transposes an 8 x 8 matrix of BF16, of which each lane has a pair.
DEVICE u32 transposeMatrix(u32 m) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m));
  return m;
}

// Starts to copy 16 bytes to shared memory. If they are not wanted, it reads nothing and writes zeros.
DEVICE void copyAsync(u32 to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}

DEVICE void copyWordAsync(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void commitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending committed groups of this thread's copies are still in flight.
template <int kPending>
DEVICE void awaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A "panel" is rows of 64 BF16 channels in shared memory, in the 128-byte swizzle of TMA and wgmma. Vector v of a row
// lies at place v ^ (row % 8), which spreads a column over all banks:
//
//   row 0   0 1 2 3 4 5 6 7
//   row 1   1 0 3 2 5 4 7 6
//   row 2   2 3 0 1 6 7 4 5
//   ...
//   row 7   7 6 5 4 3 2 1 0
constexpr int kPanelK = 64, kPanelRowBytes = 128;

DEVICE u32 panelOffset(int row, int vec) { return row * kPanelRowBytes + (vec ^ row % 8) * 16; }

// The four lanes of a row of accumulators transpose four words in two rounds of shuffles:
//
//   t = 0   a0 b0 c0 d0        a0 a1 a2 a3
//   t = 1   a1 b1 c1 d1   ->   b0 b1 b2 b3
//   t = 2   a2 b2 c2 d2        c0 c1 c2 c3
//   t = 3   a3 b3 c3 d3        d0 d1 d2 d3
DEVICE uint4 transposeInRow(u32 a, u32 b, u32 c, u32 d) {
  const int t = laneId() % 4;
  u32 v[] = {a, b, c, d};
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (i & bit) continue;
      const u32 got = __shfl_xor_sync(kAllLanes, t & bit ? v[i] : v[i + bit], bit);
      v[i] = t & bit ? got : v[i];
      v[i + bit] = t & bit ? v[i + bit] : got;
    }
  }
  return {v[0], v[1], v[2], v[3]};
}

// Stores one row of a warp's accumulators as BF16, 16 bytes from each lane at a time. pair(j) gives this lane's two
// columns of the j-th eight, packed. Columns from `columns` on, a multiple of 8, are left alone. The whole warp must
// call it.
template <int kVecs, class Pair>
DEVICE void storeRow(bf16* row, int columns, Pair pair) {
  const int t = laneId() % 4;
#pragma unroll
  for (int j = 0; j + 4 <= kVecs; j += 4) {
    const uint4 vec = transposeInRow(pair(j), pair(j + 1), pair(j + 2), pair(j + 3));
    if (8 * (j + t) < columns) reinterpret_cast<uint4*>(row)[j + t] = vec;
  }
#pragma unroll
  for (int j = kVecs / 4 * 4; j < kVecs; j++) {
    if (8 * j < columns) reinterpret_cast<u32*>(row)[4 * j + t] = pair(j);
  }
}
