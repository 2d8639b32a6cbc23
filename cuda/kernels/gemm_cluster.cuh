// Hopper's thread block clusters, whose blocks reach each other's shared memory. A "twin" is the same place in the
// shared memory of one of the cluster's blocks.
#pragma once
#include "hopper.cuh"

// Waits for all threads of the cluster that have not exited.
DEVICE void syncCluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Shows new mbarriers to the cluster's other blocks, at the next syncCluster.
DEVICE void fenceBarrierInit() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE u32 twinAddress(const void* p, int block) {
  u32 twin;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(sharedAddress(p)), "r"(block));
  return twin;
}

DEVICE void arriveAtTwin(MBarrier& barrier, int block) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(twinAddress(&barrier, block)) : "memory");
}

DEVICE uint4 loadFromTwin(const uint4& words, int block) {
  uint4 v;
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(twinAddress(&words, block))
               : "memory");
  return v;
}

DEVICE void storeToTwin(u64& word, int block, u64 value) {
  asm volatile("st.relaxed.cluster.shared::cluster.u64 [%0], %1;" ::"r"(twinAddress(&word, block)), "l"(value)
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
