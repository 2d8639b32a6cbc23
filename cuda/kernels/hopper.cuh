// Hopper's mbarriers, TMA loads and warp specialisation. They need sm_90a. A warpgroup is four consecutive warps.
#pragma once
#include "mma.cuh"

// A barrier in shared memory. A phase ends when the set number of arrivals, and all expected bytes, have come.
struct MBarrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(sharedAddress(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(sharedAddress(this)) : "memory"); }
  DEVICE void arriveExpecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(sharedAddress(this)), "r"(bytes) : "memory");
  }
  // Arrives once this thread's copyAsync calls so far are complete.
  DEVICE void arriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(sharedAddress(this)) : "memory");
  }
  // Waits for the end of the phase with the given parity. A new barrier counts phase 1 as ended.
  DEVICE void await(u32 parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra AGAIN; }" ::"r"(sharedAddress(this)),
        "r"(parity)
        : "memory");
  }
  // Returns whether await would return at once.
  DEVICE bool hasEnded(u32 parity) {
    u32 ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(sharedAddress(this)), "r"(parity)
                 : "memory");
    return ended;
  }
};

// The barriers of one buffer between producers and consumers.
struct Stage {
  MBarrier full, empty;

  DEVICE void init(int producers, int consumerWarps) { full.init(producers), empty.init(consumerWarps); }
  // Says that this warp has read the buffer.
  DEVICE void release() {
    if (laneId() == 0) empty.arrive();
  }
};

// A position in a ring of buffers, each with a barrier that says "full" and one that says "empty". A consumer awaits
// full(lap), and a producer empty(lap ^ 1), which passes at once on the first lap.
template <int kSize>
struct Ring {
  int slot = 0;
  u32 lap = 0;  // the parity of the laps so far

  DEVICE void advance() {
    if (++slot == kSize) slot = 0, lap ^= 1;
  }
};

// Returns the block's dynamic shared memory, from the first multiple of 1,024 bytes on, as panels need.
DEVICE u32 alignedShared() {
  extern __shared__ char dynamicShared[];
  return (sharedAddress(dynamicShared) + 1023) & ~1023u;
}

// Orders ordinary accesses to shared memory with those of the tensor cores and TMA.
DEVICE void fenceAsyncProxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A CUtensorMap: the matrix and the size of a box.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Has TMA copy a box of a matrix to a panel, and count its bytes on a barrier. What lies outside the matrix arrives as
// zeros.
DEVICE void tmaLoad(u32 to, const TensorMap& map, int column, int row, MBarrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          to),
      "l"(&map), "r"(column), "r"(row), "r"(sharedAddress(&done))
      : "memory");
}

// The same with a cachePolicy.
DEVICE void tmaLoad(u32 to, const TensorMap& map, int column, int row, MBarrier& done, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(sharedAddress(&done)), "l"(policy)
      : "memory");
}

// Has TMA copy consecutive bytes, and count them on a barrier.
DEVICE void tmaLoadBytes(u32 to, const void* from, u32 bytes, MBarrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(sharedAddress(&done))
               : "memory");
}

// Is true for one lane of the warp, in a way that lets the compiler keep TMA's operands in uniform registers.
DEVICE bool electOne() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Each sets the registers of a warpgroup's threads. growRegisters waits until other warpgroups have given enough up.
template <int kRegisters>
DEVICE void shrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void growRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
