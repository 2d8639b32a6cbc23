// What the attention kernels share: their operands, and the work on a token before it attends.
//
// Constants: kHeads, kKVHeads, kHeadDim; kQKNorm; kPageSize.
#pragma once
#include "mma.cuh"

static_assert(kHeadDim % 16 == 0 && kHeadDim <= 256, "a head's halves are whole octets, for at most 16 lanes");
static_assert(kPageSize == 16, "a page is one side of a tensor-core product");

enum { kNoNorm, kNormEachHead, kNormAllHeads };
constexpr int kGroup = kHeads / kKVHeads, kTokenWidth = (kHeads + 2 * kKVHeads) * kHeadDim;
constexpr int kPageElements = kPageSize * kHeadDim;  // of one head

// As ops.Attention. Heads are numbered through a row of qkv: queries, keys, values.
struct Attention {
  const int *tokens, *decodes, *chunks;
  const int *positions, *cacheSlots, *starts, *pageStarts, *pages;
  bf16* qkv;
  const float *qNorm, *kNorm, *rotary;
  bf16 *keys, *values, *out;
  float eps;
  float scale;  // of the scores, times log2(e)

  DEVICE bf16* head(int token, int h) const { return qkv + u64(token) * kTokenWidth + h * kHeadDim; }

  // Returns where a token's key or value head goes.
  DEVICE bf16* cached(int slot, int h) const {
    const u64 row = (u64(slot / kPageSize) * kKVHeads + (h - kHeads) % kKVHeads) * kPageSize + slot % kPageSize;
    return (h < kHeads + kKVHeads ? keys : values) + row * kHeadDim;
  }
};

DEVICE u64 pageOffset(int page, int kvHead) { return (u64(page) * kKVHeads + kvHead) * kPageElements; }

// Returns the factors that normalise all of a token's queries (x) and keys (y) together. The whole block calls it.
DEVICE float2 jointNorms(const Attention& a, int token) {
  if (kQKNorm != kNormAllHeads) return {};
  const auto factor = [&](int firstHead, int width) {
    float squares = 0;
    for (int k = 8 * threadIdx.x; k < width; k += 8 * blockDim.x) {
      squares += Octet::load(a.head(token, firstHead) + k).squares();
    }
    return rsqrtf(reduceBlock(squares, Sum()) / width + a.eps);
  };
  const float queries = factor(0, kHeads * kHeadDim);
  return {queries, factor(kHeads, kKVHeads * kHeadDim)};
}

constexpr int kHeadLanes = kHeadDim > 128 ? 16 : kHeadDim > 64 ? 8 : kHeadDim > 32 ? 4 : kHeadDim / 16;

// One lane's part in normalising and rotating a head: an octet of each half. kHeadLanes lanes take a head together.
// What it loads when it is made does not depend on the kernel before.
class HeadRotation {
  int h, k;
  bool active, rotates;
  Octet cosines, sines, weights[2];

 public:
  // A negative h stands for no head.
  DEVICE HeadRotation(const Attention& a, int position, int h) : h(h), k(threadIdx.x % kHeadLanes * 8) {
    active = h >= 0 && k < kHeadDim / 2;
    rotates = active && h < kHeads + kKVHeads;
    if (!rotates) return;
    cosines = Octet::load(a.rotary + u64(position) * kHeadDim + k);
    sines = Octet::load(a.rotary + u64(position) * kHeadDim + kHeadDim / 2 + k);
    if (kQKNorm == kNoNorm) return;
    const float* weight = h < kHeads ? a.qNorm : a.kNorm;
    if (kQKNorm == kNormAllHeads) weight += (h < kHeads ? h : h - kHeads) * kHeadDim;
    weights[0] = Octet::load(weight + k);
    weights[1] = Octet::load(weight + kHeadDim / 2 + k);
  }

  // Values pass through unchanged. The whole warp calls it.
  DEVICE void apply(const Attention& a, int token, float2 joint, bf16* to) const {
    Octet x = {}, y = {};
    if (active) x = Octet::load(a.head(token, h) + k), y = Octet::load(a.head(token, h) + kHeadDim / 2 + k);
    float factor = h < kHeads ? joint.x : joint.y;
    if (kQKNorm == kNormEachHead) {
      factor = rsqrtf(reduceLanes<1, kHeadLanes>(x.squares() + y.squares(), Sum()) / kHeadDim + a.eps);
    }
    if (rotates) {
#pragma unroll
      for (int i = 0; i < 8; i++) {
        float first = x.at[i], second = y.at[i];
        if (kQKNorm != kNoNorm) first = first * factor * weights[0].at[i], second = second * factor * weights[1].at[i];
        x.at[i] = fmaf(first, cosines.at[i], -second * sines.at[i]);
        y.at[i] = fmaf(second, cosines.at[i], first * sines.at[i]);
      }
    }
    if (active) x.store(to + k), y.store(to + kHeadDim / 2 + k);
  }
};
