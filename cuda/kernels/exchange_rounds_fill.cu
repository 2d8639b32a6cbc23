// Picks the tokens of one round (ops.FillRound), and gives each its row in the inboxes that it goes to.
//
//   ids and weights: [rows, kTopK] -> positions, returns and factors: [the round's tokens, kTopK]
//
// One block runs it, and takes a tile of tokens at a time, one to a thread. Each inbox has a bit for every token of the
// tile that goes there, so a token's row is the number of bits before its own. The round ends before the first token
// whose row would be past the quota.
//
// Shape: those of places.cuh, and kInboxes, kCapacity and kSum.
#include "places.cuh"
#include "rounds.cuh"

constexpr int kTileWarps = 16, kTileTokens = 32 * kTileWarps;

// As ops.FillRound.
struct FillRound {
  const int *live, *ids;
  const float* weights;
  const Place* places;
  const int* after;
  int *span, *counts, *signalled, *positions, *returns;
  float* factors;
  int rank, skip, mostTokens, quota, countRounds;
};

// A thread's token: the inbox of each choice, or -1, and its row there.
template <class Shape>
struct Token {
  static constexpr int kTopK = Shape::kTopK;

  int to[kTopK], row[kTopK];

  DEVICE Token(const FillRound& op, int token, bool live) {
    int ids[kTopK];
#pragma unroll
    for (int k = 0; k < kTopK; k++) ids[k] = live ? op.ids[token * kTopK + k] : kNoExpert;
#pragma unroll
    for (int k = 0; k < kTopK; k++) {
      bool repeated = false;
#pragma unroll
      for (int j = 0; j < k; j++) repeated |= ids[j] == ids[k];
      to[k] = placeOf<Shape>(repeated ? kNoExpert : ids[k], op.places, op.rank + token).to;
    }
  }

  // The token is the i-th of its round.
  DEVICE void store(const FillRound& op, int token, int i) const {
#pragma unroll
    for (int k = 0; k < kTopK; k++) {
      bool earlier = false, later = false;  // other choices lead to the same inbox
#pragma unroll
      for (int j = 0; j < kTopK; j++) earlier |= j < k && to[j] == to[k], later |= j > k && to[j] == to[k];
      const int home = to[k] * Shape::kCapacity + row[k], at = i * kTopK + k;
      op.positions[at] = to[k] < 0 ? kNoExpert : row[k];
      op.returns[at] = to[k] < 0 || (Shape::kSum && earlier) ? kNoExpert : Shape::kSum ? home : home * kTopK + k;
      op.factors[at] = Shape::kSum && (earlier || later) ? 1 : op.weights[token * kTopK + k];
    }
  }
};

// A round that is being filled. It lies in shared memory.
template <class Shape>
struct Round {
  static constexpr int kInboxes = Shape::kInboxes, kTopK = Shape::kTopK;

  u32 bits[kTileWarps][kInboxes];
  int rows[kInboxes];
  int end;

  // Returns the end of the round that begins with a token, and leaves each inbox's rows. The whole block calls it.
  DEVICE int fill(const FillRound& op, int first, int live, bool stores) {
    int last = max(first, min(live, first + op.mostTokens));
    __syncthreads();
    if (threadIdx.x == 0) end = last;
    for (int i = threadIdx.x; i < kInboxes; i += kTileTokens) rows[i] = 0;
    for (int tile = first; tile < last; tile += kTileTokens) {
      const int mine = tile + threadIdx.x;
      Token<Shape> token(op, mine, mine < last);
      last = findRows(token, mine, op.quota);
      if (mine >= last) continue;
#pragma unroll
      for (int k = 0; k < kTopK; k++) {
        if (token.to[k] >= 0) atomicMax(&rows[token.to[k]], token.row[k] + 1);
      }
      if (stores) token.store(op, mine, mine - first);
    }
    __syncthreads();
    return last;
  }

  // Gives a tile's tokens their rows, and returns the round's end as far as the tile shows it.
  DEVICE int findRows(Token<Shape>& token, int mine, int quota) {
    const int warp = threadIdx.x / 32;
    for (int i = laneId(); i < kInboxes; i += 32) bits[warp][i] = 0;
    __syncwarp();
#pragma unroll
    for (int k = 0; k < kTopK; k++) {
      if (token.to[k] >= 0) atomicOr(&bits[warp][token.to[k]], 1u << laneId());
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kTopK; k++) {
      const int to = max(token.to[k], 0);
      int row = rows[to] + __popc(bits[warp][to] & ((1u << laneId()) - 1));
      for (int before = 0; before < warp; before++) row += __popc(bits[before][to]);
      token.row[k] = row;
      if (token.to[k] >= 0 && row == quota) atomicMin(&end, mine);
    }
    __syncthreads();
    return end;
  }
};

template <class Shape>
__global__ void __launch_bounds__(kTileTokens, 1) exchange_rounds_fill(const __grid_constant__ FillRound op) {
  constexpr int kInboxes = Shape::kInboxes;
  static_assert(kInboxes <= kTileTokens, "a thread stores each inbox's count");
  __shared__ Round<Shape> round;
  pdlWait();
  const int live = *op.live, first = op.skip + (op.after ? *op.after : 0), i = threadIdx.x;
  int rounds = 0, rows = 0;
  for (int next = first; rounds == 0 || (op.countRounds && next < live); rounds++) {
    next = round.fill(op, next, live, rounds == 0);
    if (rounds > 0) continue;
    if (i < kInboxes) op.counts[i] = rows = round.rows[i];
    if (i == 0) op.span[0] = first, op.span[1] = next, op.counts[kInboxes] = op.signalled[kInboxes] = next - first;
  }
  if (i < kInboxes) op.signalled[i] = withRounds(rows, op.countRounds ? rounds : 0);
}
