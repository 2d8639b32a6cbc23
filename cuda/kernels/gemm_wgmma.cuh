// The tiled GEMM for Hopper, but for its inner loop, which gemm_wgmma.cu has for BF16 and gemm_fp8.cu for FP8.
//
// Blocks are persistent: each takes many tiles of kTileRows x kTileColumns, as gemm_scheduler.cuh deals them out. Their
// warps are specialised, and joined by a ring of stages in shared memory. A warpgroup for every 64 rows multiplies, and
// stores its results while the last warpgroup loads the next tile:
//
//   warp 0        weights, by TMA. It starts while the kernel before still runs, if it knows its tiles
//   warps 1, 2    input rows: by TMA, or by cp.async where an expert's rows must be gathered
//   warp 3        the scales of both, for FP8
//
// Each block of a cluster loads half of the weights, for both.
//
// Rows past a tile's end multiply whatever lies in shared memory, and are never stored. It adds along K in order, so a
// row's result does not depend on the tile's shape or on the other rows.
//
// Shape: that of gemm.cuh, and
//   kTileColumns       the rows of weights in a tile
//   kStages, kPanels   the ring's stages, and the runs of 128 bytes of K in each
//   kCluster           the blocks of a cluster, 1 or 2
//   kTransposed        a warpgroup takes half of a tile's columns, and all its rows: see gemm_wgmma_transposed.cu
//   kBoxRows           the input rows that TMA loads at once
//   kOutBoxes          each warp's boxes of gemm_store.cuh. Without any, it stores from its registers
//   kReadsOnce         few tiles share their weights, so the L2 cache should keep other things
//   kSharedBytes       the dynamic shared memory that the launch has
//   kFP8In             the operands are FP8, with a scale for each 128 channels of a row, and of kBand rows of weights
//   kFP8Out            a tile has 128 outputs of SwiGLU in each row, which it casts to FP8 for the next GEMM
#pragma once
#include "fp8.cuh"
#include "gemm_scheduler.cuh"
#include "gemm_store.cuh"
#include "wgmma.cuh"

template <class Shape>
struct WgmmaBlock {
  using Op = Gemm<Shape>;
  static constexpr int kK = Shape::kK, kN = Shape::kN, kBand = Shape::kBand;
  static constexpr int kTileRows = Shape::kTileRows, kTileColumns = Shape::kTileColumns, kCluster = Shape::kCluster;
  static constexpr int kStages = Shape::kStages, kPanels = Shape::kPanels, kOutBoxes = Shape::kOutBoxes;
  static constexpr bool kFP8In = Shape::kFP8In, kFP8Out = Shape::kFP8Out, kGather = Shape::kGather;
  static constexpr bool kGated = Op::kGated, kTransposed = Shape::kTransposed;

  static constexpr int kGroups = kTransposed ? 2 : ceilDiv(kTileRows, 64), kMultiplyingWarps = 4 * kGroups;
  static constexpr int kThreads = 128 * (kGroups + 1), kGatheringThreads = 64;
  static constexpr int kTileOutputs = kGated ? kTileColumns / 2 : kTileColumns;
  static constexpr int kRowBytes = kFP8In ? kK : 2 * kK, kRowPanels = ceilDiv(kRowBytes, kPanelRowBytes);
  static constexpr int kSteps = ceilDiv(kRowPanels, kPanels);
  static constexpr int kInBytes = kTileRows * kPanelRowBytes, kWeightBytes = kTileColumns * kPanelRowBytes;
  // The neighbouring columns of a tile that share a scale.
  static constexpr int kScaleColumns = kBand < kTileOutputs ? kBand : kTileOutputs;
  static constexpr int kColumnScales = kTileColumns / kScaleColumns;
  static constexpr int kWarpOutBytes = kOutBoxes * kOutBoxBytes, kOutBytes = kMultiplyingWarps * kWarpOutBytes;

  static_assert(!kFP8Out || (kGated && kTileOutputs == 128), "a tile's row is one block of a scale");

  struct Panel {
    char in[kInBytes], weights[kWeightBytes];
  };

  struct Scales {
    float rows[kFP8In ? kTileRows : 1], columns[kColumnScales];
  };

  struct Shared {
    Panel panels[kStages][kPanels];
    MBarrier full[kStages], empty[kStages];
    TileScheduler<Shape, kTileOutputs> scheduler;
    Scales scales[kFP8In ? kStages : 1][kFP8In ? kPanels : 1];
  };

  static_assert(kOutBytes + sizeof(Shared) <= Shape::kSharedBytes);
  static_assert(sizeof(Shared::panels) - sizeof(Panel) + 64 * kPanelRowBytes <= Shape::kSharedBytes,
                "wgmma reads 64 rows even of a shorter panel");

  // The warps' boxes come first in shared memory, and then all else.
  static DEVICE char* outBoxes() {
    extern __shared__ __align__(1024) char blockMemory[];
    return blockMemory;
  }
  static DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(outBoxes() + kOutBytes); }

  // Visits the stages of a tile as they become empty.
  template <class Fill>
  static DEVICE void fillStages(Ring<kStages>& ring, Fill fill) {
#pragma unroll 1
    for (int step = 0; step < kSteps; step++, ring.advance()) {
      shared().empty[ring.slot].await(ring.lap ^ 1);
      fill(step * kPanels, shared().panels[ring.slot], shared().full[ring.slot]);
    }
  }

  static DEVICE void fetchWeights(const Op& p, const TensorMap& weights, u32* claims) {
    constexpr int kLowerRow = kGated ? kN : kTileColumns / 2;  // where the tile's second half begins
    Ring<kStages> ring;
    shared().scheduler.claimEach(p, claims, [&](Tile tile, int firstColumn) {
      const int row = tile.expert * Op::kWeightRows + firstColumn, half = blockIdx.x % kCluster;
      fillStages(ring, [&](int firstPanel, Panel* panels, MBarrier& full) {
        full.arriveExpecting(kPanels * kWeightBytes);
#pragma unroll
        for (int i = 0; i < kPanels; i++) {
          const u32 to = sharedAddress(panels[i].weights);
          const int k = (firstPanel + i) * kPanelK;
          if (kCluster == 2) {
            tmaMulticast(to + half * kWeightBytes / 2, weights, k, row + half * kLowerRow, full);
          } else if (Shape::kReadsOnce) {
            tmaLoad(to, weights, k, row, full, evictFirst());
            if (kGated) tmaLoad(to + kWeightBytes / 2, weights, k, row + kLowerRow, full, evictFirst());
          } else {
            tmaLoad(to, weights, k, row, full);
            if (kGated) tmaLoad(to + kWeightBytes / 2, weights, k, row + kLowerRow, full);
          }
        }
      });
    });
  }

  static DEVICE void fetchInputs(const Op& p, const TensorMap& inputs) {
    constexpr int kBoxRows = Shape::kBoxRows, kBoxBytes = kBoxRows * kPanelRowBytes;
    Ring<kStages> ring;
    shared().scheduler.template followEach<false>(p, [&](Tile tile, int) {
      const int boxes = ceilDiv(max(tile.rows, 0), kBoxRows);
      fillStages(ring, [&](int firstPanel, Panel* panels, MBarrier& full) {
        full.arriveExpecting(kPanels * boxes * kBoxBytes);
#pragma unroll
        for (int i = 0; i < kPanels; i++) {
#pragma unroll
          for (int box = 0; box < kTileRows / kBoxRows; box++) {
            const u32 to = sharedAddress(panels[i].in) + box * kBoxBytes;
            if (box < boxes) tmaLoad(to, inputs, (firstPanel + i) * kPanelK, tile.first + kBoxRows * box, full);
          }
        }
      });
    });
  }

  static DEVICE void gatherInputs(const Op& p, int thread) {
    const int firstRow = thread / 8, vec = thread % 8;
    Ring<kStages> ring;
    shared().scheduler.followEach(p, [&](Tile tile, int) {
      u32 rows[kTileRows / 8];
#pragma unroll
      for (int i = 0; i < kTileRows / 8; i++)
        rows[i] = firstRow + 8 * i < tile.rows ? p.inRow(tile.first + firstRow + 8 * i) : 0;
      fillStages(ring, [&](int firstPanel, Panel* panels, MBarrier& full) {
#pragma unroll
        for (int panel = 0; panel < kPanels; panel++) {
          const int byte = (firstPanel + panel) * kPanelRowBytes + 16 * vec;
          const bool inside = kRowBytes % (kPanels * kPanelRowBytes) == 0 || byte < kRowBytes;
          const char* column = reinterpret_cast<const char*>(p.in) + (inside ? byte : 0);
          const u32 to = sharedAddress(panels[panel].in) + panelOffset(firstRow, vec);
#pragma unroll
          for (int i = 0; i < kTileRows / 8; i++) {
            // A transposed tile is copied in runs of 16 rows, since a condition for each row would spill registers.
            if (kTransposed ? i / 2 * 16 < tile.rows : firstRow + 8 * i < tile.rows)
              copyAsync(to + 8 * i * kPanelRowBytes, column + u64(rows[i]) * kRowBytes, inside);
          }
        }
        full.arriveAfterCopies();
      });
    });
    commitCopies();
    awaitCopies<0>();
  }

  // A row's scales are loaded for several panels at once. Past K and past the last column, other scales stand in: they
  // meet zeros, or sums that are not stored.
  static DEVICE void fetchScales(const Op& p) {
    constexpr int kLaneRows = ceilDiv(kTileRows, 32), kLaneColumns = ceilDiv(kColumnScales, 32);
    constexpr int kBands = ceilDiv(Op::kWeightRows, kBand);
    constexpr int kRun = kRowPanels % 4 == 0 ? 4 : kRowPanels % 2 == 0 ? 2 : 1, kRuns = ceilDiv(kPanels, kRun);
    struct alignas(4 * kRun) Run {
      float at[kRun];
    };
    Ring<kStages> ring;
    shared().scheduler.followEach(p, [&](Tile tile, int firstColumn) {
      u32 rows[kLaneRows], bands[kLaneColumns];
#pragma unroll
      for (int i = 0; i < kLaneRows; i++) rows[i] = p.inRow(tile.first + min(32 * i + laneId(), tile.rows - 1));
#pragma unroll
      for (int i = 0; i < kLaneColumns; i++) {
        const int column = (32 * i + laneId()) * kScaleColumns % kTileColumns;
        const int row = min(firstColumn + column % kTileOutputs, kN - 1) + column / kTileOutputs * kN;
        bands[i] = tile.expert * kBands + row / kBand;
      }
#pragma unroll 1
      for (int first = 0; first < kRowPanels; first += kRuns * kRun) {
        Run runs[kRuns][kLaneRows];
#pragma unroll
        for (int run = 0; run < kRuns; run++) {
          const float* from = p.inScales + min(first + run * kRun, kRowPanels - kRun);
#pragma unroll
          for (int i = 0; i < kLaneRows; i++)
            runs[run][i] = *reinterpret_cast<const Run*>(from + u64(rows[i]) * kRowPanels);
        }
#pragma unroll
        for (int panel = 0; panel < kRuns * kRun; panel++) {
          if (panel % kPanels == 0) shared().empty[ring.slot].await(ring.lap ^ 1);
          Scales& to = shared().scales[ring.slot][panel % kPanels];
          const float* from = static_cast<const float*>(p.scales) + min(first + panel, kRowPanels - 1);
#pragma unroll
          for (int i = 0; i < kLaneColumns; i++) {
            const int column = 32 * i + laneId();
            if (column < kColumnScales)
              copyWordAsync(sharedAddress(&to.columns[column]), from + u64(bands[i]) * kRowPanels);
          }
#pragma unroll
          for (int i = 0; i < kLaneRows; i++) {
            if (32 * i + laneId() < kTileRows) to.rows[32 * i + laneId()] = runs[panel / kRun][i].at[panel % kRun];
          }
          if (panel % kPanels < kPanels - 1) continue;
          shared().full[ring.slot].arriveAfterCopies();
          shared().full[ring.slot].arrive();  // for the stores
          ring.advance();
        }
      }
    });
    commitCopies();
    awaitCopies<0>();
  }

  // Waits for a stage. What cp.async has written, wgmma sees only after a fence.
  static DEVICE void acquire(Ring<kStages> ring) {
    shared().full[ring.slot].await(ring.lap);
    if (kGather) fenceAsyncProxy();
  }

  // As acquire for the stage after this one, but gives up at once if that is not full yet.
  static DEVICE bool tryAcquireNext(Ring<kStages> ring) {
    ring.advance();
    const bool full = shared().full[ring.slot].hasEnded(ring.lap);
    if (kGather) fenceAsyncProxy();
    return full;
  }

  // Tells those who fill a stage that this warp has read it.
  static DEVICE void release(int slot) {
    __syncwarp();
    if (laneId() >= kCluster) return;
    if (kCluster == 1) shared().empty[slot].arrive();
    else arriveAtTwin(shared().empty[slot], laneId());
  }

  // Takes a tile's stages, and has issue(panel, first) start the products of each panel. A stage is released when the
  // next one's are under way, so the tensor cores never wait for this warp. All have ended when it returns.
  template <class Issue>
  static DEVICE void multiplyStages(Ring<kStages>& ring, Issue issue) {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < kSteps; step++, ring.advance()) {
      acquire(ring);
      wgmmaFence();
#pragma unroll
      for (int i = 0; i < kPanels; i++) issue(shared().panels[ring.slot][i], step + i == 0);
      wgmmaCommit();
      wgmmaWait<1>();
      if (step > 0) release(previous);
      previous = ring.slot;
    }
    wgmmaWait<0>();
    release(previous);
  }

  // As storeSums for a block of 128 outputs of SwiGLU, which it casts to FP8. They are rounded to BF16 first, as they
  // are where another kernel casts them. `scales` are those of the warp's first row.
  static DEVICE void storeCast(const Op& p, OutRows<Shape> rows, float* scales, int firstColumn,
                               const float (&c)[128]) {
    constexpr int kVecs = 16, kUp = 64;
    const int g = laneId() / 4, t = laneId() % 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      u32 pairs[kVecs], largest = 0;
#pragma unroll
      for (int j = 0; j < kVecs; j++) {
        const auto value = [&](int next) {
          const int i = 4 * j + 2 * half + next;
          return p.finish(rows.scales[half], p.biasOf(rows.expert, firstColumn + 8 * j + 2 * t + next), c[i],
                          c[kUp + i]);
        };
        pairs[j] = kN % 128 == 0 || firstColumn + 8 * j < kN ? packBF16(value(0), value(1)) : 0;
        asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(pairs[j]));
      }
      const float2 two = unpackBF16(largest);
      const float scale = scaleFor(reduceLanes<1, 4>(fmaxf(fabsf(two.x), fabsf(two.y)), Max()));
      const float inverse = __frcp_rn(scale);
      const auto cast = [&](int j) {
        const float2 v = unpackBF16(pairs[j]);
        return toFP8<false>(v.x * inverse, v.y * inverse);
      };
      const auto word = [&](int j) { return cast(j) | cast(j + 1) << 16; };
      char* row = rows.at[half];
      if (row && t == 0) scales[(g + 8 * half) * ceilDiv(kN, 128) + firstColumn / 128] = scale;
#pragma unroll
      for (int j = 0; j < kVecs; j += 8) {
        // A lane gets 16 columns: the first eight in the words' lower halves, and the others in their upper ones.
        const uint4 w = transposeInRow(word(j), word(j + 2), word(j + 4), word(j + 6));
        const int column = firstColumn + 8 * j + 16 * t;
        if (!row || column >= kN) continue;
        *reinterpret_cast<uint4*>(row + column) = {__byte_perm(w.x, w.y, kLowHalves), __byte_perm(w.z, w.w, kLowHalves),
                                                   __byte_perm(w.x, w.y, kHighHalves),
                                                   __byte_perm(w.z, w.w, kHighHalves)};
      }
    }
  }

  // Multiply::tile takes a tile's stages from the ring, and gives a warp's sums.
  template <class Multiply>
  static DEVICE void multiplyTiles(const Op& p, const TensorMap& out, float* outScales, int warp) {
    Ring<kStages> ring;
    float c[kTileColumns / 2];
    shared().scheduler.followEach(p, [&](Tile tile, int firstColumn) {
      if (kGroups > 1 && warp / 4 * 64 >= tile.rows) {
        for (int step = 0; step < kSteps; step++, ring.advance()) {
          shared().full[ring.slot].await(ring.lap);
          release(ring.slot);
        }
        return;
      }
      const OutRows<Shape> rows(p, tile, 16 * warp);
      Multiply::tile(c, ring, warp);
      if (16 * warp >= tile.rows) return;
      if constexpr (kOutBoxes > 0) {
        if (16 * warp + 16 <= tile.rows) {  // TMA would write dead rows too
          const u32 boxes = sharedAddress(outBoxes()) + warp * kWarpOutBytes;
          return storeSumsAsync<kOutBoxes>(p, out, boxes, rows, tile.first + 16 * warp, firstColumn, c);
        }
      }
      if constexpr (kFP8Out)
        storeCast(p, rows, outScales + u64(tile.first + 16 * warp) * ceilDiv(kN, 128), firstColumn, c);
      else storeSums(p, rows, firstColumn, c);
    });
    if (kOutBoxes > 0) awaitStores();
    if (kCluster > 1) syncCluster();  // the other block may still arrive at this one's barriers
  }

  // With kTransposed, Multiply::tiles stands in for multiplyTiles.
  template <class Multiply>
  static DEVICE void run(const Op& p, const TensorMap& weights, const TensorMap& inputs, const TensorMap& out,
                         float* outScales, u32* claims) {
    // Two warpgroups of wide tiles need more registers than an even share.
    constexpr bool kReallocate = kGroups == 2 && kTileColumns > 128;
    constexpr int kLoadingRegisters = kGather ? 56 : 40, kMultiplyingRegisters = (3 * 168 - kLoadingRegisters) / 2;
    if (threadIdx.x < kStages) {
      shared().full[threadIdx.x].init(1 + (kGather ? kGatheringThreads : 1) + (kFP8In ? 2 * 32 : 0));
      shared().empty[threadIdx.x].init(kCluster * kMultiplyingWarps);
      fenceAsyncProxy();
      if (kCluster > 1) fenceBarrierInit();
    }
    shared().scheduler.init();
    if (threadIdx.x == 32) prefetch(weights);
    if (threadIdx.x == 64 && !kGather) prefetch(inputs);
    if (threadIdx.x == 96 && kOutBoxes > 0) prefetch(out);
    if (kCluster > 1) syncCluster();
    else __syncthreads();

    const int warp = warpId(), role = warp - kMultiplyingWarps;
    if (role < 0) {
      if (kReallocate) growRegisters<kMultiplyingRegisters>();
      pdlWait();
      if constexpr (kTransposed) Multiply::tiles(p, warp);
      else multiplyTiles<Multiply>(p, out, outScales, warp);
    } else {
      if (kReallocate) shrinkRegisters<kLoadingRegisters>();
      if (role > 0 || !Op::kEarlyTiles) pdlWait();
      if (role == 0) {
        if (laneId() == 0) fetchWeights(p, weights, claims);
      } else if (role == 3) {
        if constexpr (kFP8In) fetchScales(p);
      } else if constexpr (kGather) {
        gatherInputs(p, 32 * (role - 1) + laneId());
      } else if (role == 1 && laneId() == 0) {
        fetchInputs(p, inputs);
      }
    }
  }
};
