// Paged caches that have one entry for each kRatio tokens (ops.EntryCache). With a ratio of 1, an entry is a position.
#pragma once
#include "kv_cache.cuh"

DEVICE int sequenceOf(const Batch& b, int token) {
  return findOwner(token, 0, *b.decodes + *b.chunks, [&](int s) { return b.starts[s]; });
}

// Returns the block table of a token's sequence.
DEVICE const int* blockTableOf(const Batch& b, int token) {
  return b.blockTables + b.blockTableStarts[sequenceOf(b, token)];
}

// Returns where an entry lies among all the rows of its cache: in the page of its last token.
template <int kRatio>
DEVICE u64 entryRow(const int* table, int entry) {
  constexpr int kPerPage = kRatio < kPageSize ? kPageSize / kRatio : 1;
  const u32 last = entry * kRatio + kRatio - 1;
  return u64(table[last / kPageSize]) * kPerPage + last % kPageSize / kRatio;
}
