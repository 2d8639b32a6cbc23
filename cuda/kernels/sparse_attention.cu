// Attention to each token's own list of keys (ops.SparseAttention, and ops.MLA with picks), for prefills and decodes
// alike.
//
// No two tokens share a list, so a block takes up to kTileRows heads of one token and one KV head, over one part of the
// list. To mla_tile.cuh that is a decode whose context is the list. The grid is (tokens x kKVHeads x tiles of heads,
// parts).
//
// Shape: that of sparse_attention.cuh and mla_tile.cuh.
#include "mla_tile.cuh"
#include "sparse_attention.cuh"

template <class Shape>
__global__ void __launch_bounds__(MlaTile<Shape, SparseAttention<Shape>>::kThreads, 1)
    sparse_attention(const __grid_constant__ SparseAttention<Shape> a,
                     typename SparseAttention<Shape>::Partial* partials) {
  using Tile = MlaTile<Shape, SparseAttention<Shape>>;
  constexpr int kKVHeads = Shape::kKVHeads, kGroup = Shape::kHeads / kKVHeads, kTileRows = Shape::kTileRows;
  constexpr int kTileKeys = Shape::kTileKeys, kHeadTiles = ceilDiv(kGroup, kTileRows);

  const int token = blockIdx.x / kHeadTiles / kKVHeads, kvHead = blockIdx.x / kHeadTiles % kKVHeads;
  const int firstRow = blockIdx.x % kHeadTiles * kTileRows, part = blockIdx.y;
  pdlWait();  // the kernel before may write the picks or the caches
  if (token >= *a.tokens) return;
  if (a.fillingTokens > 0 && a.positions[token] < a.maskedContext(sequenceOf(a, token))) return;
  const auto split = a.splitOf(token);
  if (part >= split.parts) return;

  if (Shape::kRecent > 0 && threadIdx.x == 0) a.window() = a.windowOf(token);  // Tile::run starts with a barrier
  const int keys = a.countKeys(token), tiles = ceilDiv(keys, kTileKeys);
  const QueryTile<Shape> tile = {
      min(kTileRows, kGroup - firstRow), kvHead, firstRow, token, keys - 1, blockTableOf(a, token)};
  Tile::run(a,
            {tile, tiles * part / split.parts * kTileKeys, tiles * (part + 1) / split.parts * kTileKeys, split, part},
            partials, nullptr);
}
