// Stores to the shared memory of a cluster's other blocks, which a barrier there counts. They need no fence, whereas
// syncCluster waits for all of a thread's earlier stores, to global memory too.
#pragma once
#include "gemm_cluster.cuh"

// Stores to a block of the cluster, and counts the bytes on that block's barrier.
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

// The two halves of a syncCluster that orders only what fenceBarrierInit has shown.
DEVICE void arriveAtCluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void awaitCluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
