// Hopper's thread block clusters, whose blocks reach each other's shared memory. A "twin" is the same place in the
// shared memory of one of the cluster's blocks.
#pragma once
#include "hopper.cuh"

// Waits for all threads of the cluster that have not exited.
DEVICE void syncCluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Shows new mbarriers to the cluster's other blocks, at the next syncCluster.
DEVICE void fenceBarrierInit() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// The two halves of a syncCluster that orders only what fenceBarrierInit has shown.
DEVICE void arriveAtCluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void awaitCluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

DEVICE u32 twinAddress(const void* p, int block) {
  u32 twin;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(sharedAddress(p)), "r"(block));
  return twin;
}

DEVICE void arriveAtTwin(MBarrier& barrier, int block) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(twinAddress(&barrier, block)) : "memory");
}

// Each reads a twin. A syncCluster must follow before its block changes it, or ends.
DEVICE uint4 loadFromTwin(const uint4& words, int block) {
  uint4 v;
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(twinAddress(&words, block))
               : "memory");
  return v;
}

DEVICE u64 loadFromTwin(const u64& word, int block) {
  u64 x;
  asm volatile("ld.shared::cluster.u64 %0, [%1];" : "=l"(x) : "r"(twinAddress(&word, block)) : "memory");
  return x;
}

DEVICE void storeToTwin(u64& word, int block, u64 value) {
  asm volatile("st.relaxed.cluster.shared::cluster.u64 [%0], %1;" ::"r"(twinAddress(&word, block)), "l"(value)
               : "memory");
}

// Each stores to a twin, and counts the bytes on the twin of `done`. That needs no fence, whereas syncCluster waits for
// all of a thread's earlier stores, to global memory too.
DEVICE void sendToTwin(float4& to, MBarrier& done, int block, float4 x) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                   twinAddress(&to, block)),
               "r"(twinAddress(&done, block)), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
               : "memory");
}

DEVICE void sendToTwin(float2& to, MBarrier& done, int block, float2 x) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];" ::"r"(
                   twinAddress(&to, block)),
               "r"(twinAddress(&done, block)), "f"(x.x), "f"(x.y)
               : "memory");
}

// Waits for a phase of a barrier on which other blocks count their bytes.
DEVICE void awaitTwins(MBarrier& done, u32 parity = 0) {
  asm volatile(
      "{ .reg .pred done;\n"
      "AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN; }" ::"r"(sharedAddress(&done)),
      "r"(parity)
      : "memory");
}

// As tmaLoad, to both blocks of a cluster of two. The bytes count on each block's own barrier.
DEVICE void tmaMulticast(u32 to, const TensorMap& map, int column, int row, MBarrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(sharedAddress(&done)), "h"((unsigned short)0b11)
      : "memory");
}

// The same with a cachePolicy.
DEVICE void tmaMulticast(u32 to, const TensorMap& map, int column, int row, MBarrier& done, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(sharedAddress(&done)), "h"((unsigned short)0b11), "l"(policy)
      : "memory");
}
