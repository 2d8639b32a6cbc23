// Keeps each sequence's last tokens, once ngram_embed has read those before (ops.NGramEmbed). A thread takes a
// sequence.
//
// Shape: that of ngram.cuh.
#include "ngram.cuh"

template <class Shape>
__global__ void ngram_history(const __grid_constant__ NGrams<Shape> g) {
  const int sequence = blockIdx.x * blockDim.x + threadIdx.x;
  pdlWait();
  if (sequence >= *g.decodes + *g.chunks) return;
  // An entry is replaced by a later one, or by a new token.
  g.forEachStore(sequence, [&](int slot, int end) {
    for (int i = 0; i < Shape::kHistory; i++) g.historyOf(slot)[i] = g.id(sequence, end - Shape::kHistory + i);
  });
}
