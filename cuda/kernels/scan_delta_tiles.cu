// Takes a head's state through the tiles that scan_delta_prepare has solved. See scan_delta.cuh.
//
// The first four warps hold the state. Meanwhile four more apply the decays to the next tile's queries and keys, and
// split those into terms.
//
// Shape: that of scan.cuh; kSharedBytes; kWgmma, with which the first warps multiply their state as a warpgroup.
#include "scan_delta.cuh"
#include "wgmma.cuh"

template <class Shape>
struct DeltaTiles {
  static constexpr int kHeads = Shape::kHeads, kKeyDim = Shape::kKeyDim, kOutWidth = kHeads * Shape::kValueDim;
  static constexpr int kFirstKey = kHeads * kKeyDim, kInWidth = 2 * kFirstKey + kOutWidth;
  static constexpr int kThreads = 2 * kTileThreads, kStages = 2, kHalf = kTile / 2;
  static_assert(kKeyDim <= kTileThreads, "two threads take each pair of channels");
  static_assert(!Shape::kWgmma || kKeyDim == 2 * kPanelK, "the state is the accumulators of one wgmma");

  // Some matrices of float32 with a row for each token, split into terms. For each 64 channels there is a panel, whose
  // rows are the first terms of all matrices, then their second terms, and so on.
  template <int kMatrices>
  struct SplitRows {
    static constexpr int kTermBytes = kMatrices * kTile * kPanelRowBytes, kPanelBytes = kTerms * kTermBytes;
    alignas(1024) char panels[ceilDiv(kKeyDim, kPanelK) * kPanelBytes];

    static DEVICE u32 offset(int matrix, int t, int channel) {
      return channel / kPanelK * kPanelBytes + matrix * kTile * kPanelRowBytes + panelOffset(t, channel % kPanelK / 8);
    }
    // The token is given as a half of the tile, and a place in that.
    DEVICE void put(int matrix, int half, int t, int channel, u32 pair, float2 decay) {
      char* to = panels + half * kHalf * kPanelRowBytes + offset(matrix, t, channel) + channel % 8 * sizeof(bf16);
      float2 x = product(unpackBF16(pair), decay);
#pragma unroll
      for (int i = 0; i < kTerms; i++) *reinterpret_cast<u32*>(to + i * kTermBytes) = takeTerm(x.x, x.y);
    }

    // These are as in TileRows.
    DEVICE Terms byToken(int matrix, int k) const {
      const u32 at = sharedAddress(panels) + offset(matrix, laneId() % 16, k + laneId() / 16 * 8);
      return {{loadMatrices(at), loadMatrices(at + kTermBytes), loadMatrices(at + 2 * kTermBytes)}};
    }
    DEVICE Terms byChannel(int k) const {
      const u32 at = sharedAddress(panels) + offset(0, laneId() % 8 + laneId() / 16 * 8, k + laneId() / 8 % 2 * 8);
      return {{loadMatricesTransposed(at), loadMatricesTransposed(at + kTermBytes),
               loadMatricesTransposed(at + 2 * kTermBytes)}};
    }
    // Returns wgmma's operand that starts at a term and a channel.
    DEVICE u64 descriptor(int term, int k) const {
      return wgmmaDescriptor(sharedAddress(panels), kPanelBytes) + (term * kTermBytes + offset(0, 0, k)) / 16;
    }
  };

  enum { kKeys, kQueries };

  struct Stage {
    SplitRows<2> readers;      // keys and queries, times D(-1, t)
    SplitRows<1> writtenKeys;  // times D(s, 15)
    TileRows<bf16, kBlockColumns> v;
    TileRows<float, kPreparedWidth> prepared;
    float decays[kKeyDim];  // D(-1, 15)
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
      stage.readers.put(kQueries, half, t, channel, x.q[t], before);
      stage.readers.put(kKeys, half, t, channel, x.k[t], before);
      stage.writtenKeys.put(0, half, s, channel, x.k[s], after);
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
        if constexpr (Shape::kWgmma) fenceAsyncProxy();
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

  // Gives the state's products with the keys, and then those with the queries, and lets the state decay.
  static DEVICE void readState(float (&state)[kKeyDim / 2], const Stage& stage, float (&products)[16]) {
    float lesser[32] = {};  // a wgmma has two terms side by side
#pragma unroll
    for (int k = 0; k < kKeyDim; k += 16) {
      const Terms part = Terms::of(state + k / 2);
      if constexpr (Shape::kWgmma) {
        wgmmaFence();
        wgmmaRegisters(lesser, part.at[2], stage.readers.descriptor(0, k), k > 0);
        wgmmaRegisters(lesser, part.at[1], stage.readers.descriptor(0, k), true);
        wgmmaRegisters(lesser, part.at[0], stage.readers.descriptor(1, k), true);
        wgmmaRegisters(products, part.at[0], stage.readers.descriptor(0, k), k > 0);
        wgmmaCommit();
      } else {
        multiply(products, lesser, part, stage.readers.byToken(kKeys, k));
        multiply(products + 8, lesser + 8, part, stage.readers.byToken(kQueries, k));
      }
#pragma unroll
      for (int i = k / 2; i < k / 2 + 8; i++) state[i] *= stage.decays[columnOf(i)];
      if constexpr (Shape::kWgmma) wgmmaWait<1>();  // which frees the registers of the part before
    }
    if constexpr (Shape::kWgmma) {
      wgmmaWait<0>();
      fenceRegisters(lesser);
      fenceRegisters(products);
    }
#pragma unroll
    for (int i = 0; i < 16; i++) products[i] += Shape::kWgmma ? lesser[i] + lesser[16 + i] : lesser[i];
  }

  static DEVICE void writeState(float (&state)[kKeyDim / 2], const Stage& stage, const Terms& written) {
    if constexpr (Shape::kWgmma) {
      fenceRegisters(state);
      wgmmaFence();
#pragma unroll
      for (int order = kTerms - 1; order >= 0; order--) {
#pragma unroll
        for (int i = 0; i <= order; i++)
          wgmmaTransposed(state, written.at[i], stage.writtenKeys.descriptor(order - i, 0));
      }
      wgmmaCommit();
    } else {
#pragma unroll
      for (int k = 0; k < kKeyDim; k += 16)
        multiply(state + k / 2, state + k / 2, written, stage.writtenKeys.byChannel(k));
    }
  }

  DEVICE void step(float (&state)[kKeyDim / 2], const Stage& stage, int, float (&result)[8]) const {
    const Terms solution = preparedMatrix(stage, kSolution);
    float products[16] = {}, missing[8], written[8] = {}, lesser[8] = {};
    unpack(missing, stage.v.byChannel(16 * warpId()));
    readState(state, stage, products);
#pragma unroll
    for (int i = 0; i < 8; i++) missing[i] = fmaf(-stage.prepared.at[columnOf(i)][kKeyFactor], products[i], missing[i]);
    multiply(written, written, Terms::of(missing), solution);
    const Terms writing = Terms::of(written);

    writeState(state, stage, writing);
    float* read = products + 8;
    multiply(read, lesser, writing, preparedMatrix(stage, kScores));
#pragma unroll
    for (int i = 0; i < 8; i++) result[i] = stage.prepared.at[columnOf(i)][kQueryFactor] * (read[i] + lesser[i]);
    if constexpr (Shape::kWgmma) {
      wgmmaWait<0>();
      fenceRegisters(state);
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(DeltaTiles<Shape>::kThreads, 1) scan_delta_tiles(const __grid_constant__ Scan s) {
  using Rule = DeltaTiles<Shape>;
  using Stages = typename Rule::Stage[Rule::kStages];
  static_assert(sizeof(Stages) <= Shape::kSharedBytes, "that is what the launcher gives");
  extern __shared__ __align__(1024) char stageMemory[];
  auto& stages = *reinterpret_cast<Stages*>(stageMemory);
  const Rule rule{s, {}};
  if (32 * warpId() < kTileThreads) runTiles<Shape>(s, rule, stages);
  else rule.fillStages(stages);
}
