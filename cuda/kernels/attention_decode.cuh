// A warp's part in attention_decode: it takes a page at a time, straight from global memory into registers. The 16 keys
// of a page are the M side of an mma, and up to eight query heads its N side.
//
// Shape: that of attention.cuh.
#pragma once
#include "attention.cuh"

template <class Shape>
struct DecodeWarp {
  using Cache = KVCache<Shape>;
  using Cached = typename Cache::Cached;
  static constexpr int kWindow = Shape::kWindow, kHeadDim = Shape::kHeadDim;
  static constexpr int kValueDim = Shape::kValueDim, kSlices = kHeadDim / kValueDim;
  static constexpr bool kFP8Cache = Shape::kFP8Cache;

  static constexpr int kTileHeads = 8, kVec4s = kValueDim / 4;
  static constexpr int kLoadVecs = kFP8Cache ? 2 : 1;  // in 16 bytes of the cache
  static constexpr int kKeyLoads = ceilDiv(kValueDim, 32 * kLoadVecs), kKeySteps = kKeyLoads * kLoadVecs;  // of a round
  static constexpr int kValueSteps = ceilDiv(kValueDim, 64);

  // Returns the vector of queries and keys that this lane has in a step.
  static DEVICE int keyVec(int step) { return (step / kLoadVecs * 4 + laneId() % 4) * kLoadVecs + step % kLoadVecs; }

  // An unnormalised output, with the largest score and the sum of weights behind it.
  struct Partial {
    float4 out[kTileHeads][kVec4s + 1];
    float2 weight[kTileHeads];
  };

  // What a lane holds of a page, of whose keys the token sees those from `hidden` up to `filled`, at least one.
  struct Page {
    int hidden, filled;
    const Cached* keys;  // the lane's first
    uint4 k[kKeyLoads][2], v[kValueSteps][4];

    // A place in a page. The lane's registers lie at constant distances from its first key and its first value.
    struct Place {
      int token, channel;

      DEVICE Place operator+(Place other) const { return {token + other.token, channel + other.channel}; }
      DEVICE int offset() const { return token * kHeadDim + channel; }
    };

    static DEVICE Place firstKey() { return {laneId() / 4, laneId() % 4 * 8 * kLoadVecs}; }
    static DEVICE Place firstValue() { return {laneId() % 4 * 2, laneId() / 4 * 8}; }
    DEVICE bool sees(int token) const { return token < filled && (!kWindow || token >= hidden); }

    // These visit each register with its distance, and whether it is wanted.
    template <class Visit>
    DEVICE void forKeys(int round, Visit visit) {
#pragma unroll
      for (int i = 0; i < 2 * kKeyLoads; i++) {
        const Place distance{i % 2 * 8, round * kValueDim + i / 2 * 32 * kLoadVecs};
        visit(k[i / 2][i % 2], distance,
              kHeadDim % (32 * kLoadVecs) == 0 || (firstKey() + distance).channel < kHeadDim);
      }
    }

    template <class Visit>
    DEVICE void forValues(Visit visit) {
#pragma unroll
      for (int i = 0; i < 4 * kValueSteps; i++) {
        const Place distance{i % 2 + i / 2 % 2 * 8, i / 4 * 64}, at = firstValue() + distance;
        visit(v[i / 4][i % 4], distance, sees(at.token) && at.channel < kValueDim);
      }
    }

    DEVICE void loadKeys(int round) {
      forKeys(round, [&](uint4& to, Place distance, bool wanted) { to = loadOnce(keys + distance.offset(), wanted); });
    }

    DEVICE void load(const Cached* pageKeys, const Cached* pageValues) {
      keys = opaque(pageKeys + firstKey().offset());
      loadKeys(0);
      const Cached* values = opaque(pageValues + firstValue().offset());
      forValues([&](uint4& to, Place distance, bool wanted) { to = Cache::load(values + distance.offset(), wanted); });
    }

    // Puts the token's own key and value in the last place.
    DEVICE void append(const Cached* key, const Cached* value) {
      forKeys(0, [&](uint4& to, Place distance, bool wanted) {
        const Place at = firstKey() + distance;
        if (wanted && at.token == filled - 1) to = *reinterpret_cast<const uint4*>(key + at.channel);
      });
      forValues([&](uint4& to, Place distance, bool wanted) {
        const Place at = firstValue() + distance;
        if (!wanted || at.token != filled - 1) return;
        if (kFP8Cache) to = widenFP8(*reinterpret_cast<const uint2*>(value + at.channel));
        else to = *reinterpret_cast<const uint4*>(value + at.channel);
      });
    }
  };

  // One warp's running softmax. It works transposed, with keys and channels as rows, so lane (g, t) has heads 2t and
  // 2t + 1.
  struct Softmax {
    float out[kValueSteps][4][4] = {};
    float largest[2] = {-infinity(), -infinity()}, total[2] = {};

    // query(step) returns this lane's vector.
    template <class Query>
    DEVICE void add(Page& page, Query query, float scale) {
      const int g = laneId() / 4;
      const auto sees = [&](int key) { return page.sees(key); };
      float s[4] = {};
#pragma unroll
      for (int step = 0; step < kSlices * kKeySteps; step++) {
        if (step > 0 && step % kKeySteps == 0) page.loadKeys(step / kKeySteps);
        const auto vec = [&](int half) {
          const uint4 x = page.k[step % kKeySteps / kLoadVecs][half];
          return kFP8Cache ? widenFP8(step % 2 ? uint2{x.z, x.w} : uint2{x.x, x.y}) : x;
        };
        mmaRows(s, vec(0), vec(1), query(step));
      }
      float keep[2];
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const float upper = sees(g) ? s[h] * scale : -infinity(), lower = sees(g + 8) ? s[2 + h] * scale : -infinity();
        const float top = fmaxf(largest[h], reduceLanes<4>(fmaxf(upper, lower), Max()));
        keep[h] = exp2Fast(largest[h] - top);
        s[h] = exp2Fast(upper - top), s[2 + h] = exp2Fast(lower - top);
        largest[h] = top;
        total[h] = fmaf(total[h], keep[h], s[h] + s[2 + h]);
      }

      // Word j of a lane's values holds two channels, which become rows g and g + 8 of mma j.
      const u32 p0 = transposeMatrix(packBF16(s[0], s[1])), p1 = transposeMatrix(packBF16(s[2], s[3]));
#pragma unroll
      for (int step = 0; step < kValueSteps; step++) {
#pragma unroll
        for (int j = 0; j < 4; j++) {
          const auto word = [&](int key) { return reinterpret_cast<const u32*>(&page.v[step][key])[j]; };
#pragma unroll
          for (int i = 0; i < 4; i++) out[step][j][i] *= keep[i % 2];
          mma(out[step][j],
              {__byte_perm(word(0), word(1), kLowHalves), __byte_perm(word(0), word(1), kHighHalves),
               __byte_perm(word(2), word(3), kLowHalves), __byte_perm(word(2), word(3), kHighHalves)},
              p0, p1);
        }
      }
    }

    DEVICE void store(Partial& to) const {
      const int g = laneId() / 4, t = laneId() % 4;
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const float sum = reduceLanes<4>(total[h], Sum());
        if (g == 0) to.weight[2 * t + h] = {largest[h], sum};
#pragma unroll
        for (int i = 0; i < 2 * kValueSteps; i++) {
          const int vec4 = i / 2 * 16 + 2 * g + i % 2;
          const float *first = out[i / 2][i % 2 * 2], *second = out[i / 2][i % 2 * 2 + 1];
          if (vec4 < kVec4s) to.out[2 * t + h][vec4] = {first[h], first[2 + h], second[h], second[2 + h]};
        }
      }
    }
  };
};
