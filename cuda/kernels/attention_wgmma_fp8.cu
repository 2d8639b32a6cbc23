// Causal prefill attention over a paged KV cache of FP8 (ops.Attention), for Hopper and heads of 128 channels.
// attention_rope has already rotated the queries and filled the cache.
//
// Widening the cache to BF16 is what bounds such attention. Here 192 rows share each widened tile, where
// attention_wgmma has registers for only 128.
//
//   qkv: [tokens, heads, kHeadDim] bf16, keys, values: [pages, kKVHeads, kPageSize, kHeadDim]
//   -> out: [tokens, kHeads, kHeadDim] bf16
//
// A block takes 192 rows of one chunk and one KV head, where a row is a token's query head. Its warps are specialised:
//
//   - one producer warpgroup walks the block table, copies tiles of keys and values with cp.async into a ring of
//     buffers, widens them, and gives most of its registers away;
//   - three consumer warpgroups of 64 rows each compute QKᵀ, the online softmax and PV, with wgmma.
//
// The consumers do not wait for each other, so while one takes its softmax the tensor cores work for another.
//
// Shape: that of attention.cuh and query_tile.cuh; kStages, the pairs of buffers in the ring.
#include "attention_prefill.cuh"
#include "wgmma.cuh"

template <class Shape>
struct AttentionWgmmaFP8 {
  using Op = Attention<Shape>;
  using Cache = KVCache<Shape>;
  using Cached = typename Cache::Cached;
  static constexpr int kWindow = Shape::kWindow, kHeadDim = Shape::kHeadDim, kTileRows = Shape::kTileRows;
  static constexpr int kTileKeys = Shape::kTileKeys, kStages = Shape::kStages;

  static_assert(Shape::kFP8Cache, "the producer widens what it copies");
  static_assert(kTileRows == 192, "the registers are divided among three warpgroups and the producer");

  static constexpr int kThreads = 2 * kTileRows + 128, kVecs = kHeadDim / 8, kPanels = kHeadDim / kPanelK;
  static constexpr int kQueryPanelBytes = kTileRows * kPanelRowBytes, kKeyPanelBytes = kTileKeys * kPanelRowBytes;
  static constexpr int kCopyRows = 128 / kVecs;  // that a warpgroup copies at once

  // Buffers take a tile of keys, then one of values, and so on.
  static constexpr int kBuffers = 2 * kStages;

  struct Pipeline {
    MBarrier full[kBuffers], empty[kBuffers];
  };

  static DEVICE u32 bufferAddress(int slot) {
    return alignedShared() + kPanels * (kQueryPanelBytes + slot * kKeyPanelBytes);
  }

  // Waits for a thread's copies of FP8, the first of which went to the given address, and turns them into BF16.
  static DEVICE void widenBuffer(u32 first) {
    commitCopies();
    awaitCopies<0>();
#pragma unroll 2
    for (int row = 0; row < kTileKeys; row += kCopyRows) widenCopied(first + row * kPanelRowBytes);
    fenceAsyncProxy();
  }

  static DEVICE void copyKeysAndValues(const Op& a, const QueryTile<Shape>& tile, Pipeline& pipe) {
    const int firstRow = threadIdx.x % 128 / kVecs, vec = threadIdx.x % kVecs, keys = tile.keys(kTileRows);
    const u32 offset = vec / 8 * kKeyPanelBytes + panelOffset(firstRow, vec % 8);
    Ring<kBuffers> ring;
    for (int firstKey = tile.firstKey(); firstKey < keys; firstKey += kTileKeys) {
      int index = min(firstKey / kPageSize + laneId() % (kTileKeys / kPageSize), (keys - 1) / kPageSize);
      if (kWindow) index = max(index, tile.hidden(0) / kPageSize);
      const int page = tile.table[index];
#pragma unroll 1
      for (int half = 0; half < 2; half++, ring.advance()) {
        const Cached* cache =
            (half ? a.values : a.keys) + Op::pageOffset(0, tile.kvHead) + firstRow * kHeadDim + 8 * vec;
        const u32 to = bufferAddress(ring.slot) + offset;
        pipe.empty[ring.slot].await(ring.lap ^ 1);
#pragma unroll 2
        for (int first = 0; first < kTileKeys; first += kPageSize) {
          const Cached* from = cache + Op::pageOffset(__shfl_sync(kAllLanes, page, first / kPageSize), 0);
#pragma unroll
          for (int row = 0; row < kPageSize; row += kCopyRows) {
            Cache::copy(to + (first + row) * kPanelRowBytes, from + row * kHeadDim,
                        tile.sees(firstKey + first + row + firstRow));
          }
        }
        widenBuffer(to);
        pipe.full[ring.slot].arrive();
      }
    }
    commitCopies();
    awaitCopies<0>();
  }

  static DEVICE void copyQueries(const Op& a, const QueryTile<Shape>& tile, int groupRow) {
    const int vec = threadIdx.x % kVecs;
#pragma unroll
    for (int i = 0; i < 64; i += kCopyRows) {
      const int row = groupRow + i + threadIdx.x % 128 / kVecs, source = min(row, tile.rows - 1);
      copyAsync(alignedShared() + vec / 8 * kQueryPanelBytes + panelOffset(row, vec % 8),
                a.head(tile.token(source), tile.head(source)) + 8 * vec, row < tile.rows);
    }
    commitCopies();
    awaitCopies<0>();
    fenceAsyncProxy();
    waitAtBarrier(1 + groupRow / 64, 128);
  }

  // A warpgroup whose rows end early skips at most the last tile, for whose buffers nobody waits.
  static DEVICE void attend(const Op& a, const QueryTile<Shape>& tile, Pipeline& pipe, int warp) {
    const int groupRow = warp / 4 * 64, keys = tile.keys(groupRow + 63);
    copyQueries(a, tile, groupRow);
    const u64 queries = wgmmaDescriptor(alignedShared() + groupRow * kPanelRowBytes);

    Ring<kBuffers> ring;
    const auto acquire = [&] {
      pipe.full[ring.slot].await(ring.lap);
      fenceAsyncProxy();
      wgmmaFence();
      return bufferAddress(ring.slot);
    };
    const auto release = [&] {
      wgmmaCommit();
      wgmmaWait<0>();
      if (laneId() == 0) pipe.empty[ring.slot].arrive();
      ring.advance();
    };

    RunningSoftmax<Shape, kHeadDim> softmax;
#pragma unroll 1
    for (int firstKey = tile.firstKey(); firstKey < keys; firstKey += kTileKeys) {
      float scores[kTileKeys / 2] = {};
      const u64 k = wgmmaDescriptor(acquire());
#pragma unroll
      for (int vec = 0; vec < kVecs; vec += 2) {
        wgmmaShared(scores, queries + vec / 8 * kQueryPanelBytes / 16 + vec % 8,
                    k + vec / 8 * kKeyPanelBytes / 16 + vec % 8, vec > 0);
      }
      release();
      fenceRegisters(scores);

      uint4 weights[kTileKeys / 16];
      softmax.weigh(scores, tile, 16 * warp, firstKey, a.scale, weights);
      fenceRegisters(softmax.out);
      const u64 v = wgmmaDescriptor(acquire(), kKeyPanelBytes);
#pragma unroll
      for (int j = 0; j < kTileKeys / 16; j++) wgmmaTransposed(softmax.out, weights[j], v + j * kPanelRowBytes);
      release();
      fenceRegisters(softmax.out);
    }
    storeResults(a, softmax, tile, 16 * warp);
  }

  static DEVICE void run(const Op& a) {
    __shared__ Pipeline pipe;
    const QueryTile<Shape> tile = findTile<Shape>(a);
    const int warp = warpId(), busyWarps = 4 * ceilDiv(tile.rows, 64);
    if (tile.rows == 0) return pdlWait();
    if (threadIdx.x < kBuffers) {
      pipe.full[threadIdx.x].init(128);
      pipe.empty[threadIdx.x].init(busyWarps);
    }
    __syncthreads();
    pdlWait();

    if (warp >= kTileRows / 16) {
      shrinkRegisters<32>();
      copyKeysAndValues(a, tile, pipe);
    } else {
      growRegisters<160>();
      if (warp < busyWarps) attend(a, tile, pipe, warp);
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(AttentionWgmmaFP8<Shape>::kThreads, 1)
    attention_wgmma_fp8(const __grid_constant__ Attention<Shape> a) {
  AttentionWgmmaFP8<Shape>::run(a);
}
