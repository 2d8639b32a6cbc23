// What every kernel uses. No kernel includes a toolkit header, so NVRTC alone compiles them.
//
// A kernel is a function template, `template <class Shape> __global__ void NAME(...)`, in NAME.cu. Shape is a struct of
// `static constexpr` integers and booleans, which the launcher in Go writes for a model and a card; each file's opening
// comment lists the members that it reads. No header depends on a global shape, so one kernel can hold several.
//
// Tensors are dense and row-major. What changes from step to step, such as the number of tokens, is read from device
// memory, because a step is a CUDA graph that is replayed: grids are sized for the most, and surplus blocks return.
//
// The compiler fuses no multiply and add by itself (--fmad=false), so that every variant of a kernel rounds alike.
#pragma once

#define DEVICE __device__ __forceinline__
// For the transports' kernels, which have no Shape and are found by their plain names.
#define KERNEL extern "C" __global__

using u32 = unsigned;
using u64 = unsigned long long;
using bf16 = unsigned short;

constexpr u32 kAllLanes = 0xffffffff;
constexpr int kNoExpert = -1;
constexpr float kLog2E = 1.4426950408889634f;

// An array that can be a kernel's argument.
template <class T, int n>
struct Array {
  T at[n];
};

DEVICE constexpr int ceilDiv(int a, int b) { return (a + b - 1) / b; }
DEVICE float infinity() { return __int_as_float(0x7f800000); }
DEVICE int laneId() { return threadIdx.x % 32; }

// Tells the compiler that a warp agrees on a value. Loops that depend only on such values keep their counters, and
// wgmma's descriptors, in uniform registers.
DEVICE int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }
DEVICE int warpId() { return uniform(threadIdx.x / 32); }

// Each returns its argument, but hides from the compiler how that was made. Constant offsets from it then share its
// register. Otherwise the compiler may repeat the arithmetic for each of them.
DEVICE u32 opaque(u32 x) {
  asm("" : "+r"(x));
  return x;
}
template <class T>
DEVICE T* opaque(T* p) {
  asm("" : "+l"(p));
  return p;
}

// A named barrier opens when `threads` have either waited at it or passed it. Number 0 is that of __syncthreads.
DEVICE void waitAtBarrier(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
DEVICE void passBarrier(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Programmatic dependent launch (PDL): from Hopper on, a kernel starts while the one before it still runs. pdlWait
// waits until that one has ended and its writes are visible, and then lets the next kernel start.
//
// Every block must call it, even one with no work. Then at most two kernels overlap, so before the call a kernel may
// already read the weights, the step's counts, and whatever was written by any kernel but the last.
DEVICE void pdlWait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Takes pdlWait's place in a block that has no work. Only the grid's first block waits, which is enough to keep the
// next kernel from starting too early. The others give their places to blocks that have work, perhaps another rank's.
DEVICE void pdlLeave() {
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) pdlWait();
}

// Starts to bring bytes into the L2 cache, from Hopper on. The address and the size are multiples of 16.
DEVICE void prefetch(const void* p, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(p), "r"(bytes));
#endif
}

// Returns a load's hint to the L2 cache: to evict its bytes first, or to treat them as any others.
DEVICE u64 cachePolicy(bool evictFirst) {
  u64 policy;
  if (evictFirst) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}
DEVICE u64 evictFirst() { return cachePolicy(true); }

// Loads 16 bytes without keeping them in the L1 cache. If they are not wanted, it reads nothing and gives zeros.
DEVICE uint4 loadOnce(const void* p, bool wanted) {
  uint4 v = {};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(p), "r"(int(wanted))
      : "memory");
  return v;
}

// Rounds two floats to BF16, and returns them as a "pair": one word, with `low` in its lower half.
DEVICE u32 packBF16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The inverse of packBF16. A BF16 is the upper half of a float:
//
//   pair                [ high | low  ]
//   pair << 16          [ low  | 0000 ]
//   pair & 0xffff0000   [ high | 0000 ]
DEVICE float2 unpackBF16(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }

DEVICE float4 unpackBF16(uint2 pairs) {
  const float2 low = unpackBF16(pairs.x), high = unpackBF16(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

// Returns a * b + c for each half of three pairs.
DEVICE u32 fmaPairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// sm_80 has no plain multiplication of BF16, so this adds -0, which changes no product.
DEVICE u32 multiplyPairs(u32 a, u32 b) { return fmaPairs(a, b, 0x80008000); }

DEVICE float4 loadVec4(const bf16* p) { return unpackBF16(*reinterpret_cast<const uint2*>(p)); }
DEVICE void storeVec4(bf16* p, float4 x) { *reinterpret_cast<uint2*>(p) = {packBF16(x.x, x.y), packBF16(x.z, x.w)}; }

// Each works on every channel: factor * x, and factor * x + y with one rounding.
DEVICE float4 scaleVec4(float factor, float4 x) { return {factor * x.x, factor * x.y, factor * x.z, factor * x.w}; }
DEVICE float4 fmaVec4(float factor, float4 x, float4 y) {
  return {fmaf(factor, x.x, y.x), fmaf(factor, x.y, y.y), fmaf(factor, x.z, y.z), fmaf(factor, x.w, y.w)};
}

// Selectors for __byte_perm(a, b, selector), which take one half of each word:
//
//   a = [ a1 | a0 ]    kLowHalves  -> [ b0 | a0 ]
//   b = [ b1 | b0 ]    kHighHalves -> [ b1 | a1 ]
constexpr u32 kLowHalves = 0x5410, kHighHalves = 0x7632;

// Eight consecutive channels, as floats. As BF16 they are 16 bytes, the widest load or store, so rows are moved in such
// units. In all kernels, "vector" and `vec` mean eight channels, and `vec4` four.
struct Vec8 {
  float at[8];

  // Takes four pairs of BF16, each as unpackBF16 does.
  static DEVICE Vec8 of(uint4 v) {
    const u32 pairs[] = {v.x, v.y, v.z, v.w};
    Vec8 o;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      o.at[2 * i] = __uint_as_float(pairs[i] << 16);
      o.at[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000);
    }
    return o;
  }
  static DEVICE Vec8 load(const bf16* p) { return of(*reinterpret_cast<const uint4*>(p)); }
  static DEVICE Vec8 load(const float* p) {
    const float4 a = reinterpret_cast<const float4*>(p)[0], b = reinterpret_cast<const float4*>(p)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
  DEVICE void store(bf16* p) const {
    *reinterpret_cast<uint4*>(p) = {packBF16(at[0], at[1]), packBF16(at[2], at[3]), packBF16(at[4], at[5]),
                                    packBF16(at[6], at[7])};
  }
  DEVICE void store(float* p) const {
    reinterpret_cast<float4*>(p)[0] = {at[0], at[1], at[2], at[3]};
    reinterpret_cast<float4*>(p)[1] = {at[4], at[5], at[6], at[7]};
  }
  DEVICE void add(float weight, const Vec8& other) {
#pragma unroll
    for (int i = 0; i < 8; i++) at[i] = fmaf(weight, other.at[i], at[i]);
  }
  DEVICE float squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) sum = fmaf(at[i], at[i], sum);
    return sum;
  }
};

DEVICE float exp2Fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Maps floats to unsigned integers in the same order, all above 0, so that integer maxima and atomics work on them. The
// caller must replace NaN.
//
//   positive   0 xxxxxxx  ->  1  xxxxxxx   above all negative numbers
//   negative   1 xxxxxxx  ->  0 ~xxxxxxx   the larger the magnitude, the lower
DEVICE u32 orderedBits(float x) {
  const u32 bits = __float_as_uint(x + 0.0f);  // -0 becomes +0
  return bits & 0x80000000 ? ~bits : bits | 0x80000000;
}

DEVICE float fromOrderedBits(u32 key) { return __uint_as_float(key & 0x80000000 ? key & 0x7fffffff : ~key); }

// As orderedBits, with NaN as -infinity.
DEVICE u32 scoreKey(float score) { return orderedBits(fmaxf(score, -infinity())); }

// Value i of the SplitMix64 stream that starts at a seed, as ops.Hash.
DEVICE u64 hash(u64 seed, u64 i) {
  u64 z = seed + (i + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// Reductions give their result to every thread that takes part, and combine in a fixed order.
struct Sum {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Reduces over the lanes whose numbers differ only in the bits from kFirst up to, but not, kEnd. So <1, 4> reduces
// each four neighbouring lanes, and <4> the eight lanes that are equal modulo 4.
template <int kFirst = 1, int kEnd = 32, class T, class Op>
DEVICE T reduceLanes(T x, Op op) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) x = op(x, __shfl_xor_sync(kAllLanes, x, bit));
  return x;
}

// Reduces over the block, all of which must call it. Zero must be neutral for op.
template <class T, class Op>
DEVICE T reduceBlock(T x, Op op) {
  __shared__ T parts[32];
  x = reduceLanes(x, op);
  if (laneId() == 0) parts[threadIdx.x / 32] = x;
  __syncthreads();
  x = laneId() < blockDim.x / 32 ? parts[laneId()] : T(0);
  __syncthreads();
  return reduceLanes(x, op);
}

// Returns the sum over this lane and those below it.
DEVICE int scanLanes(int x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, x, distance);
    if (laneId() >= distance) x += below;
  }
  return x;
}
