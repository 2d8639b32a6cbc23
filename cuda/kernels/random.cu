// ops.Random.
//
// Constants: kF32, for the type of out.
#include "base.cuh"

KERNEL void random(u64 seed, float mean, float deviation, void* out, u64 size) {
  constexpr float kStep = 1.7320508075688772 / (1 << 23);
  followPrevious();
  for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < size; i += u64(gridDim.x) * blockDim.x) {
    const float value = mean + deviation * (float(int(hash(seed, i) >> 32) >> 8) * kStep);
    if (kF32) static_cast<float*>(out)[i] = value;
    else static_cast<bf16*>(out)[i] = bf16(pack(value, 0));
  }
}
