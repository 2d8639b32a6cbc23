// What the scans share (ops.StateSpaceScan, ops.DeltaScan): the walk through a sequence's tokens, with its state in
// registers.
//
//   state: [sequence slots, kHeads, kKeyDim, kValueDim] f32 -> out: [tokens, kHeads, kValueDim] f32
//
// A state's columns do not depend on each other. So a warp takes 16 columns of one head, and needs no other warp. Lane
// (g, t) = (lane / 4, lane % 4) holds columns 4t to 4t + 3 of the g-th eighth of the rows. The grid is (blocks of
// columns, sequences). Decodes and chunks take the same steps, so their results have the same bits.
//
// Shape: kHeads, kKeyDim, kValueDim; kWarps; kLongChunk, the fewest tokens that are left to scan_tiles.cuh, or 0.
#pragma once
#include "activation.cuh"
#include "state_batch.cuh"

// Adds up over the lanes that hold the same columns.
DEVICE float sumRows(float x) { return reduceLanes<4>(x, Sum()); }
DEVICE float4 sumRows(float4 x) { return {sumRows(x.x), sumRows(x.y), sumRows(x.z), sumRows(x.w)}; }

// A lane's part of a vector that has an element for each row of the state. Its alignment allows the widest loads.
template <class T, int n>
struct alignas(sizeof(T) * n % 16 ? sizeof(T) * n % 8 ? 4 : 8 : 16) Part {
  T at[n];

  static DEVICE Part load(const void* p) { return *static_cast<const Part*>(p); }
};

// Returns element i of a part that holds pairs of BF16.
template <int n>
DEVICE float element(const Part<u32, n>& pairs, int i) {
  const float2 pair = unpackBF16(pairs.at[i / 2]);
  return i % 2 ? pair.y : pair.x;
}

// A lane's place in a state.
template <class Shape>
struct ScanLane {
  static_assert(Shape::kKeyDim % 16 == 0 && Shape::kKeyDim <= 128, "a lane holds up to eight pairs of rows");
  static_assert(Shape::kValueDim % 16 == 0, "a warp takes 16 columns of one head");
  static constexpr int kRows = Shape::kKeyDim / 8;

  int channel = 16 * (blockIdx.x * Shape::kWarps + warpId()) + 4 * (laneId() % 4);  // among those of all heads
  int head = channel / Shape::kValueDim, row = laneId() / 4 * kRows;
};

struct Scan : StateBatch {
  const bf16* in;
  const float* steps;
  float *state, *out;

  template <class Shape>
  DEVICE bool takesTiles(int sequence) const {
    const int end = starts[sequence + 1];
    return Shape::kLongChunk > 0 && end - starts[sequence] >= Shape::kLongChunk && keptEnd(sequence) == end;
  }
};

// A Rule has `Token load(token)`, which fetches what a lane needs of a token, and `float4 step(state, Token)`, which
// updates the lane's rows and returns the results of its columns.
template <class Shape, class Rule>
DEVICE void runScan(const Scan& s, const ScanLane<Shape>& lane, const Rule& rule) {
  constexpr int kHeads = Shape::kHeads, kKeyDim = Shape::kKeyDim, kValueDim = Shape::kValueDim;
  constexpr int kRows = ScanLane<Shape>::kRows;
  const int sequence = blockIdx.y;
  pdlWait();
  if (sequence >= *s.decodes + *s.chunks || lane.head >= kHeads || s.takesTiles<Shape>(sequence)) return;

  const int start = s.starts[sequence], end = s.starts[sequence + 1];
  const auto rowsIn = [&](u64 slot) {
    const u64 firstRow = (slot * kHeads + lane.head) * kKeyDim + lane.row;
    return reinterpret_cast<float4*>(s.state + firstRow * kValueDim + lane.channel % kValueDim);
  };
  const float4* rows = rowsIn(s.sequenceSlots[sequence]);
  const bool resumes = s.positions[start] > 0;
  float4 state[kRows];
#pragma unroll
  for (int i = 0; i < kRows; i++) state[i] = resumes ? rows[i * kValueDim / 4] : float4{};

  auto next = rule.load(start);
  s.forEachPart(sequence, [&](int first, int last) {
#pragma unroll 1
    for (int token = first; token < last; token++) {
      const auto now = next;
      next = rule.load(min(token + 1, end - 1));
      const float4 result = rule.step(state, now);
      if (lane.row == 0) *reinterpret_cast<float4*>(s.out + u64(token) * kHeads * kValueDim + lane.channel) = result;
    }
    s.forEachSlot(sequence, last, [&](int slot) {
#pragma unroll
      for (int i = 0; i < kRows; i++) rowsIn(slot)[i * kValueDim / 4] = state[i];
    });
  });
}
