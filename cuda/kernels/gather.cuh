// What the kernels that gather cached rows into panels share.
#pragma once
#include "kv_cache.cuh"

// As widenCopied, for the vectors at address(0) to address(n - 1). It loads all before it stores any, so that a thread
// waits for shared memory once.
template <int n, class Address>
DEVICE void widenCopied(Address address) {
  uint2 bytes[n];
#pragma unroll
  for (int i = 0; i < n; i++) bytes[i] = *static_cast<uint2*>(__cvta_shared_to_generic(address(i)));
#pragma unroll
  for (int i = 0; i < n; i++) *static_cast<uint4*>(__cvta_shared_to_generic(address(i))) = widenCached(bytes[i]);
}
