// The block of the tiled GEMMs that any card from sm_80 on can run: gemm_mma, gemm_fp8_mma and quant_gemm_mma.
//
// A block takes one tile of kTileRows x kTileColumns. cp.async fills a ring of kStages stages in shared memory,
// each a "step" of kStepK channels of both operands. The kernel's own Multiply consumes them with mma.sync, a "slice"
// at a time. It adds along K in order, so a row's result does not depend on the tile's shape or on the other rows.
//
// A "slab" is 16 rows of either operand. One of weights is eight upper rows and eight lower ones: those that follow, or
// with SwiGLU the gates' ups. The warps form a grid. Its rows take turns at the slabs of inputs, so that a tile of few
// rows is less work for all of them:
//
//                    slabs of weights 0 to 3   4 to 7
//   input slab 0     warp 0                    warp 1
//              1     warp 2                    warp 3
//              2     warp 0                    warp 1
//
// Shape: that of gemm.cuh, and
//   kTileColumns             the rows of weights in a tile
//   kRowWarps, kColumnWarps  the grid of warps
//   kStepK, kStages
//   kCopyParts               the copies of a step are spread over so many of its first slices
//   kInBits, kWeightBits     of a channel. Inputs of 8 bits have scales, which are staged with those of the weights
//   kInPitch                 the bytes from one input row to the next
//   kHeights                 the loop along K is compiled for so many heights, and a tile takes the least that holds it
#pragma once
#include "gemm.cuh"

// As copyAsync, but it does nothing unless `active`, and takes no branch for that.
DEVICE void copyAsyncIf(bool active, u32 to, const void* from, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0;\n"
      "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }" ::"r"(to),
      "l"(from), "r"(wanted ? 16 : 0), "r"(int(active))
      : "memory");
}

// A step of one operand's rows in shared memory. Rows of 128 bytes are a panel of mma.cuh, and shorter ones are
// swizzled likewise, so that a vector of eight rows covers all banks.
template <class Shape, int kRows, int kBits>
struct StagedRows {
  static constexpr int kRowBytes = Shape::kStepK * kBits / 8, kVecs = kRowBytes / 16, kBytes = kRows * kRowBytes;
  static constexpr int kWholeRowBytes = Shape::kK * kBits / 8;
  // The block copies kCopyRows rows at once, a vector to a thread.
  static constexpr int kCopyRows = 32 * Shape::kRowWarps * Shape::kColumnWarps / kVecs;
  static constexpr int kCopies = ceilDiv(kRows, kCopyRows);

  static_assert(kVecs == 2 || kVecs == 4 || kVecs == 8, "the swizzle spans 128 bytes");
  static_assert(kCopyRows % 16 == 0, "a thread has the same place in each slab that it copies");

  static DEVICE u32 offset(u32 row, u32 vec) { return row * kRowBytes + (vec ^ row / (8 / kVecs) % kVecs) * 16; }
  static DEVICE int ownRow() { return threadIdx.x / kVecs; }

  // Starts this thread's i-th copy of a step, from a row of a matrix in global memory. Past K come zeros.
  static DEVICE void copy(bool active, u32 to, int i, const char* matrix, u32 row, u32 pitch, int step) {
    const u32 vec = threadIdx.x % kVecs, byte = step * kRowBytes + 16 * vec;
    const bool inside = kWholeRowBytes % kRowBytes == 0 || byte < kWholeRowBytes;
    // The compiler would keep each row's address, in two more registers.
    const char* from;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(from) : "r"(row), "r"(pitch), "l"(matrix + (inside ? byte : 0)));
    copyAsyncIf(active && (kRows % kCopyRows == 0 || ownRow() + i * kCopyRows < kRows),
                to + offset(ownRow(), vec) + i * kCopyRows * kRowBytes, from, inside);
  }
};

template <class Shape>
struct MmaBlock {
  using Op = Gemm<Shape>;
  static constexpr int kN = Shape::kN, kTileRows = Shape::kTileRows, kTileColumns = Shape::kTileColumns;
  static constexpr int kRowWarps = Shape::kRowWarps, kColumnWarps = Shape::kColumnWarps, kStages = Shape::kStages;
  static constexpr bool kGated = Op::kGated, kStagedScales = Shape::kInBits == 8;

  static constexpr int kThreads = 32 * kRowWarps * kColumnWarps, kSteps = ceilDiv(Shape::kK, Shape::kStepK);
  static constexpr int kInSlabs = kTileRows / 16 / kRowWarps,
                       kWeightSlabs = kTileColumns / 16 / kColumnWarps;  // a warp's
  static constexpr int kSlabOutputs = kGated ? 8 : 16, kWarpOutputs = kWeightSlabs * kSlabOutputs;
  static constexpr int kTileOutputs = kColumnWarps * kWarpOutputs, kColumnTiles = ceilDiv(kN, kTileOutputs);

  static_assert(kTileRows % (16 * kRowWarps) == 0 && kTileColumns % (16 * kColumnWarps) == 0, "warps take whole slabs");
  static_assert(kInSlabs % Shape::kHeights == 0, "each height is whole slabs for every warp");
  static_assert(!kStagedScales || kTileRows <= kThreads && kTileColumns <= kThreads,
                "a thread copies one scale of each");

  // A stage is the inputs, the weights, and then any scales: a float for each row of the one and of the other.
  using Inputs = StagedRows<Shape, kTileRows, Shape::kInBits>;
  using Weights = StagedRows<Shape, kTileColumns, Shape::kWeightBits>;
  static constexpr int kScalesAt = Inputs::kBytes + Weights::kBytes;
  static constexpr int kStageBytes = kScalesAt + (kStagedScales ? 4 * (kTileRows + kTileColumns) : 0);

  // A warp's accumulators for each of its slabs of inputs, in the order of storeSums.
  using Sums = float[kInSlabs][8 * kWeightSlabs];
  static DEVICE constexpr int sumsAt(int slab, bool lower) {
    return kGated ? 4 * (slab + lower * kWeightSlabs) : 8 * slab + 4 * lower;
  }

  // Each returns where a slab of this warp starts, among the rows of a stage.
  static DEVICE int inSlab(int s) { return 16 * (s * kRowWarps + threadIdx.x / 32 / kColumnWarps); }
  static DEVICE int weightSlab(int s) { return 16 * (threadIdx.x / 32 % kColumnWarps * kWeightSlabs + s); }

  // Each loads vectors 2i and 2i + 1 of a slab's rows. Inputs come as the left operand of an mma; weights as two right
  // ones, of the upper and of the lower rows.
  static DEVICE uint4 loadInputs(u32 stage, int s, int i) {
    const u32 first = Inputs::offset(inSlab(0) + laneId() % 16, laneId() / 16);
    return loadMatrices(stage + (first ^ 32 * i) + s * kRowWarps * 16 * Inputs::kRowBytes);
  }
  static DEVICE uint4 loadWeights(u32 stage, int s, int i) {
    const u32 first = Weights::offset(weightSlab(0) + laneId() / 16 * 8 + laneId() % 8, laneId() / 8 % 2);
    return loadMatrices(stage + (first ^ 32 * i) + Inputs::kBytes + s * 16 * Weights::kRowBytes);
  }

  // A tile with its columns.
  struct Job : Tile {
    int firstColumn;

    // Returns the row of an expert's weights that lies at a row of a stage, or some whole slabs further on.
    DEVICE int weightRow(u32 row, int slabs = 0) const {
      const int column = firstColumn + (kGated ? row / 16 * 8 + row % 8 : row) + slabs * kSlabOutputs;
      return (kN % kTileOutputs == 0 ? column : min(column, kN - 1)) + (kGated ? row / 8 % 2 * kN : 0);
    }
  };

  // Blocks that run together should share their operands in the L2 cache, so a dense layer's tiles go down bands of
  // eight row tiles. An expert's go along their rows.
  static DEVICE Job findJob(const Op& p) {
    constexpr int kBandHeight = Shape::kGrouped ? 1 : 8;
    const int i = blockIdx.x, rowTiles = p.rowTiles();
    const int top = i / (kBandHeight * kColumnTiles) * kBandHeight, within = i % (kBandHeight * kColumnTiles);
    const int height = kBandHeight == 1 ? 1 : min(kBandHeight, rowTiles - top);
    return {p.tile(top + within % height), within / height * kTileOutputs};
  }

  // Brings a job's steps to shared memory.
  class Ring {
    const char *in, *weights;
    int inRows[Inputs::kCopies];  // negative past the tile's end
    const float *inScales, *weightScales;
    u32 reading, writing;  // stages

    static DEVICE u32 stage(int i) {
      extern __shared__ __align__(128) uint4 stages[];
      return sharedAddress(stages) + i * kStageBytes;
    }

    template <int kParts>
    DEVICE void copy(u32 to, int step, int part) const {
      constexpr int kCopies = Inputs::kCopies + Weights::kCopies;
      const bool active = step < kSteps;
#pragma unroll
      for (int i = 0; i < Inputs::kCopies; i++) {
        if (i * kParts / kCopies != part) continue;
        Inputs::copy(active && inRows[i] >= 0, to, i, in, inRows[i], Shape::kInPitch, step);
      }
#pragma unroll
      for (int i = 0; i < Weights::kCopies; i++) {
        if ((Inputs::kCopies + i) * kParts / kCopies != part) continue;
        const int rows =
            job.weightRow(Weights::ownRow(), i * Weights::kCopyRows / 16) - job.weightRow(Weights::ownRow());
        Weights::copy(active, to + Inputs::kBytes, i, weights, rows, Weights::kWholeRowBytes, step);
      }
      if (kStagedScales && part == 0 && active) {
        if (threadIdx.x < kTileRows) copyWordAsync(to + kScalesAt + 4 * threadIdx.x, inScales + step);
        if (threadIdx.x < kTileColumns)
          copyWordAsync(to + kScalesAt + 4 * (kTileRows + threadIdx.x), weightScales + step);
      }
      if (part == kParts - 1) commitCopies();
    }

   public:
    const Job job;

    // Starts to fill all stages but one.
    DEVICE Ring(const Op& p, Job job) : reading(stage(kStages - 1)), job(job) {
      in = reinterpret_cast<const char*>(p.in);
      weights = reinterpret_cast<const char*>(p.weight) +
                (u64(job.expert) * Op::kWeightRows + job.weightRow(Weights::ownRow())) * Weights::kWholeRowBytes;
#pragma unroll
      for (int i = 0; i < Inputs::kCopies; i++) {
        const int row = Inputs::ownRow() + i * Inputs::kCopyRows;
        inRows[i] = row < job.rows ? p.inRow(job.first + row) : -1;
      }
      if constexpr (kStagedScales) {
        const u32 band =
            job.expert * ceilDiv(Op::kWeightRows, Shape::kBand) + job.weightRow(threadIdx.x) / Shape::kBand;
        inScales = p.inScales + u64(p.inRow(job.first + min(int(threadIdx.x), job.rows - 1))) * kSteps;
        weightScales = static_cast<const float*>(p.scales) + band * kSteps;
      }
#pragma unroll
      for (int step = 0; step < kStages - 1; step++) copy<1>(stage(step), step, 0);
    }

    // Waits for the next step, and returns its stage. The whole block calls it, once it has read the last.
    DEVICE u32 advance() {
      awaitCopies<kStages - 2>();
      __syncthreads();
      writing = reading;
      return reading = reading == stage(kStages - 1) ? stage(0) : reading + kStageBytes;
    }

    // Goes on refilling the stage that was read before a step. It is called for each slice of the step, in order.
    DEVICE void refill(int step, int slice) const {
      if (slice < Shape::kCopyParts) copy<Shape::kCopyParts>(writing, step + kStages - 1, slice);
    }
  };

  // Multiply::sum<kHeight> adds all of K to the sums of a warp's first kHeight slabs of inputs.
  template <class Multiply, int kHeight = kInSlabs>
  static DEVICE void sumLeast(const Op& p, Ring& ring, Sums& c) {
    constexpr int kLower = kHeight - kInSlabs / Shape::kHeights;
    if constexpr (kLower > 0) {
      if (ring.job.rows <= 16 * kRowWarps * kLower) return sumLeast<Multiply, kLower>(p, ring, c);
    }
    Multiply::template sum<kHeight>(p, ring, c);
  }

  // Stores the slabs from s on. It looks up all their rows first, since a load cannot pass the stores before it.
  template <int s = 0>
  static DEVICE void store(const Op& p, const Job& job, const Sums& c) {
    const OutRows<Shape> rows(p, job, inSlab(s));
    if constexpr (s + 1 < kInSlabs) store<s + 1>(p, job, c);
    storeSums(p, rows, job.firstColumn + weightSlab(0) / 16 * kSlabOutputs, c[s]);
  }

  template <class Multiply>
  static DEVICE void run(const Op& p) {
    pdlWait();
    if (blockIdx.x >= p.rowTiles() * kColumnTiles) return;
    Ring ring(p, findJob(p));
    Sums c = {};
    sumLeast<Multiply>(p, ring, c);
    store(p, ring.job, c);
  }
};
