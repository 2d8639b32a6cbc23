// The gated delta rule (Gated DeltaNet, ops.GatedDeltaRule) for any chunk. It goes token after token, so that a
// result does not depend on where a sequence was cut:
//
//   u = βκ (v - gκ Sᵀk)      result = gρ Sᵀq + ρ (k·q) u      S = g S + k ⊗ u
//
// Here q and k stay as the convolution rounded them, which halves the traffic in shared memory, and ρ and κ are the
// factors that would normalise them.
//
//   scratch: the convolved q, k and v; state S: [sequence slots, kValueHeads, kKeyDim, kValueDim] f32
//
// A state's columns are independent, so a job is 32 columns of one head of one sequence. A team of four warps keeps
// them in registers, a warp eight, and a lane two, of which it has an eighth of the rows. The team stages a round of 16
// tokens in shared memory while the next round is on its way. The blocks take the jobs in turn, first with their first
// teams.
//
// The norm needs a whole head, and is left to gated_delta_norm. Until then a result stays a float32, in memory that is
// there already: its upper 16 bits in out, and its lower 16 in place of the value in scratch.
//
// Shape: that of gated_delta.cuh; kTeams, of a block; kResident, the blocks that must fit a multiprocessor.
#include "gated_delta.cuh"

template <class Shape>
struct GatedDeltaScan {
  using Op = GatedDelta<Shape>;
  static constexpr int kKeyDim = Shape::kKeyDim, kValueDim = Shape::kValueDim;
  static constexpr bool kDecodesToo = Shape::kDecodesToo;

  static constexpr int kTeamThreads = 128, kColumns = 32, kColumnTiles = ceilDiv(kValueDim, kColumns);
  static constexpr int kSequenceJobs = Shape::kValueHeads * kColumnTiles;
  static constexpr int kRound = kTeamThreads / 8;  // tokens
  // Of a key's vectors, share i of eight has i and i + 8.
  static constexpr int kShareVecs = ceilDiv(kKeyDim, 64), kShareRows = 8 * kShareVecs;

  static DEVICE int rowOf(int share, int i) { return i / 8 * 64 + 8 * share + i % 8; }

  // What a token's sums are multiplied by.
  struct alignas(16) Factors {
    float decay, recalled, read, overlap;  // g, -βκ²g, gρ, and an eighth of ρ (k·q) for each share
  };

  struct Round {
    uint4 queries[kRound][kShareVecs][8], keys[kRound][kShareVecs][8];
    float4 values[kRound][kColumns / 4];          // times βκ
    float4 results[kRound][8][kColumns / 4 + 2];  // of each share, and padded so that four lie in different banks
    Factors factors[kRound];
  };

  // A thread's part in moving a round: of one token, a share of the query and the key, and four columns.
  class Mover {
    const Op& d;
    const int head, slot = threadIdx.x % kTeamThreads / 8, share = threadIdx.x % 8, column;
    const Decay decay;
    uint4 q[kShareVecs], k[kShareVecs];
    uint2 v;
    float2 rates;

   public:
    DEVICE Mover(const Op& d, int head, int firstColumn)
        : d(d), head(head), column(firstColumn + 4 * share), decay(d, head) {}

    DEVICE void load(int first, int end) {
      const int token = min(first + slot, end - 1);
#pragma unroll
      for (int i = 0; i < kShareVecs; i++) {
        const int row = rowOf(share, 8 * i);
        q[i] = loadOnce(d.query(token, head) + row, row < kKeyDim);
        k[i] = loadOnce(d.key(token, head) + row, row < kKeyDim);
      }
      v = column < kValueDim ? *reinterpret_cast<const uint2*>(d.value(token, head) + column) : uint2{};
      rates = d.ratesOf(token, head);
    }

    DEVICE void stage(Round& to) const {
      float querySquares = 0, keySquares = 0, overlap = 0;
#pragma unroll
      for (int i = 0; i < kShareVecs; i++) {
        const Vec8 query = Vec8::of(q[i]), key = Vec8::of(k[i]);
        querySquares += query.squares(), keySquares += key.squares();
#pragma unroll
        for (int c = 0; c < 8; c++) overlap = fmaf(query.at[c], key.at[c], overlap);
        to.queries[slot][i][share] = q[i], to.keys[slot][i][share] = k[i];
      }
      const float ofQuery = queryFactor<Shape>(reduceLanes<1, 8>(querySquares, Sum()));
      const float ofKey = keyFactor(reduceLanes<1, 8>(keySquares, Sum()));
      const Update u = decay.update(rates, reduceLanes<1, 8>(overlap, Sum()));
      const float ofValue = u.rate * ofKey;
      to.values[slot][share] = scaleVec4(ofValue, unpackBF16(v));
      if (share == 0)
        to.factors[slot] = {u.decay, -ofValue * ofKey * u.decay, u.decay * ofQuery, u.overlap * ofQuery / 8};
    }

    DEVICE void store(const Round& from, int first, int end) const {
      if (first + slot >= end || column >= kValueDim) return;
      float4 x = from.results[slot][0][share];
#pragma unroll
      for (int i = 1; i < 8; i++) {
        const float4 y = from.results[slot][i][share];
        x = {x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w};
      }
      const auto halves = [&](u32 selector) {
        return uint2{__byte_perm(__float_as_uint(x.x), __float_as_uint(x.y), selector),
                     __byte_perm(__float_as_uint(x.z), __float_as_uint(x.w), selector)};
      };
      *reinterpret_cast<uint2*>(d.result(first + slot, head) + column) = halves(kHighHalves);
      *reinterpret_cast<uint2*>(d.value(first + slot, head) + column) = halves(kLowHalves);
    }
  };

  // A lane's part of the state. Neighbouring lanes have the same rows, so that they read the same shared memory.
  class Columns {
    const int share = laneId() / 4, pair = threadIdx.x % kTeamThreads / 32 * 4 + laneId() % 4;
    float2 state[kShareRows] = {};

    // Calls f with each of the lane's elements, and its place in memory.
    template <class F>
    DEVICE void each(float* head, int firstColumn, F f) {
      const int column = firstColumn + 2 * pair;
#pragma unroll
      for (int i = 0; i < kShareRows; i++) {
        const int row = rowOf(share, i);
        if (row < kKeyDim && column < kValueDim)
          f(state[i], *reinterpret_cast<float2*>(head + row * kValueDim + column));
      }
    }

   public:
    DEVICE void load(float* head, int firstColumn) {
      each(head, firstColumn, [](float2& held, float2& stored) { held = stored; });
    }
    DEVICE void store(float* head, int firstColumn) {
      each(head, firstColumn, [](float2& held, float2& stored) { stored = held; });
    }

    // What a lane needs of a token.
    struct Token {
      uint4 q[kShareVecs], k[kShareVecs];
      float2 v;
      Factors factors;
    };

    DEVICE Token token(const Round& round, int slot) const {
      Token t;
#pragma unroll
      for (int i = 0; i < kShareVecs; i++) t.q[i] = round.queries[slot][i][share], t.k[i] = round.keys[slot][i][share];
      t.v = reinterpret_cast<const float2*>(round.values[slot])[pair];
      t.factors = round.factors[slot];
      return t;
    }

    DEVICE void advance(const Token& t, Round& round, int slot) {
      const Factors& f = t.factors;
      const auto row = [](const uint4(&x)[kShareVecs], int i) { return Vec8::of(x[i / 8]).at[i % 8]; };
      const auto times = [&](const uint4(&x)[kShareVecs]) {
        float2 sum = {};
#pragma unroll
        for (int i = 0; i < kShareRows; i++) {
          sum = {fmaf(row(x, i), state[i].x, sum.x), fmaf(row(x, i), state[i].y, sum.y)};
        }
        return sum;
      };
      const float2 recalled = times(t.k), read = times(t.q);
      const float2 u = {fmaf(f.recalled, reduceLanes<4>(recalled.x, Sum()), t.v.x),
                        fmaf(f.recalled, reduceLanes<4>(recalled.y, Sum()), t.v.y)};
#pragma unroll
      for (int i = 0; i < kShareRows; i++) {
        state[i] = {fmaf(row(t.k, i), u.x, f.decay * state[i].x), fmaf(row(t.k, i), u.y, f.decay * state[i].y)};
      }
      float2* results = reinterpret_cast<float2*>(round.results[slot][share]);
      results[pair] = {fmaf(f.overlap, u.x, f.read * read.x), fmaf(f.overlap, u.y, f.read * read.y)};
    }

    DEVICE void advance(Round& round, int tokens) {
      if (tokens < kRound) {
#pragma unroll 1
        for (int slot = 0; slot < tokens; slot++) advance(token(round, slot), round, slot);
        return;
      }
      // A multiprocessor has few warps, so each token is read while the one before is worked on.
      Token now = token(round, 0);
#pragma unroll 4
      for (int slot = 0; slot < kRound; slot++) {
        const Token next = token(round, (slot + 1) % kRound);
        advance(now, round, slot);
        now = next;
      }
    }
  };

  static DEVICE void syncTeam(int team) {
    if (Shape::kTeams == 1) __syncthreads();
    else waitAtBarrier(team, kTeamThreads);
  }

  static DEVICE void scan(const Op& d, int team, int s, int head, int firstColumn) {
    extern __shared__ uint4 rounds[];
    static_assert(sizeof(Round) <= 31 << 10, "that is what the launcher gives a team");
    Round& round = reinterpret_cast<Round*>(rounds)[team];
    const int start = d.starts[s], cut = d.firstStore(s), last = d.starts[s + 1];
    if (d.isLong(s, last - start)) return;
    Columns columns;
    if (d.positions[start] > 0) columns.load(d.stateOf(s, head), firstColumn);
    Mover mover(d, head, firstColumn);
    pdlWait();

    const auto endOf = [&](int first) { return min(first + kRound, first < cut ? cut : last); };
    mover.load(start, endOf(start));
    for (int first = start, end; first < last; first = end) {
      end = endOf(first);
      mover.stage(round);
      syncTeam(team);
      if (end < last) mover.load(end, endOf(end));
      columns.advance(round, end - first);
      if (end == cut || end == last) {
        d.forEachSlot(s, end, [&](int slot) { columns.store(d.stateIn(slot, head), firstColumn); });
      }
      syncTeam(team);
      mover.store(round, first, end);
    }
  }

  static DEVICE void run(const Op& d) {
    const int team = Shape::kTeams > 1 ? warpId() / 4 : 0;
    const int begin = kDecodesToo ? 0 : *d.decodes * kSequenceJobs, end = (*d.decodes + *d.chunks) * kSequenceJobs;
#pragma unroll 1
    for (int job = begin + team * gridDim.x + blockIdx.x; job < end; job += Shape::kTeams * gridDim.x) {
      scan(d, team, job / kSequenceJobs, job % kSequenceJobs / kColumnTiles, job % kColumnTiles * kColumns);
    }
    pdlWait();
  }
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kTeams* GatedDeltaScan<Shape>::kTeamThreads, Shape::kResident)
    gated_delta_scan(const __grid_constant__ GatedDelta<Shape> d) {
  GatedDeltaScan<Shape>::run(d);
}
