// mla_gemm for Hopper and many tokens, where its mma.sync would take longer than the rows take to pass through memory.
//
//   in: [tokens, kHeads, kK] bf16, weight: [kHeads, kN, kK] bf16 -> out: [tokens, kHeads, kN] bf16
//
// The grid is (kHeads x tiles of columns, rows that take the tiles of tokens in turn). A block holds kTileColumns rows
// of one head's matrix in shared memory. One warp has TMA fetch 128 tokens, a panel at a time, and two warpgroups each
// multiply 64 of them, in passes of 128 columns.
//
// Shape: kHeads; kK, kN; kInStride and kOutStride, the channels from one head to the next; kTileColumns; kStages, the
// panels of tokens in shared memory.
#include "wgmma.cuh"

template <class Shape>
struct MlaGemmWgmma {
  static constexpr int kTileColumns = Shape::kTileColumns, kStages = Shape::kStages, kSide = 128;
  static constexpr int kPanels = Shape::kK / kPanelK, kPanelBytes = kSide * kPanelRowBytes;
  static constexpr int kPasses = kTileColumns / kSide, kColumnTiles = Shape::kN / kTileColumns;
  static constexpr int kConsumerWarps = 8, kThreads = 32 * (kConsumerWarps + 1);

  static_assert(Shape::kK % kPanelK == 0 && kTileColumns % kSide == 0 && Shape::kN % kTileColumns == 0,
                "all panels are whole");
  static_assert(kPasses == 1 || kPanels <= kStages, "the tokens stay for all passes");

  struct Shared {
    MBarrier weighted;
    Stage stages[kStages];
  };

  static DEVICE int head() { return blockIdx.x / kColumnTiles; }
  static DEVICE u32 tokensPanel(int slot) { return alignedShared() + slot * kPanelBytes; }
  static DEVICE u32 weightPanel(int pass, int panel) { return tokensPanel(kStages + pass * kPanels + panel); }

  static DEVICE void loadWeights(const TensorMap& weight, Shared& shared) {
    shared.weighted.arriveExpecting(kPasses * kPanels * kPanelBytes);
    for (int i = 0; i < kPasses * kPanels; i++) {
      const int row = blockIdx.x * kTileColumns + i / kPanels * kSide;
      tmaLoad(weightPanel(0, i), weight, i % kPanels * kPanelK, row, shared.weighted);
    }
  }

  static DEVICE void loadTokens(const TensorMap& in, int tokens, Shared& shared) {
    Ring<kStages> ring;
    for (int first = kSide * blockIdx.y; first < tokens; first += kSide * gridDim.y) {
      for (int panel = 0; panel < kPanels; panel++, ring.advance()) {
        Stage& stage = shared.stages[ring.slot];
        stage.empty.await(ring.lap ^ 1);
        stage.full.arriveExpecting(kPanelBytes);
        tmaLoad(tokensPanel(ring.slot), in, head() * Shape::kInStride + panel * kPanelK, first, stage.full);
      }
    }
  }

  // Multiplies the tile whose first panel is at `ring`, and moves that past it.
  static DEVICE void multiply(float (&c)[kSide / 2], int pass, Ring<kStages>& ring, Shared& shared) {
#pragma unroll
    for (int panel = 0; panel < kPanels; panel++, ring.advance()) {
      const u64 rows = wgmmaDescriptor(tokensPanel(ring.slot) + warpId() / 4 * kPanelBytes / 2);
      const u64 columns = wgmmaDescriptor(weightPanel(pass, panel));
      shared.stages[ring.slot].full.await(ring.lap);
      wgmmaFence();
#pragma unroll
      for (int step = 0; step < kPanelK / 16; step++)
        wgmmaShared(c, rows + 2 * step, columns + 2 * step, panel + step > 0);
      wgmmaCommit();
      wgmmaWait<0>();
      fenceRegisters(c);
      if (pass == kPasses - 1) shared.stages[ring.slot].release();
    }
  }

  static DEVICE void consume(int tokens, bf16* out, Shared& shared) {
    Ring<kStages> ring;
    shared.weighted.await(0);
    for (int first = kSide * blockIdx.y; first < tokens; first += kSide * gridDim.y) {
      const Ring<kStages> start = ring;
#pragma unroll 1
      for (int pass = 0; pass < kPasses; pass++) {
        float c[kSide / 2] = {};
        multiply(c, pass, ring = start, shared);
        const int column = blockIdx.x % kColumnTiles * kTileColumns + pass * kSide;
#pragma unroll
        for (int h = 0; h < 2; h++) {
          const int token = first + threadIdx.x / 32 * 16 + laneId() / 4 + 8 * h;
          storeRow<kSide / 8>(out + (u64(token) * Shape::kHeads + head()) * Shape::kOutStride + column,
                              token < tokens ? kSide : 0,
                              [&](int j) { return packBF16(c[4 * j + 2 * h], c[4 * j + 2 * h + 1]); });
        }
      }
    }
  }

  static DEVICE void run(int tokens, const TensorMap& in, const TensorMap& weight, bf16* out) {
    __shared__ Shared shared;
    if (kSide * blockIdx.y >= tokens) return pdlWait();
    if (threadIdx.x == 0) shared.weighted.init(1);
    if (threadIdx.x < kStages) shared.stages[threadIdx.x].init(1, kConsumerWarps);
    fenceAsyncProxy();
    __syncthreads();
    const bool loads = threadIdx.x == 32 * kConsumerWarps;
    if (loads) loadWeights(weight, shared);
    pdlWait();
    if (warpId() < kConsumerWarps) consume(tokens, out, shared);
    else if (loads) loadTokens(in, tokens, shared);
  }
};

// The map of `in` has a row for each token, and that of the weight one for each column. A box is 128 rows of a panel.
template <class Shape>
__global__ void __launch_bounds__(MlaGemmWgmma<Shape>::kThreads, 1)
    mla_gemm_wgmma(const int* count, const __grid_constant__ TensorMap in, const __grid_constant__ TensorMap weight,
                   bf16* out) {
  MlaGemmWgmma<Shape>::run(*count, in, weight, out);
}
