// Tiled attention over the paged cache, for any card from sm_80 on and any head size. A warp takes 16 rows.
//
// Constants: those of attention_tile.cuh.
#include "attention_tile.cuh"

constexpr int kThreads = 2 * kTileRows, kOctets = kHeadDim / 8;
// An odd number of octets in a row spreads a column over all banks.
constexpr int kRowBytes = 16 * (kOctets + 1), kTileBytes = kTileKeys * kRowBytes;

KERNEL void __launch_bounds__(kThreads) attention_mma(const __grid_constant__ Attention a) {
  extern __shared__ uint4 buffers[];  // two of: a tile of keys, then one of values
  const QueryTile tile = findTile(a);
  followPrevious();
  if (tile.rows == 0) return;
  const int lane = laneId(), warpRow = 16 * warpId(), keys = tile.keys(kTileRows);

  const auto buffer = [&](int firstKey) { return sharedAddress(buffers) + firstKey / kTileKeys % 2 * 2 * kTileBytes; };
  const auto copyTile = [&](int firstKey) {
#pragma unroll 4
    for (int i = threadIdx.x; i < kTileKeys * kOctets; i += kThreads) {
      const int row = i / kOctets, octet = i % kOctets, key = min(firstKey + row, keys - 1);
      const u64 from = pageOffset(tile.table[key / kPageSize], tile.kvHead) + key % kPageSize * kHeadDim + 8 * octet;
      const u32 to = buffer(firstKey) + row * kRowBytes + 16 * octet;
      copyAsync(to, a.keys + from, firstKey + row < keys);
      copyAsync(to + kTileBytes, a.values + from, firstKey + row < keys);
    }
    commitCopies();
  };
  copyTile(0);

  u32 q[kHeadDim / 16][4] = {};
#pragma unroll
  for (int i = 0; i < kHeadDim / 4; i++) {
    const int row = warpRow + lane / 4 + i % 2 * 8;
    if (row < tile.rows)
      q[i / 4][i % 4] = reinterpret_cast<const u32*>(a.head(tile.token(row), tile.head(row)))[i / 2 * 4 + lane % 4];
  }

  RunningSoftmax softmax;
  for (int firstKey = 0; firstKey < keys; firstKey += kTileKeys) {
    awaitCopies<0>();
    __syncthreads();
    if (firstKey + kTileKeys < keys) copyTile(firstKey + kTileKeys);
    if (warpRow >= tile.rows) continue;

    float scores[kTileKeys / 2] = {};
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; step++) {
      const uint4 queries = {q[step][0], q[step][1], q[step][2], q[step][3]};
#pragma unroll
      for (int key = 0; key < kTileKeys; key += 16) {
        const uint4 k = loadMatrices(buffer(firstKey) + (key + lane / 16 * 8 + lane % 8) * kRowBytes +
                                     16 * (2 * step + lane / 8 % 2));
        mma(&scores[key / 2], queries, k.x, k.y);
        mma(&scores[key / 2 + 4], queries, k.z, k.w);
      }
    }
    uint4 weights[kTileKeys / 16];
    softmax.weigh(scores, tile, warpRow, firstKey, a.scale, weights);
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) {
#pragma unroll
      for (int octet = 0; octet < kOctets; octet += 2) {
        const uint4 v = loadMatricesTransposed(buffer(firstKey) + kTileBytes + (key + lane % 16) * kRowBytes +
                                               16 * (octet + lane / 16));
        mma(&softmax.out[4 * octet], weights[key / 16], v.x, v.y);
        mma(&softmax.out[4 * octet + 4], weights[key / 16], v.z, v.w);
      }
    }
  }
  if (warpRow < tile.rows) softmax.store(a, tile, warpRow);
}
