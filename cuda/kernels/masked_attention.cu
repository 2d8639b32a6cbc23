// Sparse attention (ops.SparseAttention) as dense attention under the masks of pick_masks.cuh, for Hopper and heads of
// 128 or 256 channels with values of their own. It takes the tokens that SparseAttention::maskedContext names, and
// sparse_attention the others.
//
// attention_pipeline.cuh does the arithmetic, and paged_tiles.cuh loads the keys and values.
//
// Shape: that of sparse_attention.cuh, pick_masks.cuh and attention_pipeline.cuh.
#include "paged_tiles.cuh"
#include "sparse_attention.cuh"

template <class Shape>
struct MaskedSource : PagedTiles<Shape, SparseAttention<Shape>, Shape::kKeyDim, false> {
  using Op = SparseAttention<Shape>;
  using Tile = QueryTile<Shape>;
  using MaskedSource::PagedTiles::a;

  static_assert(Shape::kRatio == 1 && Shape::kRecent == 0 && !Shape::kSinks && Shape::kKeyDim == Shape::kValueDim,
                "the keys are the positions, and no more");

  // The tiles of the chunks, without the rows that are not masked.
  struct Tiles : QueryTiles<Shape> {
    const Op& a;

    DEVICE Tile at(const Batch& b, int number, int kvHead) const {
      Tile tile = QueryTiles<Shape>::at(b, number, kvHead);
      if (tile.rows == 0) return tile;
      const int masked = max(a.maskedContext(tile.sequence) - tile.firstPosition, 0) * Tile::kGroup;
      tile.rows = max(min(tile.rows, masked - tile.firstRow), 0);
      return tile;
    }
  };

  DEVICE const Batch& batch() const { return a; }
  DEVICE float scale() const { return a.scale; }
  DEVICE Tiles tiles() const { return {QueryTiles<Shape>::ofChunks(a), a}; }
  DEVICE int heads() const { return Shape::kKVHeads; }
  DEVICE const bf16* query(const Tile& tile, int row) const { return a.absorbed(tile.token(row), tile.head(row)); }
  DEVICE void prepare(uint4*, const Tile&, int) const {}
  DEVICE RowMasks<Shape> mask(const Tile& tile, int warpRow) const { return {a.masks, tile, warpRow}; }

  DEVICE void store(const RunningSoftmax<Shape, Shape::kValueDim>& softmax, const Tile& tile, int warpRow) const {
    softmax.store(tile, warpRow, [&](int row) { return a.attended(tile.token(row), tile.head(row)); });
  }
};

template <class Shape>
__global__ void __launch_bounds__(AttentionPipeline<Shape, MaskedSource<Shape>>::kThreads, 1)
    masked_attention(const __grid_constant__ SparseAttention<Shape> a, const __grid_constant__ TensorMap keys,
                     const __grid_constant__ TensorMap values, u32* counter) {
  AttentionPipeline<Shape, MaskedSource<Shape>>::run({{a, keys, values}}, counter);
}
