// Causal prefill attention over the paged KV cache (ops.Attention), for Hopper and heads of 64, 128 or 256 channels.
// attention_rope has already filled the cache.
//
//   qkv: [tokens, heads, kHeadDim] bf16, keys, values: [pages, kKVHeads, kPageSize, kHeadDim]
//   -> out: [tokens, kHeads, kHeadDim] bf16
//
// attention_pipeline.cuh does the arithmetic, and paged_tiles.cuh loads the keys and values.
//
// Shape: that of attention.cuh and attention_pipeline.cuh; kRotates, if the queries still lack their norm and RoPE.
#include "attention_prefill.cuh"
#include "paged_tiles.cuh"

template <class Shape>
struct PagedSource : PagedTiles<Shape, Attention<Shape>, Shape::kHeadDim, true> {
  using Tile = QueryTile<Shape>;
  using PagedSource::PagedTiles::a;
  static constexpr int kHeadDim = Shape::kHeadDim;

  PartialSums<Shape, kHeadDim> sums;

  DEVICE const Batch& batch() const { return a; }
  DEVICE float scale() const { return a.scale; }
  DEVICE QueryTiles<Shape> tiles() const { return QueryTiles<Shape>::ofChunks(a); }
  DEVICE int heads() const { return Shape::kKVHeads; }
  DEVICE const bf16* query(const Tile& tile, int row) const { return a.head(tile.token(row), tile.head(row)); }

  // Applies the QK norm and RoPE, as HeadRope does. A lane has two channels of each vector of two rows.
  DEVICE void prepare(uint4* held, const Tile& tile, int warpRow) const {
    if constexpr (Shape::kRotates) {
      static_assert(Shape::kHeldDim == kHeadDim && Shape::kQKNorm != kNormAllHeads,
                    "four lanes have all that it takes");
      constexpr int kVecs = kHeadDim / 8, kPairs = Shape::kRotaryDim / 16;
      const auto load = [](const float* row, int vec) {
        return reinterpret_cast<const float2*>(row)[4 * vec + laneId() % 4];
      };
#pragma unroll
      for (int h = 0; h < 2; h++) {
        const auto word = [&](int vec) -> u32& {
          uint4& step = held[vec / 2];
          return vec % 2 ? (h ? step.w : step.z) : (h ? step.y : step.x);
        };
        float2 x[kVecs];
        float squares = 0;
#pragma unroll
        for (int vec = 0; vec < kVecs; vec++) {
          x[vec] = unpackBF16(word(vec));
          squares = fmaf(x[vec].x, x[vec].x, fmaf(x[vec].y, x[vec].y, squares));
        }
        if (Shape::kQKNorm == kNormEachHead) {
          const float factor = rsqrtf(reduceLanes<1, 4>(squares, Sum()) / kHeadDim + a.eps);
#pragma unroll
          for (int vec = 0; vec < kVecs; vec++) {
            const float2 weight = load(a.qNorm, vec);
            x[vec] = {x[vec].x * factor * weight.x, x[vec].y * factor * weight.y};
          }
        }
        const float* table = a.ropeTable + u64(tile.position(warpRow + laneId() / 4 + 8 * h)) * Shape::kRotaryDim;
#pragma unroll
        for (int vec = 0; vec < kPairs; vec++) {
          const float2 cosine = load(table, vec), sine = load(table, kPairs + vec), first = x[vec],
                       second = x[kPairs + vec];
          x[vec] = {fmaf(first.x, cosine.x, -second.x * sine.x), fmaf(first.y, cosine.y, -second.y * sine.y)};
          x[kPairs + vec] = {fmaf(second.x, cosine.x, first.x * sine.x), fmaf(second.y, cosine.y, first.y * sine.y)};
        }
#pragma unroll
        for (int vec = 0; vec < kVecs; vec++) word(vec) = packBF16(x[vec].x, x[vec].y);
      }
    }
  }

  DEVICE void prefetchGates(const Tile& tile) const {
    const int row = threadIdx.x % 128;
    if (Shape::kGated && row < tile.rows) prefetch(a.gates(tile.token(row), tile.head(row)), 2 * kHeadDim);
  }

  template <bool kValues>
  DEVICE void copy(const Tile& tile, int firstKey, const Buffer& buffer) const {
    if (!kValues && firstKey + Shape::kTileKeys >= tile.keys(Shape::kTileRows)) prefetchGates(tile);
    PagedSource::PagedTiles::template copy<kValues>(tile, firstKey, buffer);
  }

  DEVICE NoMask mask(const Tile&, int) const { return {}; }

  DEVICE void store(const RunningSoftmax<Shape, kHeadDim>& softmax, const Tile& tile, int warpRow) const {
    storeResults(a, softmax, tile, warpRow);
  }
};

template <class Shape>
__global__ void __launch_bounds__(AttentionPipeline<Shape, PagedSource<Shape>>::kThreads, 1)
    attention_wgmma(const __grid_constant__ Attention<Shape> a, const __grid_constant__ TensorMap keys,
                    const __grid_constant__ TensorMap values, u32* counter, PartialSums<Shape, Shape::kHeadDim> sums) {
  AttentionPipeline<Shape, PagedSource<Shape>>::run({{a, keys, values}, sums}, counter);
}
