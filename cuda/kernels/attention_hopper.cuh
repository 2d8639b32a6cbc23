// The instructions that prefill attention needs beside those of hopper.cuh.
#pragma once
#include "hopper.cuh"

// Tiles of 80 keys, and values of 256 channels.
DEFINE_SHARED(80, 40, "%40, %41", "%42")
DEFINE_REGISTERS(80, 40, "{%40, %41, %42, %43}, %44", "%45")
DEFINE_TRANSPOSED(256, 128, "{%128, %129, %130, %131}, %132")

// Tells the compiler that a warp agrees on a value. Loops that depend only on such values keep their counters and
// wgmma's descriptors in uniform registers.
DEVICE int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }

// The barriers of one buffer between producers and consumers.
struct Stage {
  MBarrier full, empty;

  DEVICE void init(int producers, int consumerWarps) { full.init(producers), empty.init(consumerWarps); }
  // Says that this warp has read the buffer.
  DEVICE void release() {
    if (laneId() == 0) empty.arrive();
  }
};

// Has TMA copy consecutive bytes, and count them on a barrier.
DEVICE void tmaLoadBytes(u32 to, const void* from, u32 bytes, MBarrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(sharedAddress(&done))
               : "memory");
}

// A named barrier opens when `threads` have either waited at it or passed it. Number 0 is that of __syncthreads.
DEVICE void waitAtBarrier(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
DEVICE void passBarrier(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
