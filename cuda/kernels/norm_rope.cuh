// The norm and the RoPE of a head (steps 1 and 2 of ops.NormRoPE), in the registers of kLanes neighbouring lanes. They
// take its vectors by turns.
//
// Shape:
//   kDim                  the channels of a head
//   kLanes                a power of two
//   kNorm                 as ops.NormKind; kWeight and kBias follow it
//   kRotaryDim            0 for no RoPE; kTrailing, kInterleaved and kInverse are as in ops.Rotation
#pragma once
#include "base.cuh"

template <class Shape>
struct NormRope {
  static constexpr int kDim = Shape::kDim, kLanes = Shape::kLanes, kVecs = ceilDiv(kDim, 8 * kLanes);  // of each lane
  static constexpr int kRotaryDim = Shape::kRotaryDim, kPairs = kRotaryDim / 2;
  static constexpr int kFirstRotary = Shape::kTrailing ? kDim - kRotaryDim : 0;
  static constexpr bool kNormed = Shape::kNorm != 0, kCentred = Shape::kNorm == 2;
  static constexpr bool kOnlyRotates = !kNormed && !Shape::kWeight && !Shape::kBias;

  const float *weight, *bias, *ropeTable;
  float eps;

  // Returns the first channel of a lane's j-th vector, which may lie past the head's end.
  static DEVICE int channel(int j) { return 8 * (j * kLanes + laneId() % kLanes); }
  static DEVICE bool rotates(int j) {
    const bool anyLane = 8 * (j + 1) * kLanes > kFirstRotary && 8 * j * kLanes < kFirstRotary + kRotaryDim;
    return anyLane && channel(j) + 8 > kFirstRotary && channel(j) < kFirstRotary + kRotaryDim;
  }

  // The whole warp calls it. `spare` is shared memory for one head, which the lanes have finished reading.
  DEVICE void apply(Vec8 (&x)[kVecs], int position, float* spare) const {
    normalize(x);
    if (kRotaryDim == 0) return;
    if (!Shape::kInterleaved) {
#pragma unroll
      for (int j = 0; j < kVecs; j++) {
        if (rotates(j)) x[j].store(spare + channel(j));
      }
      __syncwarp();
    }
#pragma unroll
    for (int j = 0; j < kVecs; j++) {
      if (rotates(j)) x[j] = rotated(x[j], channel(j), ropeTable + u64(position) * kRotaryDim, spare);
    }
  }

 private:
  DEVICE void normalize(Vec8 (&x)[kVecs]) const {
    const auto meanOf = [&](auto term) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 8 * kVecs; i++) sum += channel(i / 8) < kDim ? term(x[i / 8].at[i % 8]) : 0;
      return reduceLanes<1, kLanes>(sum, Sum()) / kDim;
    };
    const float mean = kCentred ? meanOf([](float v) { return v; }) : 0;
    const float factor = kNormed ? rsqrtf(meanOf([&](float v) { return (v - mean) * (v - mean); }) + eps) : 1;
#pragma unroll
    for (int j = 0; j < kVecs; j++) {
      const int first = min(channel(j), kDim - 8);
      const Vec8 gains = Shape::kWeight ? Vec8::load(weight + first) : Vec8{};
      const Vec8 offsets = Shape::kBias ? Vec8::load(bias + first) : Vec8{};
#pragma unroll
      for (int i = 0; i < 8; i++) {
        float& v = x[j].at[i];
        v = (v - mean) * factor;
        if (Shape::kWeight) v *= gains.at[i];
        if (Shape::kBias) v += offsets.at[i];
      }
    }
  }

  static DEVICE Vec8 rotated(const Vec8& x, int firstChannel, const float* angles, const float* head) {
    Vec8 y = x;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int at = firstChannel + i - kFirstRotary;  // among the rotary dimensions
      if ((kRotaryDim % 8 != 0) && (at < 0 || at >= kRotaryDim)) continue;
      const bool second = Shape::kInterleaved ? i % 2 : at >= kPairs;
      const int pair = Shape::kInterleaved ? (firstChannel - kFirstRotary) / 2 + i / 2 : at - second * kPairs;
      const float other = Shape::kInterleaved ? x.at[i ^ 1] : head[kFirstRotary + pair + !second * kPairs];
      const float sine = angles[kPairs + pair];
      y.at[i] = fmaf(x.at[i], angles[pair], other * (second == Shape::kInverse ? -sine : sine));
    }
    return y;
  }
};
