// Finds what the chunked form of the delta rule needs of each tile, without the state. See scan_delta.cuh.
//
// A warp takes one head of one tile, and walks through its tokens. A lane holds four channels of each earlier key, and
// decays them as it goes. The lanes' parts of a token's scores meet in shared memory, after which lanes s and 16 + s
// have those with token s's key.
//
// Shape: that of scan.cuh.
#include "scan_delta.cuh"

DEVICE float dot(float4 a, float4 b) { return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w))); }

// Adds up what the lanes have left in one row. The padding spreads the rows over the banks.
struct LaneParts {
  alignas(16) float at[32 + 4];

  DEVICE float sum() const {
    float4 sums = {};
#pragma unroll
    for (int i = 0; i < 32; i += 4) sums = fmaVec4(1, *reinterpret_cast<const float4*>(at + i), sums);
    return (sums.x + sums.y) + (sums.z + sums.w);
  }
};

template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kWarps, 2)
    scan_delta_prepare(const __grid_constant__ Scan scan, const float* rates) {
  constexpr int kHeads = Shape::kHeads, kKeyDim = Shape::kKeyDim, kValueDim = Shape::kValueDim;
  constexpr int kFirstKey = kHeads * kKeyDim, kInWidth = 2 * kFirstKey + kHeads * kValueDim;
  pdlWait();
  const int head = blockIdx.y * Shape::kWarps + warpId(), s = laneId() % kTile;
  const auto tile = scan.findTile<kTile>(blockIdx.x);
  const int first = tile.first, count = tile.tokens;
  if (count <= 0 || head >= kHeads || !scan.takesTiles<Shape>(tile.sequence)) return;

  static_assert(kKeyDim <= 4 * 32, "a lane takes four channels");
  const bool inside = 4 * laneId() < kKeyDim;
  const bf16* in = scan.in + u64(first) * kInWidth + head * kKeyDim + 4 * laneId();
  const float* steps = scan.steps + u64(first) * kFirstKey + head * kKeyDim + 4 * laneId();
  struct Token {
    uint2 query, key;
    float4 decays;
  };
  const auto load = [&](int t) {
    if (!inside || t >= count) return Token{};
    return Token{*reinterpret_cast<const uint2*>(in + t * kInWidth),
                 *reinterpret_cast<const uint2*>(in + t * kInWidth + kFirstKey),
                 *reinterpret_cast<const float4*>(steps + t * kFirstKey)};
  };
  constexpr int kAhead = 6;
  Token tokens[kAhead];
#pragma unroll
  for (int t = 0; t < kAhead; t++) tokens[t] = load(t);
  const float rate = rates[u64(first + min(s, count - 1)) * kHeads + head];

  __shared__ LaneParts allParts[Shape::kWarps][3 * kTile];
  auto& parts = allParts[warpId()];     // for the keys' scores, the queries' scores, and the queries' squares
  float scores[kTile], keySquares = 0;  // [t] is that of token t's key, or in the upper lanes its query
  float4 decayed[kTile];
#pragma unroll
  for (int t = 0; t < kTile; t++) {
    const Token now = tokens[t % kAhead];
    if (t + kAhead < kTile) tokens[t % kAhead] = load(t + kAhead);
    const float4 query = unpackBF16(now.query), key = unpackBF16(now.key), d = now.decays;
    decayed[t] = key;
#pragma unroll
    for (int j = 0; j <= t; j++) {
      if (j < t) decayed[j] = {decayed[j].x * d.x, decayed[j].y * d.y, decayed[j].z * d.z, decayed[j].w * d.w};
      parts[j].at[laneId()] = dot(key, decayed[j]);
      parts[kTile + j].at[laneId()] = dot(query, decayed[j]);
    }
    parts[2 * kTile + t].at[laneId()] = dot(query, query);
    __syncwarp();
    scores[t] = s <= t ? parts[laneId()].sum() : 0;
    if (s == t) keySquares = scores[t];
    __syncwarp();
  }
  const float keyFactor = rsqrtf(__shfl_sync(kAllLanes, keySquares, s) + 1e-6f);
  const float queryFactor = rsqrtf(parts[2 * kTile + s].sum() + 1e-6f) / sqrtf(kKeyDim);
  const float strength = gateBy(keyFactor, rate);

  float solution[kTile];  // its column s, by forward substitution
  float* out = scan.out + (u64(first) * kHeads + head) * kValueDim;
#pragma unroll
  for (int t = 0; t < kTile; t++) {
    float recalled = 0;
#pragma unroll
    for (int j = 0; j < t; j++) recalled = fmaf(__shfl_sync(kAllLanes, scores[t], j), solution[j], recalled);
    solution[t] =
        __shfl_sync(kAllLanes, strength, t) * (float(t == s) - __shfl_sync(kAllLanes, keyFactor, t) * recalled);
    static_assert(kSolution == 0 && kScores == kTile, "the lower lanes store the one, and the upper the other");
#pragma unroll
    for (int copy = 0; copy < kValueDim; copy += kBlockColumns) {
      if (t < count) out[t * kHeads * kValueDim + copy + laneId()] = laneId() < kTile ? solution[t] : scores[t];
    }
  }
#pragma unroll
  for (int copy = 0; copy < kValueDim; copy += kBlockColumns) {
    if (laneId() >= count) continue;
    *reinterpret_cast<float4*>(out + s * kHeads * kValueDim + copy + kKeyFactor) = {keyFactor, queryFactor, 0, 0};
  }
}
