// The formats of weights that gemv.cuh multiplies. A "slab" is 16 rows of weights, of which lane (g, t) has an upper
// and a lower one, as on the M side of an mma. A "chunk" is 16 bytes of a row.
//
// Each format is a "step": what a lane holds of kChannels channels of a slab, in registers. It has:
//
//   Input   the same channels of the input row, in shared memory. A whole warp stores them, a vector from each lane
//   Sums    a lane's accumulators. In lanes with t = 0, `of` gives the sum of the upper or the lower row
//   load    starts to load the warp's i-th step; past K it gives zeros
//   addTo   adds its products to the sums
//
// Shape: that of quant_gemm.cuh; kFP8In, if the input is cast to FP8; kPortable, as in fp8.cuh.
#pragma once
#include "fp8.cuh"
#include "mma_fp8.cuh"
#include "quant_gemm.cuh"

// As loadOnce, for bytes that the L2 cache should evict first. So the small operands of later kernels stay in it.
DEVICE uint4 loadEvictFirst(const void* p, bool wanted) {
  uint4 v = {};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %6; }"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(p), "r"(int(wanted)), "l"(evictFirst())
      : "memory");
  return v;
}

// Where a warp's share of a slab begins.
template <class Shape, int kBits>
struct Slab {
  static constexpr int kChunkK = 128 / kBits, kRowBytes = Shape::kK * kBits / 8;

  u32 expert, rows[2], channel;  // the lane's first
  const char* weights[2];

  DEVICE Slab(const Gemm<Shape>& p, int expert, int firstColumn, int firstChannel)
      : expert(expert), channel(firstChannel + laneId() % 4 * kChunkK) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      rows[half] = Gemm<Shape>::weightRow(firstColumn + laneId() / 4, half);
      const u64 row = u32(expert * Gemm<Shape>::kWeightRows + rows[half]);
      weights[half] = opaque(reinterpret_cast<const char*>(p.weight) + row * kRowBytes + channel / kChunkK * 16);
    }
  }

  // Loads the lane's i-th chunk of a row. The four lanes of the row take turns.
  template <int kStepChannels>
  DEVICE uint4 chunk(int half, int i) const {
    const bool inside = Shape::kK % kStepChannels == 0 || channel + 4 * kChunkK * i < Shape::kK;
    constexpr bool kWholeLines = kRowBytes % 128 == 0;  // or else another load will want the rest of a line
    return kWholeLines ? loadEvictFirst(weights[half] + 64 * i, inside) : loadOnce(weights[half] + 64 * i, inside);
  }
};

template <class Shape>
struct BF16Step {
  using Place = Slab<Shape, 16>;
  static constexpr int kChannels = 64;

  // The mma takes each chunk as it lies in registers, so its words 0 and 2 count as row g, and 1 and 3 as row g + 8.
  // Even columns have the inputs for the first, and odd ones those for the second.
  struct Input {
    alignas(16) uint2 halves[kChannels / 8][2];

    DEVICE void store(int vec, uint4 x) { *reinterpret_cast<uint4*>(halves[vec]) = {x.x, x.z, x.y, x.w}; }
  };

  struct Sums {
    float c[2][4] = {};

    DEVICE Sums(const Gemm<Shape>&, const Place&) {}
    DEVICE float of(int half) const { return c[half][0] + c[half][3]; }
  };

  uint4 chunks[2][2];

  DEVICE void load(const Gemm<Shape>&, const Place& slab, int step) {
#pragma unroll
    for (int i = 0; i < 4; i++) chunks[i / 2][i % 2] = slab.template chunk<kChannels>(i / 2, 2 * step + i % 2);
  }

  DEVICE void addTo(Sums& sums, const Input& in) const {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const uint2 b = in.halves[4 * i + laneId() % 4][laneId() / 4 % 2];
#pragma unroll
      for (int half = 0; half < 2; half++) mma(sums.c[half], chunks[half][i], b.x, b.y);
    }
  }
};

// FP8 weights and inputs. A step is a block of both their scales.
template <class Shape>
struct FP8Step {
  using Place = Slab<Shape, 8>;
  static constexpr int kChannels = 8 * kScaleVecs;

  struct Input {
    alignas(16) uint2 vecs[kScaleVecs];
    float scale;

    DEVICE void store(int vec, uint4 x) {
      float own;
      vecs[vec] = toFP8<Shape::kPortable>(Vec8::of(x), false, own);
      if (vec == 0) scale = own;
    }
  };

  struct Sums {
    float totals[2] = {};

    DEVICE Sums(const Gemm<Shape>&, const Place&) {}
    DEVICE float of(int half) const { return totals[half]; }
  };

  uint4 chunks[2][2];
  float scales[2];

  DEVICE void load(const Gemm<Shape>& p, const Place& slab, int step) {
    constexpr int kBands = ceilDiv(Gemm<Shape>::kWeightRows, Shape::kBand), kBlocks = ceilDiv(Shape::kK, kChannels);
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
      for (int i = 0; i < 2; i++) chunks[half][i] = slab.template chunk<kChannels>(half, 2 * step + i);
      const u32 first = (slab.expert * kBands + slab.rows[half] / Shape::kBand) * kBlocks + slab.channel / kChannels;
      scales[half] = (static_cast<const float*>(p.scales) + first)[step];
    }
  }

  DEVICE void addTo(Sums& sums, const Input& in) const {
    float c[4] = {};
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const uint4 upper = chunks[0][i], lower = chunks[1][i];
      const uint4 b = reinterpret_cast<const uint4*>(in.vecs)[4 * i + laneId() % 4];
      mmaRowsFP8<Shape::kPortable>(c, {upper.x, upper.y}, {lower.x, lower.y}, {b.x, b.y});
      mmaRowsFP8<Shape::kPortable>(c, {upper.z, upper.w}, {lower.z, lower.w}, {b.z, b.w});
    }
#pragma unroll
    for (int half = 0; half < 2; half++)
      sums.totals[half] = fmaf(c[2 * half], scales[half] * in.scale, sums.totals[half]);
  }
};

// Weights that are dequantised to BF16. Every column of the mma gets the input row. A step is a chunk for each of the
// four lanes of a row.
template <class Shape>
struct QuantStep {
  using Q = Quant<Shape>;
  using Place = Slab<Shape, Q::kBits>;
  static constexpr int kChannels = 4 * Q::kChunkK, kChunkVecs = Q::kChunkK / 8;

  struct Input {
    uint4 vecs[kChunkVecs][4];  // what the four lanes read at once lies together

    DEVICE void store(int vec, uint4 x) { vecs[vec % kChunkVecs][vec / kChunkVecs] = x; }
  };

  struct Sums {
    float c[4] = {}, factors[2];

    DEVICE Sums(const Gemm<Shape>& p, const Place& slab) {
#pragma unroll
      for (int half = 0; half < 2; half++) factors[half] = Q::kSumFactor * Q::rowScale(p, slab.expert, slab.rows[half]);
    }
    DEVICE float of(int half) const { return c[2 * half] * factors[half]; }
  };

  uint4 chunks[2];
  typename Q::StoredScale scales[2];

  DEVICE void load(const Gemm<Shape>& p, const Place& slab, int step) {
    // Where steps are whole blocks, their scales lie at constant distances too.
    constexpr bool kWhole = kChannels % Q::kGroup == 0 && Shape::kK % kChannels == 0;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      chunks[half] = slab.template chunk<kChannels>(half, step);
      const typename Q::ScaleRow row(slab.expert, slab.rows[half]);
      scales[half] =
          kWhole ? row.at(p, slab.channel, step * (kChannels / Q::kGroup)) : row.at(p, slab.channel + step * kChannels);
    }
  }

  DEVICE void addTo(Sums& sums, const Input& in) const {
    const auto upper = scales[0].prepared(), lower = scales[1].prepared();
#pragma unroll
    for (int i = 0; i < kChunkVecs; i++)
      mmaRows(sums.c, Q::dequantizeVec8(chunks[0], i, upper), Q::dequantizeVec8(chunks[1], i, lower),
              in.vecs[i][laneId() % 4]);
  }
};

template <class Shape>
DEVICE auto stepOfFormat() {
  if constexpr (Shape::kFP8In) return FP8Step<Shape>();
  else if constexpr (Shape::kFormat != 0) return QuantStep<Shape>();
  else return BF16Step<Shape>();
}
