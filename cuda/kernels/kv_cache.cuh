// Loads and stores of the paged KV cache. It holds BF16, or FP8, and the tensor cores get BF16 from either.
//
// Shape:
//   kHeads, kKVHeads   query heads, and heads of keys and values
//   kPageSize          the tokens in a page
//   kWindow            the positions that a token sees, its own included, or 0 for all
//   kFP8Cache          the cache holds FP8
//   kPortable          as in fp8.cuh
#pragma once
#include "batch.cuh"
#include "fp8.cuh"
#include "mma.cuh"

constexpr int kPageSize = 16;

// Turns the 8 bytes of FP8 that KVCache::copy has put in shared memory into 16 of BF16, in place.
DEVICE void widenCopied(u32 address) {
  uint4& vec = sharedAt<uint4>(address);
  vec = widenFP8({vec.x, vec.y});
}

// As widenCopied, for the vectors at address(0) to address(n - 1). It loads all before it stores any, so that a thread
// waits for shared memory once.
template <int n, class Address>
DEVICE void widenCopied(Address address) {
  uint2 bytes[n];
#pragma unroll
  for (int i = 0; i < n; i++) bytes[i] = sharedAt<uint2>(address(i));
#pragma unroll
  for (int i = 0; i < n; i++) sharedAt<uint4>(address(i)) = widenFP8(bytes[i]);
}

template <class Shape>
struct KVCache {
  static constexpr int kHeads = Shape::kHeads, kKVHeads = Shape::kKVHeads, kWindow = Shape::kWindow;
  static constexpr bool kFP8Cache = Shape::kFP8Cache, kPortable = Shape::kPortable;

  static_assert(Shape::kPageSize == kPageSize, "a page is one side of an mma");

  static constexpr int kGroup = kHeads / kKVHeads;  // the query heads that share a KV head

  // Returns the first position that a token sees.
  static DEVICE int windowStart(int position) { return kWindow ? max(position + 1 - kWindow, 0) : 0; }

  // One channel in the cache.
  struct Cached {
    char bytes[kFP8Cache ? 1 : 2];
  };

  // Stores a vector. An FP8 cache gets what a BF16 one would, times `factor`, a power of two, and rounded again.
  static DEVICE void store(Cached* to, const Vec8& x, float factor = 1) {
    if (!kFP8Cache) return x.store(reinterpret_cast<bf16*>(to));
    const auto pair = [&](int i) {
      const float2 rounded = unpackBF16(packBF16(x.at[i], x.at[i + 1]));
      return toFP8<kPortable>(rounded.x * factor, rounded.y * factor);
    };
    *reinterpret_cast<uint2*>(to) = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  }

  // As loadOnce, for a vector of the cache. It gives BF16.
  static DEVICE uint4 load(const Cached* p, bool wanted) {
    if (!kFP8Cache) return loadOnce(p, wanted);
    uint2 v = {};
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %3, 0;\n"
        "@p ld.global.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2]; }"
        : "+r"(v.x), "+r"(v.y)
        : "l"(p), "r"(int(wanted))
        : "memory");
    return widenFP8(v);
  }

  // As copyAsync, for a vector of the cache. One of FP8 fills half of its 16 bytes: once it has arrived, the thread
  // that copied it calls widenCopied.
  static DEVICE void copy(u32 to, const Cached* from, bool wanted) {
    if (!kFP8Cache) return copyAsync(to, from, wanted);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(wanted ? 8 : 0) : "memory");
  }
};
