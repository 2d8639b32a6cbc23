// A tiled GEMM of FP8 rows and FP8 weights, for any card from sm_80 on. Its operands and its epilogues are those of
// gemm_fp8.cu.
//
// Both operands are widened to F16 in registers, exactly. A step is 128 channels, whose sum is scaled as it joins the
// total.
//
// Shape: that of gemm_mma.cuh, which describes the block; kBand, the rows of weights that share their scales.
#include "fp8.cuh"
#include "gemm_mma.cuh"

// As mma, for F16.
DEVICE void mmaF16(float* c, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Returns four FP8 values as F16, whose bias is 15 and not 7, so at 2^-8 times their value. Each goes through this:
//
//   signExtendBytes   s s s s s s s s s e e e e m m m
//   << 7 & 0xbf80     s 0 e e e e m m m 0 0 0 0 0 0 0
DEVICE uint2 widenToF16(u32 word) {
  return {signExtendBytes<0>(word) << 7 & 0xbf80bf80, signExtendBytes<2>(word) << 7 & 0xbf80bf80};
}

template <class Shape>
struct MultiplyWidened {
  using Block = MmaBlock<Shape>;
  using Sums = typename Block::Sums;
  static constexpr int kWeightSlabs = Block::kWeightSlabs, kSlices = 4;
  // All of a warp's weights have one scale, or its gates one and its ups another.
  static constexpr bool kOneBand =
      Shape::kBand % Block::kWarpOutputs == 0 && (!Block::kGated || Shape::kN % Shape::kBand == 0);

  static_assert(Shape::kStepK == 32 * kSlices, "a step has one pair of scales");

  // Adds 32 channels. A lane has four of each 16 in both operands, and a dot product does not mind their order.
  template <int kHeight>
  static DEVICE void addSlice(Sums& sums, u32 stage, int slice) {
    uint4 weights[kWeightSlabs];
#pragma unroll
    for (int w = 0; w < kWeightSlabs; w++) weights[w] = Block::loadWeights(stage, w, slice);
#pragma unroll
    for (int s = 0; s < kHeight; s++) {
      const uint4 in = Block::loadInputs(stage, s, slice);
#pragma unroll
      for (int vec = 0; vec < 2; vec++) {
        const uint2 upper = widenToF16(vec ? in.z : in.x), lower = widenToF16(vec ? in.w : in.y);
        const uint4 a{upper.x, lower.x, upper.y, lower.y};
#pragma unroll
        for (int w = 0; w < kWeightSlabs; w++) {
          mmaF16(&sums[s][Block::sumsAt(w, false)], a, widenToF16(vec ? weights[w].y : weights[w].x));
          mmaF16(&sums[s][Block::sumsAt(w, true)], a, widenToF16(vec ? weights[w].w : weights[w].z));
        }
      }
    }
  }

  template <int kHeight>
  static DEVICE void addScaled(Sums& c, const Sums& sums, u32 stage) {
    const float* inScales = static_cast<const float*>(__cvta_shared_to_generic(stage + Block::kScalesAt));
    const float* weightScales = inScales + Shape::kTileRows + Block::weightSlab(0);
#pragma unroll
    for (int s = 0; s < kHeight; s++) {
#pragma unroll
      for (int i = 0; i < 8 * kWeightSlabs; i++) {
        const int w = i / 8, lower = i / 4 % 2, j = i % 4, at = Block::sumsAt(w, lower) + j;
        const int row = kOneBand ? 8 * (lower && Block::kGated) : 16 * w + 8 * lower + 2 * (laneId() % 4) + j % 2;
        const float scale = inScales[Block::inSlab(s) + laneId() / 4 + j / 2 * 8] * (weightScales[row] * 0x1p16f);
        c[s][at] = fmaf(sums[s][at], scale, c[s][at]);
      }
    }
  }

  template <int kHeight>
  static DEVICE void sum(const Gemm<Shape>&, typename Block::Ring& ring, Sums& c) {
#pragma unroll 1
    for (int step = 0; step < Block::kSteps; step++) {
      const u32 stage = ring.advance();
      Sums sums = {};
#pragma unroll
      for (int slice = 0; slice < kSlices; slice++) {
        addSlice<kHeight>(sums, stage, slice);
        ring.refill(step, slice);
      }
      addScaled<kHeight>(c, sums, stage);
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(MmaBlock<Shape>::kThreads) gemm_fp8_mma(const __grid_constant__ Gemm<Shape> p) {
  MmaBlock<Shape>::template run<MultiplyWidened<Shape>>(p);
}
