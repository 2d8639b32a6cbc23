// What the GEMMs of one row share. Their time is that of reading the weights, and of starting and ending. With one row,
// every block can afford to repeat the small operation that comes before the GEMM, which then needs no launch.
//
// A block multiplies kSlabs slabs of weights, and kSplits warps split the K of each. Weights go straight from global
// memory to registers, and the input row lies in shared memory.
//
// Shape: that of gemv_formats.cuh, and
//   kSlabs, kSplits
//   kBatch      the steps that a warp has on their way at once
//   kResident   the blocks that must fit on a multiprocessor
//   kOrdered    the warps of a slab work as gemv_ordered.cuh describes, and do not split K
#pragma once
#include "gemv_formats.cuh"
#include "gemv_ordered.cuh"

// As std::conditional.
template <bool kFirst, class First, class Second>
struct Choose {
  using Type = First;
};

template <class First, class Second>
struct Choose<false, First, Second> {
  using Type = Second;
};

template <class Shape>
struct Gemv {
  using Op = Gemm<Shape>;
  static constexpr bool kOrdered = Shape::kOrdered;
  using Step = typename Choose<kOrdered, OrderedStep, decltype(stepOfFormat<Shape>())>::Type;
  static constexpr int kK = Shape::kK, kSlabs = Shape::kSlabs, kSplits = Shape::kSplits;
  static constexpr int kThreads = 32 * kSlabs * kSplits, kSlabOutputs = Op::kGated ? 8 : 16;
  static constexpr int kSteps = ceilDiv(kK, Step::kChannels), kWarpSteps = ceilDiv(kSteps, kSplits);
  static constexpr int kBatch = Shape::kBatch < kWarpSteps ? Shape::kBatch : kWarpSteps;

  // Input rows in shared memory, each padded with zeros to a whole warp's vectors.
  template <int kRows>
  struct Inputs {
    static constexpr int kStepVecs = Step::kChannels / 8, kRowVecs = 32 * ceilDiv(kK, 32 * 8);
    static constexpr int kVecs = ceilDiv(kRows * kRowVecs, kThreads);  // of each thread

    // A thread's vectors, on their way.
    struct Share {
      uint4 at[kVecs];
    };

    typename Step::Input steps[kRows][kRowVecs / kStepVecs];

    static DEVICE int row(int j) { return (threadIdx.x + j * kThreads) / kRowVecs; }
    static DEVICE int channel(int j) { return (threadIdx.x + j * kThreads) % kRowVecs * 8; }
    static DEVICE bool inside(int j) { return row(j) < kRows && channel(j) < kK; }

    static DEVICE Share load(const bf16* in) {
      Share share = {};
#pragma unroll
      for (int j = 0; j < kVecs; j++) {
        if (inside(j)) share.at[j] = *reinterpret_cast<const uint4*>(in + row(j) * kK + channel(j));
      }
      return share;
    }

    DEVICE void store(const Share& share) {
#pragma unroll
      for (int j = 0; j < kVecs; j++) {
        if (row(j) < kRows) steps[row(j)][channel(j) / Step::kChannels].store(channel(j) / 8 % kStepVecs, share.at[j]);
      }
    }
  };

  // The sums of all warps, in shared memory: a slab's eight upper rows, and then its eight lower ones.
  struct Sums {
    static constexpr int kTerms = kOrdered ? 1 : kSplits;

    float at[kSlabs][kTerms][16];

    DEVICE float of(int slab, int row) const {
      float sum = 0;
#pragma unroll
      for (int split = 0; split < kTerms; split++) sum += at[slab][split][row];
      return sum;
    }

    // Returns output i of the block.
    DEVICE float finish(const Op& p, int i, float scale, Bias bias) const {
      const int slab = i / kSlabOutputs, row = i % kSlabOutputs;
      return p.finish(scale, bias, of(slab, row), Op::kGated ? of(slab, row + 8) : 0);
    }
  };

  // A warp's share of its slab.
  class SplitWarp {
    const Op& p;
    const int split = u32(warpId()) % kSplits, firstStep = split * kWarpSteps;
    const typename Step::Place place;
    typename Step::Sums own{p, place};
    Step held[kBatch];

    DEVICE bool has(int i) const { return i < kWarpSteps && (kSteps % kSplits == 0 || firstStep + i < kSteps); }

   public:
    static DEVICE int slab() { return u32(warpId()) / kSplits; }

    // Starts to load the weights.
    DEVICE SplitWarp(const Op& p, int expert, int firstColumn)
        : p(p), place(p, expert, firstColumn, firstStep * Step::kChannels) {
#pragma unroll
      for (int i = 0; i < kBatch; i++) {
        if (has(i)) held[i].load(p, place, i);
      }
    }

    DEVICE void multiply(const typename Step::Input* in, Sums& sums) {
      constexpr int kUnroll = kWarpSteps <= 12 ? 12 : 1;
#pragma unroll kUnroll
      for (int first = 0; first < kWarpSteps; first += kBatch) {
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
          if (has(first + i)) held[i].addTo(own, in[firstStep + first + i]);
          if (has(first + kBatch + i)) held[i].load(p, place, first + kBatch + i);
        }
      }
      if (laneId() % 4 > 0) return;
#pragma unroll
      for (int half = 0; half < 2; half++)
        sums.at[threadIdx.x / 32 / kSplits][split][8 * half + laneId() / 4] = own.of(half);
    }
  };

  using Warp = typename Choose<kOrdered, OrderedWarp<Shape>, SplitWarp>::Type;

  static DEVICE int slab() { return Warp::slab(); }
};
