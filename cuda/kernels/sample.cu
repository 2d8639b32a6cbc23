// Samples a token from each row of logits, and reports logprobs (ops.Sample, which gives the order of bias, mask,
// penalties, temperature, min-p, top-k and top-p).
//
//   logits: [rows, kStride] f32, params: [rows] -> outs: [rows]
//   bias, seen: [sequence slots, kStride], masks: [sequence slots, ceil(kStride / 32)], last: [sequence slots]
//
// A cluster of blocks takes a row. Nothing is sorted and nothing is written back: every step is a pass over the row,
// which stays in the L2 cache, and applies the adjustments as it reads. Top-k is a radix select, the sample is the
// largest sum of logit and Gumbel noise, and top-p rejects samples. The noise is a hash of the row's key and the token.
//
// A pass ends in a maximum or a sum of integers, so no bit of the result depends on the size of the cluster.
//
// Shape:
//   kThreads, kCluster          of a block, and the blocks of a cluster
//   kVocab, kStride             the columns that are tokens, and all columns with the head's padding
//   kParamsSize, kSampledSize   the sizes of the Go twins of the structs in sample.cuh
#include "cluster.cuh"
#include "sample.cuh"

// The threads that take one row.
template <int kThreads, int kBlocks>
struct Cluster {
  static constexpr int kSize = kBlocks * kThreads;

  static DEVICE int block() { return blockIdx.x % kBlocks; }
  static DEVICE int thread() { return block() * kThreads + threadIdx.x; }

  static DEVICE void sync() {
    if constexpr (kBlocks > 1) syncCluster();
    else __syncthreads();
  }

  // As reduceBlock.
  template <class Op>
  static DEVICE u64 reduce(u64 x, Op op) {
    x = reduceBlock(x, op);
    if constexpr (kBlocks > 1) {
      __shared__ u64 ofBlock;
      if (threadIdx.x == 0) ofBlock = x;
      sync();
      x = reduceLanes<1, kBlocks>(loadFromTwin(ofBlock, laneId() % kBlocks), op);
      sync();
    }
    return x;
  }

  // Adds up the blocks' histograms, and leaves the sum in each. Two bins make a word, and none carries into the next.
  template <int kBins>
  static DEVICE void sumBins(int (&bins)[kBins]) {
    sync();
    if constexpr (kBlocks > 1) {
      constexpr int kWords = kBins / 2, kRounds = (kWords + kThreads - 1) / kThreads;
      u64 *words = reinterpret_cast<u64*>(bins), sums[kRounds] = {};
#pragma unroll
      for (int i = 0; i < kRounds * kBlocks; i++) {
        const int word = i / kBlocks * kThreads + threadIdx.x;
        if (word < kWords) sums[i / kBlocks] += loadFromTwin(words[word], i % kBlocks);
      }
      sync();
#pragma unroll
      for (int i = 0; i < kRounds; i++) {
        if (i * kThreads + threadIdx.x < kWords) words[i * kThreads + threadIdx.x] = sums[i];
      }
      __syncthreads();
    }
  }
};

template <class Shape>
struct Sampler {
  static constexpr int kThreads = Shape::kThreads, kVocab = Shape::kVocab, kStride = Shape::kStride;
  static constexpr int kParamsSize = Shape::kParamsSize, kSampledSize = Shape::kSampledSize;
  using All = Cluster<kThreads, Shape::kCluster>;
  static constexpr int kShares = All::kSize;

  static_assert(sizeof(SamplingParams) == kParamsSize && sizeof(Sampled) == kSampledSize,
                "the layouts are those of package ops");

  // A value and its token in one integer, which orders by value and then prefers the lower token. NaN counts as +Inf.
  //
  //   bits 63-32: orderedBits(value)    31-0: ~token
  static DEVICE u64 rankOf(float value, int token) {
    return u64(orderedBits(fminf(value, infinity()))) << 32 | u32(~token);
  }
  static DEVICE float valueOf(u64 rank) { return fromOrderedBits(rank >> 32); }
  static DEVICE int tokenOf(u64 rank) { return ~int(rank); }

  // A row of logits, with the adjustments whose pointers are set.
  struct Row {
    const float* logits;
    const float* bias;
    const u32* mask;
    const int* seen;
    float repetition, presence, frequency;

    // Reads tokens first, first + kShares and so on. Past the end it repeats the last.
    template <int n>
    DEVICE void read(int first, float (&x)[n]) const {
      const auto each = [&](auto change) {
#pragma unroll
        for (int i = 0; i < n; i++) x[i] = change(x[i], min(first + i * kShares, kVocab - 1));
      };
      each([&](float, int token) { return logits[token]; });
      if (bias) each([&](float v, int token) { return v + bias[token]; });
      if (mask) each([&](float v, int token) { return mask[token / 32] >> token % 32 & 1 ? v : -infinity(); });
      if (seen) {
        int times[n];
#pragma unroll
        for (int i = 0; i < n; i++) times[i] = seen[min(first + i * kShares, kVocab - 1)];
#pragma unroll
        for (int i = 0; i < n; i++) {
          if (times[i] == 0) continue;
          x[i] = x[i] > 0 ? __fdividef(x[i], repetition) : x[i] * repetition;
          if (times[i] > 1) x[i] -= presence + times[i] / 2 * frequency;
        }
      }
    }

    DEVICE float at(int token) const {
      float x[1];
      read(token, x);
      return x[0];
    }

    // Visits this thread's share: the tokens that equal its number, modulo kShares.
    template <int kBatch = 8, class Visit>
    DEVICE void forEach(Visit visit) const {
#pragma unroll 1
      for (int first = All::thread(); first < kVocab; first += kBatch * kShares) {
        float x[kBatch];
        read(first, x);
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
          if (first + i * kShares < kVocab) visit(x[i], first + i * kShares);
        }
      }
    }

    template <int kBatch>
    DEVICE u64 bestOfShare() const {
      float best = -infinity();
      int bestToken = All::thread();
      forEach<kBatch>([&](float x, int token) {
        if (!(x <= best)) best = fminf(x, infinity()), bestToken = token;
      });
      return All::thread() < kVocab ? rankOf(best, bestToken) : 0;
    }

    // Returns the sum of exp((x - largest) * inverseTemperature) over the values from lowest up. No term is above 1,
    // so they are added in fixed point, with all the bits that the vocabulary leaves.
    DEVICE float mass(float lowest, float largest, float inverseTemperature) const {
      constexpr float kOne = kVocab < (1 << 20) ? 0x1p44f : 0x1p33f;
      u64 sum = 0;
      forEach([&](float x, int) {
        sum += __float2ull_rn(x >= lowest ? kOne * exp2Fast((x - largest) * (inverseTemperature * kLog2E)) : 0);
      });
      return float(All::reduce(sum, Sum())) / kOne;
    }
  };

  // Returns the next larger float. It skips 0x7fffffff, which is -0 and would equal +0.
  static DEVICE float nextAbove(float x) {
    return fromOrderedBits(orderedBits(x) + 1 + (orderedBits(x) + 1 == 0x7fffffff));
  }

  // Writes the `top` likeliest tokens. `mine` is the best of this thread's share. Each round takes the best of the
  // threads' bests, and then the block that it came from searches that share for its next.
  static DEVICE void reportTop(const Row& row, u64 mine, int top, float logTotal, Sampled& out) {
    for (int i = 0; i < top; i++) {
      const u64 best = All::reduce(mine, Max());
      if (All::thread() == 0) {
        out.topTokens[i] = tokenOf(best);
        out.topLogprobs[i] = valueOf(best) - logTotal;
      }
      const int owner = tokenOf(best) % kShares;
      if (owner / kThreads != All::block()) continue;
      u64 next = 0;
      for (int token = owner + threadIdx.x * kShares; token < kVocab; token += kThreads * kShares) {
        const u64 rank = rankOf(row.logits[token], token);
        if (rank < best) next = max(next, rank);
      }
      next = reduceBlock(next, Max());
      if (All::thread() == owner) mine = next;
    }
  }

  // Finds the k-th largest value by a radix select: three passes, each a histogram of the next 11 bits of the values
  // that match the bits found so far.
  static DEVICE float kthLargest(const Row& row, int k) {
    constexpr int kBits = 11, kBins = 1 << kBits, kShare = kBins / 32;
    __shared__ __align__(8) int bins[kBins];
    __shared__ int chosen, above;
    u64 prefix = 0;
#pragma unroll 1
    for (int shift = 2 * kBits; shift >= 0; shift -= kBits) {
      for (int bin = threadIdx.x; bin < kBins; bin += kThreads) bins[bin] = 0;
      __syncthreads();
      row.forEach([&](float x, int) {
        const u32 key = orderedBits(x) >> shift;
        if (key >> kBits == prefix) atomicAdd(&bins[key % kBins], 1);
      });
      All::sumBins(bins);
      if (threadIdx.x < 32) {
        int bin = kBins - 1 - laneId() * kShare, count = 0;
        for (int i = 0; i < kShare; i++) count += bins[bin - (i + laneId()) % kShare];
        int before = scanLanes(count) - count;
        if (before < k && k <= before + count) {
          for (; before + bins[bin] < k; bin--) before += bins[bin];
          chosen = bin, above = before;
        }
      }
      __syncthreads();
      prefix = prefix << kBits | chosen;
      k -= above;
    }
    return fromOrderedBits(prefix);
  }

  // Gumbel noise, as ops.Gumbel, from the upper half of the hash. Near u = 1 it works with 1 - u, which float holds
  // better.
  static DEVICE float gumbel(u32 bits) {
    const float u = (float(bits) + 0.5f) * 0x1p-32f, rest = (float(~bits) + 0.5f) * 0x1p-32f;
    return -logf(bits >> 31 ? -logf(rest) : -log1pf(-u));
  }

  // The Gumbel-max trick: returns the token, among those with a value from `lowest` up, whose sum of scaled logit and
  // noise is largest. `best` is the row's likeliest token.
  static DEVICE int race(const Row& row, u64 key, float lowest, u64 best, float inverseTemperature) {
    // The orderedBits of the block's best sum so far. It only spares work on tokens that cannot win.
    __shared__ u32 record;
    u64 winner = rankOf(gumbel(hash(key, tokenOf(best)) >> 32), tokenOf(best));
    if (threadIdx.x == 0) record = winner >> 32;
    __syncthreads();
    row.forEach([&](float x, int token) {
      const float score = (x - valueOf(best)) * inverseTemperature;
      const float toBeat = fromOrderedBits(*const_cast<volatile u32*>(&record));
      if (x < lowest || score + 23 < toBeat) return;  // no noise reaches 23
      const u32 bits = hash(key, token) >> 32;
      // With z leading zeros, u is at least 2^-(z + 1), and the noise is below -ln u <= (z + 1) ln 2.
      if (score + 0.7f * (__clz(bits) + 1) < toBeat) return;
      winner = max(winner, rankOf(score + gumbel(bits), token));
      atomicMax(&record, u32(winner >> 32));
    });
    return tokenOf(All::reduce(winner, Max()));
  }

  // Top-p needs no sort. If the winner of a race lies outside the nucleus, so does every token as unlikely; the race is
  // run again without them, on the same noise.
  static DEVICE int sampleToken(const Row& row, const SamplingParams& d, u64 best) {
    const float largest = valueOf(best), inverseTemperature = 1 / d.temperature;
    float lowest = largest + d.temperature * logf(d.minP);
    if (d.topK > 0 && d.topK < kVocab) lowest = fmaxf(lowest, kthLargest(row, d.topK));
    const float nucleus = d.topP < 1 ? d.topP * row.mass(lowest, largest, inverseTemperature) : 0;
    for (;;) {
      const int winner = race(row, d.key, lowest, best, inverseTemperature);
      if (!(d.topP < 1)) return winner;
      const float value = row.at(winner);
      if (value == largest) return winner;
      lowest = nextAbove(value);
      if (row.mass(lowest, largest, inverseTemperature) < nucleus) return winner;
    }
  }

  static DEVICE void run(const int* rows, const float* logits, const SamplingParams* params, const float* bias,
                         int* seen, const u32* masks, int* last, Sampled* outs) {
    pdlWait();
    const int index = blockIdx.x / Shape::kCluster;
    if (index >= *rows) return;
    const SamplingParams& d = params[index];
    Sampled& out = outs[index];
    const auto finite = [](u64 rank) { return fabsf(valueOf(rank)) < infinity(); };

    const Row raw = {logits + u64(index) * kStride};
    __shared__ Row row;  // with its adjustments, for which the threads have no registers to spare
    if (threadIdx.x == 0) {
      const u64 slot = d.slot;
      row = {raw.logits,
             d.biased ? bias + slot * kStride : nullptr,
             d.masked ? masks + slot * ceilDiv(kStride, 32) : nullptr,
             d.penalized ? seen + slot * kStride : nullptr,
             d.repetition,
             d.presence,
             d.frequency};
    }
    const u64 mine = raw.template bestOfShare<16>();
    u64 best = All::reduce(mine, Max());
    float logTotal = 0;
    if (finite(best) && d.top >= 0) {
      logTotal = valueOf(best) + logf(raw.mass(-infinity(), valueOf(best), 1));
      reportTop(raw, mine, d.top, logTotal, out);
    }

    int token = d.forced;
    if (token < 0 && finite(best) && (d.biased || d.masked || d.penalized)) {
      best = All::reduce(row.template bestOfShare<8>(), Max());
    }
    if (!finite(best)) token = kBroken;
    else if (token < 0) token = d.temperature == 0 ? tokenOf(best) : sampleToken(row, d, best);

    All::sync();  // every thread has read `seen` for the last time
    if (All::thread() != 0) return;
    out.token = token;
    out.logprob = token != kBroken && d.top >= 0 ? raw.logits[token] - logTotal : 0;
    if (d.forced < 0) last[d.slot] = max(token, 0);
    if (d.forced < 0 && d.penalized && token != kBroken) seen[u64(d.slot) * kStride + token] += 2;
  }
};

template <class Shape>
__global__ void
#if __CUDA_ARCH__ >= 900
__cluster_dims__(Shape::kCluster, 1, 1)
#endif
    __launch_bounds__(Shape::kThreads)
        sample(const int* rows, const float* logits, const SamplingParams* params, const float* bias, int* seen,
               const u32* masks, int* last, Sampled* outs) {
  Sampler<Shape>::run(rows, logits, params, bias, seen, masks, last, outs);
}
