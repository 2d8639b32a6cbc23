// The attention of one pass of MLA's expanded form (see mla_expand.cuh), with keys of 192 channels and values of 128.
// mla_rope has rotated the queries in place.
//
//   queries: [tokens, kHeads, 192] bf16, panels in scratch -> out: [tokens, kHeads, 128] bf16
//
// attention_pipeline.cuh does the arithmetic, and one thread has TMA copy the panels.
//
// Shape: that of mla_expand.cuh and attention_pipeline.cuh, with a KV head for every head; kMasked, if the operation
// has picks, and then that of pick_masks.cuh.
#include "attention_pipeline.cuh"
#include "mla_expand.cuh"
#include "pick_masks.cuh"

// A tile's KV head counts from the pass's first.
template <class Shape>
struct ExpandedSource {
  using Tile = QueryTile<Shape>;
  static constexpr int kKeyDim = kExpandedDim + Shape::kRopeDim, kValueDim = kExpandedDim, kArrivals = 1;
  static constexpr int kPanelBytes = Shape::kTileKeys * kPanelRowBytes;

  ExpandedPass<Shape> p;
  bf16* out;
  const PickMasks& masks;

  DEVICE const Batch& batch() const { return p.a; }
  DEVICE float scale() const { return p.a.scale; }
  DEVICE QueryTiles<Shape> tiles() const { return {p.plan.first, p.plan.end}; }
  DEVICE int heads() const { return p.heads(); }

  DEVICE u64 index(const Tile& tile, int row) const {
    return u64(tile.token(row)) * Shape::kHeads + p.firstHead() + tile.kvHead;
  }
  DEVICE const bf16* query(const Tile& tile, int row) const { return p.a.queries + index(tile, row) * kKeyDim; }

  DEVICE void prepare(uint4*, const Tile&, int) const {}

  DEVICE auto mask(const Tile& tile, int warpRow) const {
    if constexpr (Shape::kMasked) return RowMasks<Shape>(masks, tile, warpRow);
    else return NoMask();
  }

  template <bool kValues>
  DEVICE void copy(const Tile& tile, int firstKey, const Buffer& buffer) const {
    if (threadIdx.x % 128 == 0) {
      const int row = p.plan.firstRow(tile.sequence) + firstKey;
      const bf16 *low = p.headRow(tile.kvHead, 2 * kValues, row), *high = p.headRow(tile.kvHead, 2 * kValues + 1, row);
      MBarrier& full = buffer.stage.full;
      buffer.awaitEmpty();
      full.arriveExpecting((kValues ? 2 : 3) * kPanelBytes);
      tmaLoadBytes(buffer.address, low, kPanelBytes, full);
      tmaLoadBytes(buffer.address + kPanelBytes, high, kPanelBytes, full);
      if (!kValues) tmaLoadBytes(buffer.address + 2 * kPanelBytes, p.ropeRow(row), kPanelBytes, full);
    }
    __syncwarp();
  }

  DEVICE void finish(const Buffer&, bool) const {}

  DEVICE void store(const RunningSoftmax<Shape, kValueDim>& softmax, const Tile& tile, int warpRow) const {
    softmax.store(tile, warpRow, [&](int row) { return out + index(tile, row) * kValueDim; });
  }
};

template <class Shape>
__global__ void __launch_bounds__(AttentionPipeline<Shape, ExpandedSource<Shape>>::kThreads, 1)
    mla_expand_attention(const __grid_constant__ Mla<Shape> a, const Expansion* plan, int pass, bf16* out,
                         const __grid_constant__ PickMasks masks, u32* counter) {
  const ExpandedSource<Shape> source = {{a, *plan, pass}, out, masks};
  if (source.heads() == 0) return pdlWait();
  AttentionPipeline<Shape, ExpandedSource<Shape>>::run(source, counter);
}
