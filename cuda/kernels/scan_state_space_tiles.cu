// The chunked form of scan_state_space. Let S be the state before a tile, and D(s, t) the product of the decays of its
// tokens after s and up to t:
//
//   result[t] = D(-1, t) Sᵀ C[t] + Σ_{s ≤ t} D(s, t) Δ[s] (B[s] · C[t]) x[s] + skip x[t]
//   S = D(-1, 15) S + Σ_s B[s] ⊗ D(s, 15) Δ[s] x[s]
//
// D is a running product. The difference of two running sums of logarithms would lose its digits after a strong decay.
//
// Shape: that of scan_state_space.cu; kSharedBytes.
#include "scan_tiles.cuh"

template <class Shape>
struct StateSpaceTiles {
  static constexpr int kHeads = Shape::kHeads, kKeyDim = Shape::kKeyDim, kGroups = Shape::kGroups;
  static constexpr int kFirstB = kHeads * Shape::kValueDim, kInWidth = kFirstB + 2 * kGroups * kKeyDim;
  static constexpr int kThreads = kTileThreads;

  struct Stage {
    TileRows<bf16, kKeyDim> b, c;
    TileRows<bf16, kBlockColumns> x;
    float steps[kTile];
  };

  // [t][s] has D(s, t) Δ[s], or 0 if s is later; [t][kTile] has D(-1, t).
  using Weights = float[kTile][kTile + 8];

  struct Memory {
    Stage stages[3];
    Weights weights[kTileThreads / 32];
  };

  const Scan& scan;
  TileBlock<Shape> block;
  Weights& weights;  // this warp's
  float speed, skip;

  DEVICE void fetch(Stage& stage, int token, int count) const {
    const bf16* in = scan.in + u64(token) * kInWidth;
    const bf16* b = in + kFirstB + block.head / (kHeads / kGroups) * kKeyDim;
    stage.b.copy(b, kInWidth, count);
    stage.c.copy(b + kGroups * kKeyDim, kInWidth, count);
    stage.x.copy(in + block.channel, kInWidth, count);
    if (threadIdx.x < count) {
      copyWordAsync(sharedAddress(&stage.steps[threadIdx.x]),
                    scan.steps + u64(token + threadIdx.x) * kHeads + block.head);
    }
  }

  // Lane s fills column s. Tokens past the count neither decay nor write.
  DEVICE void weigh(const Stage& stage, int count) const {
    const int s = laneId();
    const float delta = s < count ? softplus(stage.steps[s]) : 0, decay = expf(-speed * delta);
    float weight = s == kTile;
#pragma unroll
    for (int t = 0; t < kTile; t++) {
      weight *= __shfl_sync(kAllLanes, decay, t);
      if (t == s) weight = delta;
      if (s <= kTile) weights[t][s] = weight;
    }
    __syncwarp();
  }

  DEVICE void step(float (&state)[kKeyDim / 2], const Stage& stage, int count, float (&result)[8]) const {
    weigh(stage, count);
    float read[8] = {}, lesser[8] = {}, scores[8] = {};
#pragma unroll
    for (int k = 0; k < kKeyDim; k += 16) {
      const uint4 c = stage.c.byToken(k);
      multiply(read, lesser, Terms::of(state + k / 2), c);
      multiply(scores, c, stage.b.byToken(k));
    }

    const uint4 packed = stage.x.byChannel(16 * warpId());
    float x[8], written[8];
    unpack(x, packed);
#pragma unroll
    for (int i = 0; i < 8; i++) {
      result[i] = (read[i] + lesser[i]) * weights[columnOf(i)][kTile];
      scores[i] *= weights[rowOf(i)][columnOf(i)];
      written[i] = x[i] * weights[kTile - 1][columnOf(i)];
    }
    const Terms mixing = Terms::of(scores), writing = Terms::of(written);
#pragma unroll
    for (int i = kTerms - 1; i >= 0; i--) multiply(result, packed, mixing.at[i]);
#pragma unroll
    for (int i = 0; i < 8; i++) result[i] = fmaf(skip, x[i], result[i]);

    const float decay = weights[kTile - 1][kTile];
#pragma unroll
    for (int i = 0; i < kKeyDim / 2; i++) state[i] *= decay;
#pragma unroll
    for (int k = 0; k < kKeyDim; k += 16) multiply(state + k / 2, state + k / 2, writing, stage.b.byChannel(k));
  }
};

template <class Shape>
__global__ void __launch_bounds__(kTileThreads)
    scan_state_space_tiles(const __grid_constant__ Scan s, const float* decayLog, const float* skip) {
  using Rule = StateSpaceTiles<Shape>;
  static_assert(sizeof(typename Rule::Memory) <= Shape::kSharedBytes, "that is what the launcher gives");
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<typename Rule::Memory*>(shared);
  const TileBlock<Shape> block;
  const Rule rule{s, block, memory.weights[warpId()], expf(decayLog[block.head]), skip[block.head]};
  runTiles<Shape>(s, rule, memory.stages);
}
