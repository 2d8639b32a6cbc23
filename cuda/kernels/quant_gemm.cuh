// Quantised weights: their scales, and how they are dequantised to BF16 in registers.
//
// A "chunk" is 16 bytes of a row of weights, and a "pair" is two neighbouring channels as BF16 in one word. Chunks of 8
// bits keep their published order. In one of 4 bits, quant_gemm_repack has put channels 8i + 2w and 8i + 2w + 1 in the
// halves of word w, as its pair i, which is what lane (g, w) gives to the tensor core.
//
// Shape: that of gemm.cuh, and
//   kFormat         as ops.Format
//   kBand, kGroup   the rows and the channels of a block of weights that shares a scale. In NVFP4 a block is 32
//                   channels, and its "scale" is two bytes: the e4m3 scales of its halves
//   kZeros          each block has a zero point
//   kBundled        quant_gemm_repack_scales has interleaved the scales, and the zero points, of each eight rows
//   kF16Scales      scales of two bytes are F16, and not BF16
#pragma once
#include "fp8.cuh"
#include "gemm.cuh"

enum { kFP8 = 1, kMXFP4, kInt4, kInt8, kNVFP4 = 6, kMXFP8 };

DEVICE float halfToFloat(u32 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}

// Returns a & b | c in one instruction. With two constants, the compiler would take two.
DEVICE u32 andOr(u32 a, u32 b, u32 c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE u32 wordOf(uint4 chunk, int i) { return i == 0 ? chunk.x : i == 1 ? chunk.y : i == 2 ? chunk.z : chunk.w; }

template <class Shape>
struct Quant {
  static constexpr int kK = Shape::kK, kFormat = Shape::kFormat, kBand = Shape::kBand, kGroup = Shape::kGroup;
  static constexpr bool kZeros = Shape::kZeros, kF16Scales = Shape::kF16Scales;
  static constexpr bool kBundled = Shape::kBundled;

  static constexpr bool kE2M1 = kFormat == kMXFP4 || kFormat == kNVFP4, kE4M3 = kFormat == kFP8 || kFormat == kMXFP8;
  static constexpr bool kPowerScales = kFormat == kMXFP4 || kFormat == kMXFP8;

  static constexpr int kBits = kE2M1 || kFormat == kInt4 ? 4 : 8, kChunkK = 128 / kBits;
  static constexpr int kRowBytes = kK * kBits / 8, kInRowBytes = 2 * kK;
  static constexpr int kBands = ceilDiv(Gemm<Shape>::kWeightRows, kBand), kBlocks = ceilDiv(kK, kGroup);
  static constexpr int kScaleBytes = kFormat == kFP8 ? 4 : kPowerScales ? 1 : 2;

  static_assert(kK % 32 == 0 && kGroup % 32 == 0, "a chunk has one scale");

  // FP8 and FP4 become BF16 by moving their bits alone, which leaves the exponent's bias wrong: they are too small by
  // 2^120 and 2^126. The scale makes up for 2^64 and 2^70 of that, about as much as it can hold, and this factor on the
  // sum for the rest.
  static constexpr float kSumFactor = kE4M3 || kE2M1 ? 0x1p56f : 1;

  // NVFP4 has a second factor for each row of weights, which multiplies its sums. So no weight is ever rounded.
  static DEVICE float rowScale(const Gemm<Shape>& p, int expert, int row) {
    return kFormat == kNVFP4 ? p.rowScales[expert * Gemm<Shape>::kWeightRows + row] : 1;
  }

  // A block's scale as dequantize takes it. Both halves of a word are the same, but in NVFP4.
  //
  //            factor         offset
  //   FP8      scale * 2^64
  //   MXFP4    scale * 2^70                   the stored byte plus 70 becomes the exponent field, bits 14 to 7
  //   MXFP8    scale * 2^64                   likewise, plus 64
  //   NVFP4    scales * 2^70                  the lower half is for the block's first 16 channels
  //   Int4     scale          -(128 + zero)
  //   Int8     scale          2^23 + zero, as one float
  struct Scale {
    u32 factor, offset;
  };

  // A block's scale as it lies in memory. It is loaded ahead of its use.
  struct StoredScale {
    u32 bits, zero;

    // Returns a scale of two bytes.
    DEVICE float value() const {
      float scale = __uint_as_float(bits << 16);
      if (kF16Scales) scale = halfToFloat(bits);
      return scale;
    }

    DEVICE Scale prepared() const {
      constexpr u32 kBothHalves = 0x00010001;
      if (kPowerScales) return {min(bits + (kE2M1 ? 70 : 64), 255) * (kBothHalves << 7)};
      if (kFormat == kNVFP4) {
        const auto powerOfTwo = [](u32 exponent) { return (127 + exponent) * (kBothHalves << 7); };
        return {multiplyPairs(multiplyPairs(spreadFP8<0>(bits), powerOfTwo(120)), powerOfTwo(70))};
      }
      const u32 offset = kFormat == kInt8 ? 0x4b000000 + zero : (0xc300 + zero) * kBothHalves;
      if (kScaleBytes == 2 && !kF16Scales) return {bits * kBothHalves, offset};
      const float factor = kF16Scales ? value() : __uint_as_float(bits) * 0x1p64f;
      return {packBF16(factor, factor), offset};
    }
  };

  // The scales of one row of weights.
  struct ScaleRow {
    u32 first;

    DEVICE ScaleRow(int expert, int row)
        : first(kBundled ? (u32(expert) * kBands + (row & ~7)) * kBlocks + (row & 7)
                         : (u32(expert) * kBands + row / kBand) * kBlocks) {}

    // Returns the place of a channel's scale in the table. Past K it gives the last block's.
    DEVICE u32 index(int channel) const { return first + min(channel / kGroup, kBlocks - 1) * (kBundled ? 8 : 1); }

    // Returns a channel's scale, or that of so many blocks further.
    DEVICE StoredScale at(const Gemm<Shape>& p, int channel, int further = 0) const {
      const u64 i = u64(index(channel)) + further * (kBundled ? 8 : 1);
      const u32 bits = kScaleBytes == 4   ? static_cast<const u32*>(p.scales)[i]
                       : kScaleBytes == 2 ? static_cast<const bf16*>(p.scales)[i]
                                          : static_cast<const unsigned char*>(p.scales)[i];
      return {bits, kZeros ? p.zeros[i] : 8u};
    }
  };

  // Returns pair i of a word of Int4, less the zero point. In BF16, 128 is 0x4300, and its last bit is worth 1:
  //
  //   0 10000110 000qqqq  =  128 + q
  //
  // An fma by 1 (0x3f80) then adds the offset, -(128 + zero).
  static DEVICE u32 centred(u32 word, int i, Scale scale) {
    return fmaPairs(andOr(word >> 4 * i, 0x000f000f, 0x43004300), 0x3f803f80, scale.offset);
  }

  // Returns pair i of a word's weights, given their prepared scale.
  static DEVICE u32 dequantize(u32 word, int i, Scale scale) {
    if constexpr (kE4M3) {
      return multiplyPairs(i ? spreadFP8<2>(word) : spreadFP8<0>(word), scale.factor);
    } else if constexpr (kE2M1) {
      // quant_gemm_repack has laid out each half as follows, where pair i has the exponent Ei ei, the mantissa mi and
      // the sign si. A primed sign belongs to the other half.
      //
      //   stored                     s0 E2 e2 m2 E1 e1 m1 E0 e0 m0 s2' m3 s3 s1' E3 e3
      //   rotated by 3i, & 0x81c0    si  0  0  0  0  0  0 Ei ei mi  0   0  0  0   0  0
      //
      // That serves pairs 0 to 2. Pair 3 lies in the gaps, from which one product makes three shifts, by 2, 7 and 12:
      //
      //   & 0x001b, * 0x1084         s3  0 E3 e3 m3 s3  0 E3 e3 m3 s3   0 E3 e3   0 m3'
      const u32 moved = i < 3 ? __funnelshift_r(word, word, 3 * i) : (word & 0x001b001b) * 0x1084;
      const u32 factor = kFormat == kNVFP4 ? __byte_perm(scale.factor, 0, i < 2 ? 0x1010 : 0x3232) : scale.factor;
      return multiplyPairs(moved & 0x81c081c0, factor);
    } else if constexpr (kFormat == kInt4) {
      return multiplyPairs(centred(word, i, scale), scale.factor);
    } else {
      // In float, 2^23 is 0x4b000000, and its last bit is worth 1. Flipping a signed byte's top bit adds 128 to it:
      //
      //   [ 0x4b | 0x00 | 0x00 | q ^ 0x80 ]  =  2^23 + 128 + q
      const float offset = kZeros ? __uint_as_float(scale.offset) : 0x1p23f + 128;
      const auto value = [&](int byte) {
        return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 + byte)) - offset;
      };
      return multiplyPairs(packBF16(value(2 * i), value(2 * i + 1)), scale.factor);
    }
  }

  // Returns channels 8i to 8i + 7 of a chunk.
  static DEVICE uint4 dequantizeVec8(uint4 chunk, int i, Scale scale) {
    const auto pair = [&](int j) {
      return kBits == 4 ? dequantize(wordOf(chunk, j), i, scale)
                        : dequantize(wordOf(chunk, 2 * i + j / 2), j % 2, scale);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};
