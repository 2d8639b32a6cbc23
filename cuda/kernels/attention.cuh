// What the kernels of grouped-query attention (ops.Attention) share: their operands, and the QK norm and RoPE that come
// before a token attends.
//
// Shape: that of kv_cache.cuh, and
//   kHeadDim
//   kRotaryDim   the first channels of a head, which RoPE rotates; channel i pairs with i + kRotaryDim / 2
//   kQKNorm      whether queries and keys get an RMSNorm, and over what
//   kNormValues  with kNormEachHead, values get one too, with no weights
//   kKeysAsValues  qkv has no values, and the keys stand for them
//   kValueDim    the output channels of a head that one block computes; a head of 512 takes two blocks
//   kGated       each output channel is multiplied by the sigmoid of a gate
//   kSinks       each head's softmax has one more score, whose value is zero
#pragma once
#include "activation.cuh"
#include "kv_cache.cuh"

enum { kNoNorm, kNormEachHead, kNormAllHeads };

// As ops.Attention. Heads are numbered through a row of qkv: queries, keys, values, gates.
template <class Shape>
struct Attention : Batch {
  using Cache = KVCache<Shape>;
  using Cached = typename Cache::Cached;
  static constexpr int kHeads = Shape::kHeads, kKVHeads = Shape::kKVHeads, kHeadDim = Shape::kHeadDim;
  static constexpr int kRotaryDim = Shape::kRotaryDim;
  static constexpr bool kGated = Shape::kGated;

  static_assert(kHeadDim % 16 == 0 && kHeadDim <= 512, "a head's halves are whole vectors, for at most 32 lanes");
  static_assert(kRotaryDim % 16 == 0 && kRotaryDim <= kHeadDim, "channels are rotated in pairs of vectors");

  static constexpr int kAbsentHeads = Shape::kKeysAsValues ? kKVHeads : 0;
  static constexpr int kTokenWidth = ((kGated ? 2 : 1) * kHeads + 2 * kKVHeads - kAbsentHeads) * kHeadDim;
  static constexpr int kPageElements = kPageSize * kHeadDim;  // of one head
  // The lanes that take one head together in HeadRope.
  static constexpr int kHeadLanes = kHeadDim > 256   ? 32
                                    : kHeadDim > 128 ? 16
                                    : kHeadDim > 64  ? 8
                                    : kHeadDim > 32  ? 4
                                                     : kHeadDim / 16;

  bf16* qkv;  // [tokens, kTokenWidth]
  const float *qNorm, *kNorm;
  const float* ropeTable;  // [positions, kRotaryDim]: cosines, then sines
  Cached *keys, *values;   // [pages, kKVHeads, kPageSize, kHeadDim]
  bf16* out;               // [tokens, kHeads, kHeadDim]
  float eps;
  float scale;         // of the scores, times log2(e)
  const float* sinks;  // [kHeads]
  float keyFactor, valueFactor;

  DEVICE bf16* head(int token, int h) const {
    return qkv + u64(token) * kTokenWidth + (h < kHeads + kKVHeads ? h : h - kAbsentHeads) * kHeadDim;
  }
  DEVICE const bf16* gates(int token, int query) const { return head(token, kHeads + 2 * kKVHeads + query); }

  // Returns where a token's key or value head goes.
  DEVICE Cached* cached(int slot, int h) const {
    const u64 row = (u64(slot / kPageSize) * kKVHeads + (h - kHeads) % kKVHeads) * kPageSize + slot % kPageSize;
    return (h < kHeads + kKVHeads ? keys : values) + row * kHeadDim;
  }

  // Returns where one head of a page starts in keys, and in values.
  static DEVICE u64 pageOffset(int page, int kvHead) { return (u64(page) * kKVHeads + kvHead) * kPageElements; }
};

// Returns the factors that normalise all of a token's queries (x) and keys (y) together. The whole block calls it.
template <class Shape>
DEVICE float2 jointNorms(const Attention<Shape>& a, int token) {
  constexpr int kHeads = Shape::kHeads, kKVHeads = Shape::kKVHeads, kHeadDim = Shape::kHeadDim;
  constexpr int kQKNorm = Shape::kQKNorm;
  if (kQKNorm != kNormAllHeads) return {};
  const auto factor = [&](int firstHead, int width) {
    float squares = 0;
    for (int k = 8 * threadIdx.x; k < width; k += 8 * blockDim.x) {
      squares += Vec8::load(a.head(token, firstHead) + k).squares();
    }
    return rsqrtf(reduceBlock(squares, Sum()) / width + a.eps);
  };
  const float queries = factor(0, kHeads * kHeadDim);
  return {queries, factor(kHeads, kKVHeads * kHeadDim)};
}

// One lane's part in the QK norm and RoPE of a head; kHeadLanes lanes take a head together. A lane has two vectors: in
// the rotary dimensions those that RoPE pairs, and in the NoPE dimensions two neighbours. The constructor loads only
// weights and tables, so it may run before pdlWait.
template <class Shape>
class HeadRope {
  using Op = Attention<Shape>;
  using Cache = KVCache<Shape>;
  using Cached = typename Cache::Cached;
  static constexpr int kHeads = Shape::kHeads, kKVHeads = Shape::kKVHeads, kHeadDim = Shape::kHeadDim;
  static constexpr int kRotaryDim = Shape::kRotaryDim, kQKNorm = Shape::kQKNorm;
  static constexpr bool kFP8Cache = Shape::kFP8Cache;
  static constexpr int kHeadLanes = Op::kHeadLanes;

  int h, k;
  bool active, rotates;
  Vec8 cosines, sines, weights[2];

  DEVICE bool isRotary() const { return kRotaryDim == kHeadDim || k < kRotaryDim / 2; }
  // Returns this lane's first or second vector of a head.
  template <class T>
  DEVICE T* vec(T* head, int which) const {
    return isRotary() ? head + which * kRotaryDim / 2 + k : head + 2 * k + 8 * which;
  }

 public:
  // A negative h stands for no head.
  DEVICE HeadRope(const Op& a, int position, int h) : h(h), k(threadIdx.x % kHeadLanes * 8) {
    active = h >= 0 && k < kHeadDim / 2;
    rotates = active && h < kHeads + kKVHeads;
    if (!rotates) return;
    if (isRotary()) {
      cosines = Vec8::load(a.ropeTable + u64(position) * kRotaryDim + k);
      sines = Vec8::load(a.ropeTable + u64(position) * kRotaryDim + kRotaryDim / 2 + k);
    }
    if (kQKNorm == kNoNorm) return;
    const float* weight = h < kHeads ? a.qNorm : a.kNorm;
    if (kQKNorm == kNormAllHeads) weight += (h < kHeads ? h : h - kHeads) * kHeadDim;
    weights[0] = Vec8::load(vec(weight, 0));
    weights[1] = Vec8::load(vec(weight, 1));
  }

  // Reads the head from qkv and writes it to `to`. A value head is not rotated. A query is stored as BF16,
  // and the others as the KV cache holds them. The whole warp calls it.
  DEVICE void apply(const Op& a, int token, float2 joint, void* to) const {
    Vec8 x = {}, y = {};
    if (active) {
      x = Vec8::load(vec(a.head(token, h), 0));
      y = Vec8::load(vec(a.head(token, h), 1));
    }
    float factor = h < kHeads ? joint.x : joint.y;
    if (kQKNorm == kNormEachHead) {
      factor = rsqrtf(reduceLanes<1, kHeadLanes>(x.squares() + y.squares(), Sum()) / kHeadDim + a.eps);
    }
    if (rotates) {
#pragma unroll
      for (int i = 0; i < 8; i++) {
        float first = x.at[i], second = y.at[i];
        if (kQKNorm != kNoNorm) {
          first = first * factor * weights[0].at[i];
          second = second * factor * weights[1].at[i];
        }
        x.at[i] = isRotary() ? fmaf(first, cosines.at[i], -second * sines.at[i]) : first;
        y.at[i] = isRotary() ? fmaf(second, cosines.at[i], first * sines.at[i]) : second;
      }
    } else if (Shape::kNormValues) {
#pragma unroll
      for (int i = 0; i < 8; i++) x.at[i] *= factor, y.at[i] *= factor;
    }
    if (!active) return;
    if (kFP8Cache && h >= kHeads) {
      const float cacheFactor = rotates ? a.keyFactor : a.valueFactor;
      Cache::store(vec(static_cast<Cached*>(to), 0), x, cacheFactor);
      Cache::store(vec(static_cast<Cached*>(to), 1), y, cacheFactor);
    } else {
      x.store(vec(static_cast<bf16*>(to), 0));
      y.store(vec(static_cast<bf16*>(to), 1));
    }
  }
};
