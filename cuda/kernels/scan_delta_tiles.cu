// Takes a head's state through the tiles that scan_delta_prepare has solved. See scan_delta.cuh.
//
// The first four warps hold the state. Meanwhile four more apply the decays to the next tile's queries and keys, and
// split those into terms.
//
// Shape: that of scan.cuh; kSharedBytes.
#include "scan_delta.cuh"

template <class Shape>
struct DeltaTiles {
  static constexpr int kHeads = Shape::kHeads, kKeyDim = Shape::kKeyDim, kOutWidth = kHeads * Shape::kValueDim;
  static constexpr int kFirstKey = kHeads * kKeyDim, kInWidth = 2 * kFirstKey + kOutWidth;
  static constexpr int kThreads = 2 * kTileThreads, kStages = 2, kHalf = kTile / 2;
  static_assert(kKeyDim <= kTileThreads, "two threads take each pair of channels");

  // A tile's rows of float32, split into terms.
  struct SplitRows {
    TileRows<bf16, kKeyDim> terms[kTerms];

    DEVICE void put(int t, int channel, u32 pair, float2 decay) {
      float2 x = product(unpackBF16(pair), decay);
#pragma unroll
      for (int i = 0; i < kTerms; i++) *reinterpret_cast<u32*>(&terms[i].at[t][channel]) = takeTerm(x.x, x.y);
    }
    DEVICE Terms byToken(int k) const { return {{terms[0].byToken(k), terms[1].byToken(k), terms[2].byToken(k)}}; }
    DEVICE Terms byChannel(int k) const {
      return {{terms[0].byChannel(k), terms[1].byChannel(k), terms[2].byChannel(k)}};
    }
  };

  struct Stage {
    TileRows<bf16, kBlockColumns> v;
    TileRows<float, kPreparedWidth> prepared;
    SplitRows queries, keys;  // times D(-1, t)
    SplitRows writtenKeys;    // times D(s, 15)
    float decays[kKeyDim];    // D(-1, 15)
  };

  // Two channels of half a tile's tokens, and the decays of the other half. Tokens past the end are zeros that do not
  // decay.
  struct Inputs {
    u32 q[kHalf], k[kHalf];
    float2 decays[kHalf], otherDecays[kHalf];
  };

  const Scan& scan;
  TileBlock<Shape> block;

  static DEVICE float2 product(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }

  DEVICE Inputs load(int token, int count, int half, int channel) const {
    const int own = half * kHalf, other = kHalf - own;
    const bf16* in = scan.in + u64(token + own) * kInWidth + block.head * kKeyDim + channel;
    const float* steps = scan.steps + u64(token) * kFirstKey + block.head * kKeyDim + channel;
    const auto decay = [&](int first, int t) {
      return t < count - first ? *reinterpret_cast<const float2*>(steps + first * kFirstKey + t * kFirstKey)
                               : float2{1, 1};
    };
    Inputs x;
#pragma unroll
    for (int t = 0; t < kHalf; t++) {
      x.q[t] = t < count - own ? *reinterpret_cast<const u32*>(in + t * kInWidth) : 0;
      x.k[t] = t < count - own ? *reinterpret_cast<const u32*>(in + t * kInWidth + kFirstKey) : 0;
      x.decays[t] = decay(own, t), x.otherDecays[t] = decay(other, t);
    }
    return x;
  }

  static DEVICE void applyDecays(Stage& stage, const Inputs& x, int half, int channel) {
    float2 others = x.otherDecays[0];
#pragma unroll
    for (int t = 1; t < kHalf; t++) others = product(others, x.otherDecays[t]);
    float2 before = half ? others : float2{1, 1}, after = half ? float2{1, 1} : others;
#pragma unroll
    for (int t = 0, s = kHalf - 1; t < kHalf; t++, s--) {
      before = product(before, x.decays[t]);
      stage.queries.put(half * kHalf + t, channel, x.q[t], before);
      stage.keys.put(half * kHalf + t, channel, x.k[t], before);
      stage.writtenKeys.put(half * kHalf + s, channel, x.k[s], after);
      after = product(after, x.decays[s]);
    }
    if (half) *reinterpret_cast<float2*>(&stage.decays[channel]) = before;
  }

  // The last four warps meet the first at each barrier of runTiles, with that tile's stage filled.
  DEVICE void fillStages(Stage (&stages)[kStages]) const {
    const int half = warpId() / 2 % 2, channel = 2 * (threadIdx.x % (kTileThreads / 2));
    const bool inside = kKeyDim == kTileThreads || channel < kKeyDim;
    forEachLongChunk<Shape>(scan, [&](int, int start, int end) {
      syncTiles<kThreads>();
      Inputs next = load(start, inside ? end - start : 0, half, channel);
#pragma unroll 1
      for (int tile = 0, token = start; token < end; tile++, token += kTile) {
        const Inputs now = next;
        next = load(token + kTile, inside ? end - token - kTile : 0, half, channel);
        if (inside) applyDecays(stages[tile % kStages], now, half, channel);
        syncTiles<kThreads>();
      }
    });
  }

  DEVICE void fetch(Stage& stage, int token, int count) const {
    stage.v.copy(scan.in + u64(token) * kInWidth + 2 * kFirstKey + block.channel, kInWidth, count);
    stage.prepared.copy(scan.out + u64(token) * kOutWidth + block.channel, kOutWidth, count);
  }

  static DEVICE Terms preparedMatrix(const Stage& stage, Prepared first) {
    float c[8];
#pragma unroll
    for (int i = 0; i < 8; i++) c[i] = stage.prepared.at[rowOf(i)][first + columnOf(i)];
    return Terms::of(c);
  }

  DEVICE void step(float (&state)[kKeyDim / 2], const Stage& stage, int, float (&result)[8]) const {
    const Terms solution = preparedMatrix(stage, kSolution), scores = preparedMatrix(stage, kScores);
    float recalled[8] = {}, lesserRecalled[8] = {}, read[8] = {}, lesserRead[8] = {};
#pragma unroll
    for (int k = 0; k < kKeyDim; k += 16) {
      const Terms part = Terms::of(state + k / 2);
      multiply(recalled, lesserRecalled, part, stage.keys.byToken(k));
      multiply(read, lesserRead, part, stage.queries.byToken(k));
    }

    float missing[8], written[8] = {};
    unpack(missing, stage.v.byChannel(16 * warpId()));
#pragma unroll
    for (int i = 0; i < 8; i++) {
      missing[i] = fmaf(-stage.prepared.at[columnOf(i)][kKeyFactor], recalled[i] + lesserRecalled[i], missing[i]);
    }
    multiply(written, written, Terms::of(missing), solution);
    const Terms writing = Terms::of(written);
    multiply(read, lesserRead, writing, scores);
#pragma unroll
    for (int i = 0; i < 8; i++) result[i] = stage.prepared.at[columnOf(i)][kQueryFactor] * (read[i] + lesserRead[i]);

#pragma unroll
    for (int i = 0; i < kKeyDim / 2; i++) state[i] *= stage.decays[columnOf(i)];
#pragma unroll
    for (int k = 0; k < kKeyDim; k += 16)
      multiply(state + k / 2, state + k / 2, writing, stage.writtenKeys.byChannel(k));
  }
};

template <class Shape>
__global__ void __launch_bounds__(DeltaTiles<Shape>::kThreads, 1) scan_delta_tiles(const __grid_constant__ Scan s) {
  using Rule = DeltaTiles<Shape>;
  using Stages = typename Rule::Stage[Rule::kStages];
  static_assert(sizeof(Stages) <= Shape::kSharedBytes, "that is what the launcher gives");
  extern __shared__ uint4 shared[];
  auto& stages = *reinterpret_cast<Stages*>(shared);
  const Rule rule{s, {}};
  if (32 * warpId() < kTileThreads) runTiles<Shape>(s, rule, stages);
  else rule.fillStages(stages);
}
