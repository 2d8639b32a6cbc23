// GGML's blocks (ops.BlockType), decoded from shared memory, where they lie as in a GGUF file. ops/blocks_decode.go
// lists each type's fields.
//
// A lane decodes a "group" of 32 consecutive weights, which is a whole block or an eighth of a super-block. Each type
// only collects the group's codes and scales. Group then gives every weight its exact value, rounded once to BF16.
#pragma once
#include "quant_gemm.cuh"

enum { kQ4_0 = 2, kQ4_1, kQ5_0 = 6, kQ5_1, kQ8_0, kQ2_K = 10, kQ3_K, kQ4_K, kQ5_K, kQ6_K };
enum { kIQ4_NL = 20, kIQ4_XS = 23, kBlockBF16 = 30, kBlockMXFP4 = 39 };

// Decoded weights are too small by this factor, which their sums make up for.
constexpr float kBlockSumFactor = 0x1p56f;

constexpr u32 kEachByte = 0x01010101;

// Returns the largest power of two, up to 16, that divides some numbers, given their bitwise or.
DEVICE constexpr int alignmentOf(u64 bits) { return int((bits | 16) & -(bits | 16)); }

// A block, whose address is a multiple of kAlign. That may be as little as 1.
template <int kAlign>
struct StoredBlock {
  const unsigned char* bytes;

  DEVICE float half(int at) const {
    return halfToFloat(kAlign > 1 ? *reinterpret_cast<const unsigned short*>(bytes + at)
                                  : bytes[at] | bytes[at + 1] << 8);
  }

  // Returns n words from byte kField + 16 vec on. If they are not aligned, it reads up to four bytes past them.
  template <int kField, int n>
  DEVICE Array<u32, n> words(int vec = 0) const {
    constexpr int kFieldAlign = alignmentOf(kAlign | kField | 4 * n);
    const unsigned char* from = bytes + kField + 16 * vec;
    if constexpr (kFieldAlign >= 4) {
      struct alignas(kFieldAlign) Aligned : Array<u32, n> {};
      const Aligned all = *reinterpret_cast<const Aligned*>(from);
      return all;
    } else {
      const u32 skew = sharedAddress(from) % 4;
      const u32* aligned = reinterpret_cast<const u32*>(from - skew);
      Array<u32, n> all;
#pragma unroll
      for (int i = 0; i < n; i++) all.at[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * skew);
      return all;
    }
  }
};

// A weight is its code, an unsigned byte, times the scale of its half of the group, plus that half's offset.
struct Group {
  u32 codes[8] = {};
  float scales[2], offsets[2];

  // As the third byte of a float, a code is worth code * 2^-133, be that subnormal or not:
  //
  //   0 0000000c ccccccc0 00000000 0000000
  //
  // The scale makes up for 2^77 of that, and kBlockSumFactor for the rest.
  DEVICE void setScale(int half, float scale, float offset) {
    scales[half] = scale * 0x1p77f, offsets[half] = offset * (1 / kBlockSumFactor);
  }
  DEVICE void setScales(float scale, float offset) { setScale(0, scale, offset), setScale(1, scale, offset); }

  // Gives each code kBits more bits, from bit kTo on. They lie from bit `shift` on in its own one of 32 bytes.
  template <int kBits, int kTo>
  DEVICE void addBits(const Array<u32, 8>& bytes, int shift) {
    constexpr u32 kMask = (((1 << kBits) - 1) << kTo) * kEachByte;
#pragma unroll
    for (int i = 0; i < 8; i++) codes[i] |= __funnelshift_r(bytes.at[i], bytes.at[i], shift - kTo) & kMask;
  }

  // Takes the low halves of 16 bytes, and then their high halves.
  DEVICE void addNibbles(const Array<u32, 4>& bytes) {
#pragma unroll
    for (int i = 0; i < 8; i++) codes[i] |= bytes.at[i % 4] >> i / 4 * 4 & 15 * kEachByte;
  }

  // Takes a fifth bit for each code. The product has four copies of four bits, seven places apart:
  //
  //   ...dcba...dcba...dcba...dcba....  &  0x10101010  =  000d0000 000c0000 000b0000 000a0000
  DEVICE void addFifthBits(u32 bits) {
#pragma unroll
    for (int i = 0; i < 8; i++) codes[i] |= (bits >> 4 * i & 15) * 0x02040810 & 16 * kEachByte;
  }

  // As addNibbles, but each nibble picks a signed byte from a table. Its code is that plus 128.
  DEVICE void lookUpNibbles(const Array<u32, 4>& bytes, uint4 table) {
    constexpr u32 kSigns = 128 * kEachByte;
    // A prmt picks from eight bytes for each of four nibbles. Their top bits then choose between two such picks.
    const auto lookUp = [&](u32 nibbles) {
      const u32 low = __byte_perm(table.x ^ kSigns, table.y ^ kSigns, nibbles & 0x7777);
      const u32 high = __byte_perm(table.z ^ kSigns, table.w ^ kSigns, nibbles & 0x7777);
      return __byte_perm(low, high, 0x3210 | (nibbles >> 1 & 0x4444));
    };
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32 first = lookUp(bytes.at[i]), second = lookUp(bytes.at[i] >> 16);
      codes[i] = __byte_perm(first, second, 0x6420), codes[4 + i] = __byte_perm(first, second, 0x7531);
    }
  }

  // Returns weights 8i to 8i + 7.
  DEVICE uint4 vec(int i) const {
    const auto weight = [&](int j) {
      const float code = __uint_as_float(__byte_perm(codes[2 * i + j / 4], 0, 0x4044 + j % 4 * 0x100));
      return fmaf(code, scales[i / 2], offsets[i / 2]);
    };
    const auto pair = [&](int j) { return packBF16(weight(2 * j), weight(2 * j + 1)); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

// A group of the unquantised rows that may be stacked with quantised ones.
struct BF16Group {
  Array<u32, 16> pairs;

  DEVICE uint4 vec(int i) const {
    const auto pair = [&](int j) { return multiplyPairs(pairs.at[4 * i + j], (127 - 56) * 0x00800080); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

// Tables of 16 signed bytes:
//
//   IQ4       -127 -104 -83 -65 -49 -35 -22 -10   1  13  25  38  53  69  89 113
//   2 e2m1       0    1   2   3   4   6   8  12   0  -1  -2  -3  -4  -6  -8 -12
DEVICE uint4 nonLinearLevels() { return {0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535}; }
DEVICE uint4 doubledE2M1() { return {0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc}; }

// Decodes a block of 32 weights.
template <int kType, int kAlign>
DEVICE Group decodeBlock(StoredBlock<kAlign> block) {
  Group group;
  // MXFP4's first byte is the exponent of a float, and its table is doubled.
  const float scale = kType == kBlockMXFP4 ? __uint_as_float(block.bytes[0] << 23) * 0.5f : block.half(0);
  if constexpr (kType == kQ4_0) {
    group.addNibbles(block.template words<2, 4>());
    group.setScales(scale, -8 * scale);
  } else if constexpr (kType == kQ4_1) {
    group.addNibbles(block.template words<4, 4>());
    group.setScales(scale, block.half(2));
  } else if constexpr (kType == kQ5_0 || kType == kQ5_1) {
    constexpr int kCodes = kType == kQ5_0 ? 2 : 4;
    group.addFifthBits(block.template words<kCodes, 1>().at[0]);
    group.addNibbles(block.template words<kCodes + 4, 4>());
    group.setScales(scale, kType == kQ5_0 ? -16 * scale : block.half(2));
  } else if constexpr (kType == kQ8_0) {
    const auto codes = block.template words<2, 8>();
#pragma unroll
    for (int i = 0; i < 8; i++) group.codes[i] = codes.at[i] ^ 128 * kEachByte;
    group.setScales(scale, -128 * scale);
  } else if constexpr (kType == kIQ4_NL) {
    group.lookUpNibbles(block.template words<2, 4>(), nonLinearLevels());
    group.setScales(scale, -128 * scale);
  } else {
    static_assert(kType == kBlockMXFP4, "the type has no decoder");
    group.lookUpNibbles(block.template words<1, 4>(), doubledE2M1());
    group.setScales(scale, -128 * scale);
  }
  return group;
}

// Decodes group j of a super-block.
template <int kType, int kAlign>
DEVICE Group decodeSuperBlock(StoredBlock<kAlign> block, int j) {
  Group group;
  const unsigned char* bytes = block.bytes;
  const int crumbVec = j / 4 * 2, crumbShift = j % 4 * 2;  // each 32 bytes of two-bit codes hold four groups
  if constexpr (kType == kQ2_K) {
    group.addBits<2, 0>(block.template words<16, 8>(crumbVec), crumbShift);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int both = bytes[2 * j + half];
      group.setScale(half, block.half(80) * (both & 15), -block.half(82) * (both >> 4));
    }
  } else if constexpr (kType == kQ3_K) {
    group.addBits<2, 0>(block.template words<32, 8>(crumbVec), crumbShift);
    group.addBits<1, 2>(block.template words<0, 8>(), j);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int low = bytes[96 + j % 4 * 2 + half] >> j / 4 * 4 & 15;
      const int high = bytes[104 + j % 2 * 2 + half] >> j / 2 * 2 & 3;
      const float scale = block.half(108) * ((low | high << 4) - 32);
      group.setScale(half, scale, -4 * scale);
    }
  } else if constexpr (kType == kQ4_K || kType == kQ5_K) {
    constexpr int kNibbles = kType == kQ4_K ? 16 : 48;
    group.addBits<4, 0>(block.template words<kNibbles, 8>(j / 2 * 2), j % 2 * 4);
    if constexpr (kType == kQ5_K) group.addBits<1, 4>(block.template words<16, 8>(), j);
    // The first four groups' scales are the low six bits of word 1's bytes, and their minimums those of word 2's. The
    // other groups have the top two bits of those bytes, and the nibbles of word 3's.
    const auto head = block.template words<0, 4>();
    const auto sixBits = [&](int word) {
      const u32 own = head.at[word] >> j % 4 * 8, nibble = head.at[3] >> (j % 4 * 8 + 4 * (word - 1)) & 15;
      return float(j < 4 ? own & 63 : nibble | (own >> 2 & 48));
    };
    group.setScales(halfToFloat(head.at[0]) * sixBits(1), -halfToFloat(head.at[0] >> 16) * sixBits(2));
  } else if constexpr (kType == kQ6_K) {
    group.addBits<4, 0>(block.template words<0, 8>(j / 4 * 4 + j % 2 * 2), (j & 2) * 2);
    group.addBits<2, 4>(block.template words<128, 8>(crumbVec), crumbShift);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float scale = block.half(208) * static_cast<signed char>(bytes[192 + 2 * j + half]);
      group.setScale(half, scale, -32 * scale);
    }
  } else {
    static_assert(kType == kIQ4_XS, "the type has no decoder");
    group.lookUpNibbles(block.template words<8, 4>(j), nonLinearLevels());
    const auto head = block.template words<0, 2>();
    const int low = head.at[1] >> 4 * j & 15, high = head.at[0] >> (16 + 2 * j) & 3;
    const float scale = halfToFloat(head.at[0]) * ((low | high << 4) - 32);
    group.setScales(scale, -128 * scale);
  }
  return group;
}
