// What the scans' chunked forms share. They take a long chunk through the tensor cores in tiles of 16 tokens.
//
// A block takes 64 columns of one head's state, and a warp 16 of those. The warp keeps their transpose, [16, kKeyDim],
// in accumulators as mma.cuh describes them, so its results are transposed too: a row for each of its columns, and a
// column for each token. A float32 operand is split into three BF16 terms, which hold all its bits.
//
// Shape: that of scan.cuh.
#pragma once
#include "mma.cuh"
#include "scan.cuh"

constexpr int kTile = 16, kBlockColumns = 64, kTileThreads = 128, kTerms = 3;

// Returns the upper halves of two floats as a pair of BF16, and leaves in them what those lack.
DEVICE u32 takeTerm(float& first, float& second) {
  const u32 pair = __byte_perm(__float_as_uint(first), __float_as_uint(second), kHighHalves);
  const float2 taken = unpackBF16(pair);
  first -= taken.x, second -= taken.y;
  return pair;
}

// A 16 x 16 matrix as the terms of mma's left operand, largest first. Its words are in the order of accumulators:
//
//   x z
//   y w
struct Terms {
  uint4 at[kTerms];

  static DEVICE Terms of(const float* c) {
    float x[] = {c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7]};
    Terms terms;
#pragma unroll
    for (int i = 0; i < kTerms; i++) {
      terms.at[i] = {takeTerm(x[0], x[1]), takeTerm(x[2], x[3]), takeTerm(x[4], x[5]), takeTerm(x[6], x[7])};
    }
    return terms;
  }
};

// c[16 x 16] += a bᵀ, where both are laid out as left operands.
DEVICE void multiply(float* c, uint4 a, uint4 b) {
  mma(c, a, b.x, b.z);
  mma(c + 4, a, b.y, b.w);
}

// The same for terms. All products but the largest go to `lesser`, which may be c: the tensor cores truncate each sum.
DEVICE void multiply(float* c, float* lesser, const Terms& a, uint4 b) {
#pragma unroll
  for (int i = kTerms - 1; i >= 0; i--) multiply(i ? lesser : c, a.at[i], b);
}

DEVICE void multiply(float* c, float* lesser, const Terms& a, const Terms& b) {
#pragma unroll
  for (int order = kTerms - 1; order >= 0; order--) {
#pragma unroll
    for (int i = 0; i <= order; i++) multiply(order ? lesser : c, a.at[i], b.at[order - i]);
  }
}

// The row and the column of a lane's i-th accumulator.
DEVICE int rowOf(int i, int lane = laneId()) { return lane / 4 + i / 2 % 2 * 8; }
DEVICE int columnOf(int i, int lane = laneId()) { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

DEVICE void unpack(float (&c)[8], uint4 m) {
  const Vec8 x = Vec8::of(m);
#pragma unroll
  for (int i = 0; i < 8; i++) c[i] = x.at[i];
}

// A tile's rows in shared memory. The padding spreads a column over the banks.
template <class T, int kWidth>
struct TileRows {
  static constexpr int kPerCopy = 16 / sizeof(T), kCopies = kWidth / kPerCopy;
  alignas(16) T at[kTile][kWidth + kPerCopy];

  // The first kTileThreads threads start to copy rows that lie `stride` apart. Those from `count` on become zeros.
  DEVICE void copy(const T* from, int stride, int count) {
#pragma unroll
    for (int round = 0; round < ceilDiv(kTile * kCopies, kTileThreads); round++) {
      const int i = threadIdx.x % kTileThreads + round * kTileThreads;
      const int row = i / kCopies, column = i % kCopies * kPerCopy;
      if (row >= kTile) continue;
      copyAsync(sharedAddress(&at[row][column]), from + (min(row, count - 1) * stride + column), row < count);
    }
  }

  // These return 16 columns of BF16 as a left operand: as they lie, or with a column for each token.
  DEVICE uint4 byToken(int first) const {
    return loadMatrices(sharedAddress(&at[laneId() % 16][first + laneId() / 16 * 8]));
  }
  DEVICE uint4 byChannel(int first) const {
    return loadMatricesTransposed(sharedAddress(&at[laneId() % 8 + laneId() / 16 * 8][first + laneId() / 8 % 2 * 8]));
  }
};

// A block's place among the columns of all heads.
template <class Shape>
struct TileBlock {
  static_assert(Shape::kValueDim % kBlockColumns == 0, "a block takes 64 columns of one head");
  int channel = kBlockColumns * blockIdx.x, head = channel / Shape::kValueDim;
};

// As __syncthreads, for a block whose warps call it from different places.
template <int kThreads>
DEVICE void syncTiles() {
  waitAtBarrier(0, kThreads);
}

// Calls visit(sequence, start, end) for the block's long chunks, and twice for one that has a snapshot
// within it. The grid's rows take them by turns.
template <class Shape, class Visit>
DEVICE void forEachLongChunk(const Scan& s, Visit visit) {
  pdlWait();
#pragma unroll 1
  for (int sequence = *s.decodes + blockIdx.y; sequence < *s.decodes + *s.chunks; sequence += gridDim.y) {
    if (!s.takesTiles<Shape>(sequence)) continue;
    s.forEachPart(sequence, [&](int start, int end) { visit(sequence, start, end); });
  }
}

// A Rule has a Stage of shared memory; `fetch(Stage&, token, count)`, which starts to copy a tile into one; and
// `step(state, Stage, count, result)`. The first kTileThreads threads call both. All the Rule's kThreads meet at a
// barrier before each chunk, and before each tile's step.
template <class Shape, int kStages, class Rule>
DEVICE void runTiles(const Scan& s, const Rule& rule, typename Rule::Stage (&stages)[kStages]) {
  constexpr int kKeyDim = Shape::kKeyDim, kValueDim = Shape::kValueDim, kWidth = Shape::kHeads * kValueDim;
  const TileBlock<Shape> block;
  const int channel = block.channel + 16 * warpId();
  forEachLongChunk<Shape>(s, [&](int sequence, int start, int end) {
    const auto fetch = [&](int tile) {
      const int token = start + tile * kTile;
      if (token < end) rule.fetch(stages[tile % kStages], token, min(end - token, kTile));
      commitCopies();
    };
    syncTiles<Rule::kThreads>();  // the stages are free
#pragma unroll
    for (int tile = 0; tile < kStages - 1; tile++) fetch(tile);

    const auto stateIn = [&](u64 slot) {
      const u64 firstRow = (slot * Shape::kHeads + block.head) * kKeyDim;
      return s.state + firstRow * kValueDim + channel % kValueDim + columnOf(0) * kValueDim + rowOf(0);
    };
    // After a snapshot, a thread reads back what it has just stored.
    const float* kept = stateIn((start == s.starts[sequence] ? s.sequenceSlots : s.snapshotSlots)[sequence]);
    const auto place = [](int i) { return columnOf(i, 0) * kValueDim + rowOf(i, 0); };  // a constant takes no register
    const bool resumes = s.positions[start] > 0;
    float state[kKeyDim / 2];
#pragma unroll
    for (int i = 0; i < kKeyDim / 2; i++) state[i] = resumes ? kept[place(i)] : 0;

#pragma unroll 1
    for (int tile = 0, token = start; token < end; tile++, token += kTile) {
      awaitCopies<kStages - 2>();
      syncTiles<Rule::kThreads>();
      fetch(tile + kStages - 1);
      float result[8];
      rule.step(state, stages[tile % kStages], min(end - token, kTile), result);
      float* out = s.out + u64(token + columnOf(0)) * kWidth + channel + rowOf(0);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        if (token + columnOf(i) < end) out[columnOf(i, 0) * kWidth + rowOf(i, 0)] = result[i];
      }
    }
    s.forEachSlot(sequence, end, [&](int slot) {
#pragma unroll
      for (int i = 0; i < kKeyDim / 2; i++) stateIn(slot)[place(i)] = state[i];
    });
  });
}
