// A dense layer (ops.Linear) for one row, with the RMSNorm before it (ops.Norm) if there is one.
//
//   in: [kK] bf16, or the norm of a stream: [kK] f32; weight: [kN, kK] -> out: [kN] = in · weightᵀ
//
// Shape: that of gemv.cuh; kNorm.
#include "gemv.cuh"

struct InputNorm {
  const float *stream, *weight;
  bf16* out;  // the first block writes it, for other operations
  float eps;
};

// A thread's share of the norm. The constructor loads only weights, so it may run before pdlWait.
template <class Shape, class Input>
class Normaliser {
  const InputNorm& norm;
  Vec8 weights[Input::kVecs] = {};

  // Adds in the order of residual.cu, which has a thread for each vector, however many this block has.
  static DEVICE float sumSquares(const Vec8 (&x)[Input::kVecs]) {
    constexpr int kParts = Input::kRowVecs / 32;
    __shared__ float parts[kParts];
#pragma unroll
    for (int j = 0; j < Input::kVecs; j++) {
      const float part = reduceLanes(x[j].squares(), Sum());
      if (laneId() == 0 && Input::row(j) == 0) parts[Input::channel(j) / (32 * 8)] = part;
    }
    __syncthreads();
    return reduceLanes(laneId() < kParts ? parts[laneId()] : 0, Sum());
  }

 public:
  DEVICE Normaliser(const InputNorm& norm) : norm(norm) {
#pragma unroll
    for (int j = 0; j < Input::kVecs; j++) {
      if (Shape::kNorm && Input::inside(j)) weights[j] = Vec8::load(norm.weight + Input::channel(j));
    }
  }

  // The whole block calls it.
  DEVICE typename Input::Share apply() const {
    Vec8 x[Input::kVecs] = {};
#pragma unroll
    for (int j = 0; j < Input::kVecs; j++) {
      if (Input::inside(j)) x[j] = Vec8::load(norm.stream + Input::channel(j));
    }
    const float scale = rsqrtf(sumSquares(x) / Shape::kK + norm.eps);

    typename Input::Share normed = {};
#pragma unroll
    for (int j = 0; j < Input::kVecs; j++) {
      if (!Input::inside(j)) continue;
      const auto value = [&](int i) { return x[j].at[i] * scale * weights[j].at[i]; };
      const auto pair = [&](int i) { return packBF16(value(i), value(i + 1)); };
      normed.at[j] = {pair(0), pair(2), pair(4), pair(6)};
      if (blockIdx.x == 0) *reinterpret_cast<uint4*>(norm.out + Input::channel(j)) = normed.at[j];
    }
    return normed;
  }
};

template <class Shape>
__global__ void __launch_bounds__(Gemv<Shape>::kThreads, Shape::kResident)
    gemv(const __grid_constant__ Gemm<Shape> p, const __grid_constant__ InputNorm norm) {
  using Block = Gemv<Shape>;
  using Input = typename Block::template Inputs<1>;
  constexpr int kOutputs = Shape::kSlabs * Block::kSlabOutputs;
  __shared__ Input input;
  __shared__ typename Block::Sums sums;

  if (*p.count == 0) return pdlLeave();
  const int firstColumn = blockIdx.x * kOutputs;
  const Normaliser<Shape, Input> normaliser(norm);
  const Bias bias = p.biasOf(0, firstColumn + threadIdx.x % kOutputs);
  typename Block::Warp warp(p, 0, firstColumn + Block::slab() * Block::kSlabOutputs);
  pdlWait();

  const float scale = p.scaleOf(0);
  input.store(Shape::kNorm ? normaliser.apply() : Input::load(p.in));
  __syncthreads();
  warp.multiply(input.steps[0], sums);
  __syncthreads();
  if (threadIdx.x < kOutputs) p.storeOne(p.out, firstColumn + threadIdx.x, sums.finish(p, threadIdx.x, scale, bias));
}
