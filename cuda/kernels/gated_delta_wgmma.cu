// The gated delta rule (Gated DeltaNet, ops.GatedDeltaRule) for long prefill chunks on Hopper, in the chunked form of
// gated_delta_tile.cuh.
//
//   scratch: the convolved q, k and v; in: what gated_delta_prepare left;
//   state S: [sequence slots, kValueHeads, 128, kValueDim] f32
//   -> float32 results, which lie as gated_delta_scan leaves them for gated_delta_norm
//
// A state's columns are independent, so a job is 64 columns of one head of one sequence. Blocks stay on their
// multiprocessors and take jobs in turn. Their warps are specialised:
//
//   - One warpgroup carries the state from tile to tile. It holds Sᵀ as accumulators and computes all else transposed
//     too, so that each result is the left operand of the next wgmma, and never leaves its registers.
//   - The other copies the tiles to a ring of stages.
//
// Shape: that of gated_delta.cuh.
#include "gated_delta_tile.cuh"
#include "wgmma.cuh"

template <class Shape>
struct GatedDeltaWgmma {
  using Op = GatedDelta<Shape>;
  static constexpr int kKeyDim = Shape::kKeyDim, kValueDim = Shape::kValueDim;

  static_assert(kKeyDim == 2 * kPanelK, "a key is two panels");

  static constexpr int kThreads = 256, kStages = 6, kTokens = kTileTokens, kColumns = 64;
  static constexpr int kColumnTiles = ceilDiv(kValueDim, kColumns), kSequenceJobs = Shape::kValueHeads * kColumnTiles;

  // A stage is seven panels of 32 rows.
  //
  //   [ keys | queries ] of channels 0 to 63, [ keys | queries ] of the others, values, N, P
  static constexpr int kPanelBytes = kTokens * kPanelRowBytes, kStageBytes = 7 * kPanelBytes;
  static constexpr int kQueries = kPanelBytes, kSecondHalf = 2 * kPanelBytes, kValues = 4 * kPanelBytes;
  static constexpr int kN = 5 * kPanelBytes, kP = 6 * kPanelBytes;

  using Factors = float[Prepared::kFactors][kTokens];

  struct Shared {
    MBarrier full[kStages], empty[kStages];
    alignas(16) Factors factors[kStages];
  };

  static DEVICE u32 stageAt(int slot) { return alignedShared() + slot * kStageBytes; }

  struct Job {
    int sequence, head, firstColumn;
    int start, cut, end;  // of the tokens; the cut is their firstStore

    DEVICE int endOfTile(int first) const { return min(first + kTokens, first < cut ? cut : end); }
  };

  template <class Work>
  static DEVICE void forEachJob(const Op& d, Work work) {
#pragma unroll 1
    for (int i = blockIdx.x; i < *d.chunks * kSequenceJobs; i += gridDim.x) {
      const int s = *d.decodes + i / kSequenceJobs, own = i % kSequenceJobs;
      const Job job = {s,
                       own / kColumnTiles,
                       own % kColumnTiles * kColumns,
                       uniform(d.starts[s]),
                       uniform(d.firstStore(s)),
                       uniform(d.starts[s + 1])};
      if (d.isLong(s, job.end - job.start)) work(job);
    }
  }

  // Starts to copy a tile. The tokens past its end get zeros, but the last one's factors.
  static DEVICE void copyTile(const Op& d, const Job& job, int first, u32 stage, Factors& factors) {
    const int thread = threadIdx.x % 128, vec = thread % 8, tokens = job.endOfTile(first) - first;
    const bool hasColumn = job.firstColumn + 8 * vec < kValueDim;
#pragma unroll
    for (int i = 0; i < kTokens; i += 16) {
      const int row = i + thread / 8, token = first + min(row, tokens - 1);
      const u32 to = stage + panelOffset(row, vec);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int channel = half * kPanelK + 8 * vec;
        copyAsync(to + half * kSecondHalf, d.key(token, job.head) + channel, row < tokens);
        copyAsync(to + half * kSecondHalf + kQueries, d.query(token, job.head) + channel, row < tokens);
      }
      copyAsync(to + kValues, d.value(token, job.head) + (hasColumn ? job.firstColumn + 8 * vec : 0),
                row < tokens && hasColumn);
      const Prepared* prepared = Prepared::of(d, token, job.head);
      copyAsync(to + kN, &prepared->n[vec], row < tokens);
      copyAsync(to + kP, &prepared->p[vec], row < tokens);
      if (vec < Prepared::kFactors) copyWordAsync(sharedAddress(&factors[vec][row]), &prepared->factors[vec]);
    }
  }

  static DEVICE void copyTiles(const Op& d, Shared& shared) {
    constexpr int kAhead = 3;  // tiles on their way
    Ring<kStages> ring, oldest;
    int commits = 0;
    const auto commit = [&] {
      commitCopies();
      if (++commits <= kAhead) return;
      awaitCopies<kAhead>();
      fenceAsyncProxy();
      shared.full[oldest.slot].arrive();
      oldest.advance();
    };
    forEachJob(d, [&](const Job& job) {
#pragma unroll 1
      for (int first = job.start; first < job.end; first = job.endOfTile(first), ring.advance()) {
        shared.empty[ring.slot].await(ring.lap ^ 1);
        copyTile(d, job, first, stageAt(ring.slot), shared.factors[ring.slot]);
        commit();
      }
    });
    for (int i = 0; i < kAhead; i++) commit();
  }

  // A lane's part of Sᵀ. The accumulators' rows g and g + 8 stand for two neighbouring columns of the state, so that
  // the lane reads and writes pairs. Accumulator 4j + 2h + e is of column h, and of token or channel 8j + 2t + e.
  class State {
    const int pair = threadIdx.x / 4, t = threadIdx.x % 4;
    float state[kKeyDim / 2] = {};

    template <class F>
    DEVICE void each(float* head, const Job& job, F f) {
      const int column = job.firstColumn + 2 * pair;
      if (column >= kValueDim) return;
      float* first = head + 2 * t * kValueDim + column;
#pragma unroll
      for (int i = 0; i < kKeyDim / 4; i++) {
        const int held = i / 2 * 4 + i % 2;
        f(state[held], state[held + 2], *reinterpret_cast<float2*>(first + (i / 2 * 8 + i % 2) * kValueDim));
      }
    }

    // Returns the factor of the token that an accumulator is of.
    DEVICE float factorOf(const float (&factors)[kTokens], int i) const {
      const float2 both = reinterpret_cast<const float2*>(factors)[i / 4 * 4 + t];
      return i % 2 ? both.y : both.x;
    }

    // Starts c += x Mᵀ, where M is N or P. The product of the two small terms is left out.
    static DEVICE void addProduct(float (&c)[kTokens / 2], const float (&x)[kTokens / 2], u32 matrix) {
      const Terms<2> terms[] = {Terms<2>::of(x), Terms<2>::of(x + 8)};
      const u64 large = wgmmaDescriptor(matrix), small = large + 4;
      fenceRegisters(c);
      wgmmaFence();
#pragma unroll
      for (int step = 0; step < 2; step++) {
        wgmmaRegisters(c, terms[step].at[0], large + 2 * step, true);
        wgmmaRegisters(c, terms[step].at[1], large + 2 * step, true);
        wgmmaRegisters(c, terms[step].at[0], small + 2 * step, true);
      }
      wgmmaCommit();
    }

    DEVICE void storeResults(const Op& d, const Job& job, int first, int end, const float (&x)[kTokens / 2]) const {
      const int column = job.firstColumn + 2 * pair;
      bf16 *upper = d.result(first + 2 * t, job.head) + column, *lower = d.value(first + 2 * t, job.head) + column;
      const int tokens = column < kValueDim ? end - first - 2 * t : 0;
#pragma unroll
      for (int i = 0; i < kTokens / 4; i++) {
        const int token = i / 2 * 8 + i % 2, held = i / 2 * 4 + i % 2;
        const u32 left = __float_as_uint(x[held]), right = __float_as_uint(x[held + 2]);
        if (token >= tokens) continue;
        *reinterpret_cast<u32*>(upper + token * Op::kOutWidth) = __byte_perm(left, right, kHighHalves);
        *reinterpret_cast<u32*>(lower + token * Op::kChannels) = __byte_perm(left, right, kLowHalves);
      }
    }

   public:
    DEVICE void load(float* head, const Job& job) {
      each(head, job, [](float& left, float& right, float2& stored) { left = stored.x, right = stored.y; });
    }
    DEVICE void store(float* head, const Job& job) {
      each(head, job, [](float& left, float& right, float2& stored) { stored = {left, right}; });
    }

    DEVICE void advance(const Op& d, const Job& job, int first, u32 stage, const Factors& factors) {
      wgmmaWait<0>();            // without it, ptxas would wait before each read of the state
      float sums[kTokens] = {};  // Sᵀk of each token, then Sᵀq
#pragma unroll
      for (int step = 0; step < kKeyDim / 16; step++) {
        const Terms<2> terms = Terms<2>::of(&state[8 * step]);
        const u64 vectors = wgmmaDescriptor(stage) + step / 4 * kSecondHalf / 16 + step % 4 * 2;
        wgmmaFence();
        wgmmaRegisters(sums, terms.at[0], vectors, step > 0);
        wgmmaRegisters(sums, terms.at[1], vectors, true);
        wgmmaCommit();
      }
      float u[kTokens / 2], results[kTokens / 2];
#pragma unroll
      for (int i = 0; i < kTokens / 4; i++) {
        const int token = i / 2 * 8 + 2 * t + i % 2, held = i / 2 * 4 + i % 2;
        const float2 v = unpackBF16(sharedAt<u32>(stage + kValues + panelOffset(token, pair / 4) + 4 * (pair % 4)));
        u[held] = v.x * factorOf(factors[Prepared::kValue], held),
        u[held + 2] = v.y * factorOf(factors[Prepared::kValue], held);
      }
      wgmmaWait<0>();
      fenceRegisters(sums);

#pragma unroll
      for (int i = 0; i < kTokens / 2; i++) u[i] = fmaf(sums[i], factorOf(factors[Prepared::kRecalled], i), u[i]);
      addProduct(u, u, stage + kN);
#pragma unroll
      for (int i = 0; i < kTokens / 2; i++) results[i] = sums[kTokens / 2 + i] * factorOf(factors[Prepared::kRead], i);
#pragma unroll
      for (int i = 0; i < kKeyDim / 2; i++) state[i] *= factors[Prepared::kTileDecay][0];
      wgmmaWait<0>();
      fenceRegisters(u);

      fenceRegisters(state);
      addProduct(results, u, stage + kP);
#pragma unroll
      for (int i = 0; i < kTokens / 2; i++) u[i] *= factorOf(factors[Prepared::kWritten], i);
#pragma unroll
      for (int step = 0; step < 2; step++) {
        const Terms<3> terms = Terms<3>::of(&u[8 * step]);
        const u64 keys = wgmmaDescriptor(stage, kSecondHalf) + step * kPanelRowBytes;
        wgmmaFence();
#pragma unroll
        for (int i = 0; i < 3; i++) wgmmaTransposed(state, terms.at[i], keys);
        wgmmaCommit();
      }
      wgmmaWait<2>();
      fenceRegisters(results);
      storeResults(d, job, first, job.endOfTile(first), results);
      wgmmaWait<0>();
      fenceRegisters(state);
    }
  };

  static DEVICE void carryStates(const Op& d, Shared& shared) {
    Ring<kStages> ring;
    forEachJob(d, [&](const Job& job) {
      State state;
      if (d.positions[job.start] > 0) state.load(d.stateOf(job.sequence, job.head), job);
#pragma unroll 1
      for (int first = job.start; first < job.end; first = job.endOfTile(first), ring.advance()) {
        shared.full[ring.slot].await(ring.lap);
        state.advance(d, job, first, stageAt(ring.slot), shared.factors[ring.slot]);
        shared.empty[ring.slot].arrive();
        const int end = job.endOfTile(first);
        if (end != job.cut && end != job.end) continue;
        d.forEachSlot(job.sequence, end, [&](int slot) { state.store(d.stateIn(slot, job.head), job); });
      }
    });
  }

  static DEVICE void run(const Op& d) {
    __shared__ Shared shared;
    if (threadIdx.x < kStages) {
      shared.full[threadIdx.x].init(128);
      shared.empty[threadIdx.x].init(128);
    }
    __syncthreads();
    pdlWait();
    if (warpId() < 4) carryStates(d, shared);
    else copyTiles(d, shared);
  }
};

template <class Shape>
__global__ void __launch_bounds__(GatedDeltaWgmma<Shape>::kThreads, 1)
    gated_delta_wgmma(const __grid_constant__ GatedDelta<Shape> d) {
  GatedDeltaWgmma<Shape>::run(d);
}
