// Looks up the rows of a token's n-grams (ops.NGramEmbed). A thread takes eight channels of one row.
//
//   table: [any, kDim] bf16 -> out: [tokens, kHeads, kDim] bf16
//
// The table may be gigabytes of host memory, where reads all over it wait for their addresses to be translated. So each
// head's part is cut into kRanges, and a row of the grid copies only what lies in one. Blocks start in order, and those
// that run together then read few pages.
//
// Shape: that of ngram.cuh; kLongest, the tokens of the longest n-gram; kHeads; kDim; kRanges.
#include "ngram.cuh"

template <class Shape>
__global__ void ngram_embed(const __grid_constant__ NGrams<Shape> g,
                            const __grid_constant__ Array<int, Shape::kHeads> sizes, const uint4* table, uint4* out) {
  constexpr int kHeads = Shape::kHeads, kVecs = Shape::kDim / 8, kHeadsOfOrder = kHeads / (Shape::kLongest - 1);
  const int i = blockIdx.x * blockDim.x + threadIdx.x, token = i / kVecs, vec = i % kVecs;
  const int head = blockIdx.y / Shape::kRanges, range = blockIdx.y % Shape::kRanges;
  pdlWait();
  const int sequence = findOwner(token, 0, *g.decodes + *g.chunks, [&](int s) { return g.starts[s]; });
  if (sequence < 0) return;

  u64 hash = 0;
  for (int back = 0, id = 0; back < 2 + head / kHeadsOfOrder; back++) {
    if (back < 2 || id != g.boundary) id = g.id(sequence, token - back);
    hash ^= id * g.multipliers[back];
  }
  const u32 size = sizes.at[head], row = hash % size;
  if (row / (size / Shape::kRanges + 1) != range) return;
  u64 first = 0;
  for (int before = 0; before < head; before++) first += sizes.at[before];
  out[(u64(token) * kHeads + head) * kVecs + vec] = table[(first + row) * kVecs + vec];
}
