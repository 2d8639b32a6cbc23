// A tiled GEMM with quantised weights, for any card from sm_80 on. It serves dense layers and, grouped by expert, MoE
// layers. The epilogue may add a bias, accumulate, or apply SwiGLU, for which a matrix has 2 kN rows.
//
//   in: [rows, kK] bf16; weight: [experts, kN, kK] in a format of quant_gemm.cuh, with scales
//   -> out: [rows, kN] = in · weightᵀ
//
// Weights stay packed in shared memory, and each warp dequantises its own to BF16 in registers.
//
// Shape: that of quant_gemm.cuh, and of gemm_mma.cuh, which describes the block.
#include "gemm_mma.cuh"
#include "quant_gemm.cuh"

template <class Shape>
struct MultiplyDequantized {
  using Block = MmaBlock<Shape>;
  using Job = typename Block::Job;
  using Sums = typename Block::Sums;
  using Q = Quant<Shape>;
  using Scale = typename Q::Scale;
  // A lane has row g of each eight: of the upper rows of its warp's first slab, of the lower rows, and so on.
  static constexpr int kLaneRows = 2 * Block::kWeightSlabs, kSlices = 4;
  static constexpr int kStepK = Shape::kStepK, kStepScales = Shape::kGroup % kStepK == 0 ? 1 : 2;

  static_assert(kStepK == 16 * kSlices, "one ldmatrix holds a step of a slab of 4 bits");

  static DEVICE int ownRow(int i) { return Block::weightSlab(0) + 8 * i + laneId() / 4; }

  // The scales of two steps in shared memory, ready for dequantize. A thread brings those of one row of weights.
  class Scales {
    static_assert(Shape::kTileColumns <= Block::kThreads);

    typename Q::ScaleRow row;
    typename Q::StoredScale loaded[kStepScales];

    DEVICE void load(const Gemm<Shape>& p, int step) {
#pragma unroll
      for (int j = 0; j < kStepScales; j++) loaded[j] = row.at(p, step * kStepK + 32 * j);
    }

   public:
    static DEVICE Scale& at(u32 step, int j, int row) {
      __shared__ __align__(128) Scale table[2][kStepScales][Shape::kTileColumns];
      return table[step % 2][j][row];
    }

    DEVICE Scales(const Gemm<Shape>& p, const Job& job)
        : row(job.expert, job.weightRow(threadIdx.x % Shape::kTileColumns)) {
      load(p, 0);
    }

    // Gives the block a step's scales, to be read after the next barrier, and asks for the following ones.
    DEVICE void post(const Gemm<Shape>& p, int step) {
#pragma unroll
      for (int j = 0; j < kStepScales && threadIdx.x < Shape::kTileColumns; j++)
        at(step, j, threadIdx.x) = loaded[j].prepared();
      load(p, step + 1);
    }
  };

  // A step of this lane's rows of weights.
  struct StepWeights {
    u32 stage;
    uint4 words[Block::kWeightSlabs];  // of 4 bits: this lane's in each of a slab's chunks

    DEVICE explicit StepWeights(u32 stage) : stage(stage) {
#pragma unroll
      for (int w = 0; Q::kBits == 4 && w < Block::kWeightSlabs; w++) words[w] = Block::loadWeights(stage, w, 0);
    }

    // Returns 16 channels of row i, as the right operand of an mma.
    DEVICE uint2 operand(int i, int slice, Scale scale) const {
      const auto pair = [&](int j) {
        if (Q::kBits == 4) return Q::dequantize(wordOf(words[i / 2], i % 2 * 2 + slice / 2), slice % 2 * 2 + j, scale);
        const u32 first = Block::Weights::offset(ownRow(0), slice) + 2 * (laneId() % 4);
        const u32 further = Block::Inputs::kBytes + 8 * i * Block::Weights::kRowBytes + 8 * j;
        return Q::dequantize(loadHalfWord(stage + first + further), 0, scale);
      };
      return {pair(0), pair(1)};
    }
  };

  template <int kHeight>
  static DEVICE void sum(const Gemm<Shape>& p, typename Block::Ring& ring, Sums& c) {
    Scales scales(p, ring.job);
    scales.post(p, 0);
#pragma unroll 1
    for (int step = 0; step < Block::kSteps; step++) {
      const u32 stage = ring.advance();
      const StepWeights weights(stage);
      Scale own[kLaneRows];
#pragma unroll
      for (int slice = 0; slice < kSlices; slice++) {
        uint2 b[kLaneRows];
#pragma unroll
        for (int i = 0; i < kLaneRows; i++) {
          if (slice % (kSlices / kStepScales) == 0) own[i] = Scales::at(step, slice / 2, ownRow(i));
          b[i] = weights.operand(i, slice, own[i]);
        }
#pragma unroll
        for (int s = 0; s < kHeight; s++) {
          const uint4 a = Block::loadInputs(stage, s, slice);
#pragma unroll
          for (int i = 0; i < kLaneRows; i++) mma(&c[s][Block::sumsAt(i / 2, i % 2)], a, b[i].x, b[i].y);
        }
        ring.refill(step, slice);
      }
      scales.post(p, step + 1);
    }
#pragma unroll
    for (int i = 0; i < 4 * kLaneRows; i++) {
      const int row = ring.job.weightRow(Block::weightSlab(0) + i / 4 * 8 + 2 * (laneId() % 4) + i % 2);
      const float factor = Q::kSumFactor * Q::rowScale(p, ring.job.expert, row);
#pragma unroll
      for (int s = 0; s < kHeight; s++) c[s][Block::sumsAt(i / 8, i / 4 % 2) + i % 4] *= factor;
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(MmaBlock<Shape>::kThreads) quant_gemm_mma(const __grid_constant__ Gemm<Shape> p) {
  MmaBlock<Shape>::template run<MultiplyDequantized<Shape>>(p);
}
