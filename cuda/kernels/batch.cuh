// A step's sequences, as every kind of attention and recurrence reads them.
#pragma once
#include "base.cuh"

// As ops.Batch. The first sequences are "decodes", which bring one token each, so that decode s brings token s. The
// others are "chunks" of a prefill.
struct Batch {
  const int *tokens, *decodes, *chunks;  // how many of each this step has
  const int* positions;                  // [tokens]: within the token's sequence
  const int* slotMapping;                // [tokens]: page * kPageSize + offset, where its key and value go
  const int* starts;                     // [sequences + 1]: each sequence's first token
  const int* blockTableStarts;           // [sequences]: where each one's block table begins
  const int* blockTables;                // the pages of all sequences, end to end
};

// Where a sequence's work takes several blocks, sequence s owns those from firstBlock(s) on. Returns the owner of a
// block among sequences low to high - 1, by bisection, or -1.
template <class FirstBlock>
DEVICE int findOwner(int block, int low, int high, FirstBlock firstBlock) {
  if (low == high || block < firstBlock(low) || block >= firstBlock(high)) return -1;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (firstBlock(middle) <= block) low = middle;
    else high = middle;
  }
  return low;
}
