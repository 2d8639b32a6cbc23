// The router's top-k for one token (ops.Route), by one warp. Lane l holds the scores of experts l, l + 32 and so on, as
// integers in the same order, and each of kTopK rounds takes the warp's largest. The lower id wins a tie.
//
// Shape:
//   kExperts, kTopK
//   kSigmoid             weights are sigmoids, not a softmax; kScoreBias adds a bias to the score, not the weight
//   kSoftplus            with kSigmoid: the root of the softplus takes the sigmoid's place
//   kHash                with kSigmoid: a table gives each token its experts
//   kNormalize           divide the chosen weights by their sum
//   kGains               then multiply each by its expert's gain
//   kGroups, kTopGroups  choose only from the best groups of experts, as DeepSeek does
//   kLoad                count how often each expert is chosen
#pragma once
#include "activation.cuh"

constexpr u32 kTaken = 0;  // is below the key of every score

template <class Shape>
struct Route {
  static constexpr int kExperts = Shape::kExperts, kTopK = Shape::kTopK, kGroups = Shape::kGroups;
  static constexpr int kTopGroups = Shape::kTopGroups;
  static constexpr bool kSigmoid = Shape::kSigmoid, kNormalize = Shape::kNormalize, kBias = Shape::kScoreBias;
  static constexpr bool kLoad = Shape::kLoad;

  static constexpr int kLaneExperts = ceilDiv(kExperts, 32);

  const float* logits;  // [rows, kExperts]
  const float* bias;    // [kExperts]
  const float* gains;   // [kExperts]
  int* ids;             // [rows, kTopK]
  float* weights;       // [rows, kTopK]
  u64* load;            // [kExperts]

  // As ops.HashRouting. `tokens` starts at the first row's.
  const int *table, *tokens, *last;
  int tokenStride;

  static DEVICE float affinity(float logit) { return Shape::kSoftplus ? sqrtf(softplus(logit)) : sigmoid(logit); }

  // Takes away the experts that are not in the best groups. A group's score is its best expert's or, with kSigmoid, the
  // sum of its best two.
  static DEVICE void keepBestGroups(u32 (&keys)[kLaneExperts]) {
    static_assert(kGroups <= 32, "each group has a lane");
    const int lane = laneId();
    const auto groupOf = [&](int i) { return (32 * i + lane) / (kExperts / kGroups); };
    u32 own = kTaken;
#pragma unroll
    for (int group = 0; group < kGroups; group++) {
      u32 first = kTaken, second = kTaken;
#pragma unroll
      for (int i = 0; i < kLaneExperts; i++) {
        if (groupOf(i) == group) {
          second = max(second, min(first, keys[i]));
          first = max(first, keys[i]);
        }
      }
      u32 key = __reduce_max_sync(kAllLanes, first);
      if (kSigmoid && kExperts > kGroups) {
        const bool gaveBest = lane == __ffs(__ballot_sync(kAllLanes, first == key)) - 1;
        key = scoreKey(fromOrderedBits(key) + fromOrderedBits(__reduce_max_sync(kAllLanes, gaveBest ? second : first)));
      }
      if (lane == group) own = key;
    }
    int better = 0;
#pragma unroll
    for (int group = 0; group < kGroups; group++) {
      const u32 other = __shfl_sync(kAllLanes, own, group);
      better += other > own || (other == own && group < lane);
    }
    const u32 kept = __ballot_sync(kAllLanes, better < kTopGroups);
#pragma unroll
    for (int i = 0; i < kLaneExperts; i++) {
      if (32 * i + lane < kExperts && !(kept >> groupOf(i) & 1)) keys[i] = kTaken;
    }
  }

  // A choice of an expert. A softmax over all experts also needs their largest logit, and the sum of their shares.
  struct Choice {
    int id;
    float score, largest, total;
  };

  // The whole warp calls each of these three. Lane k has choice k, and the lanes from kTopK on have expert 0.
  DEVICE Choice choose(int row) const {
    const int lane = laneId();
    const float* own = logits + row * kExperts;
    u32 keys[kLaneExperts], best = kTaken;
#pragma unroll
    for (int i = 0; i < kLaneExperts; i++) {
      const int expert = 32 * i + lane;
      keys[i] = expert >= kExperts
                    ? kTaken
                    : scoreKey(kSigmoid ? affinity(own[expert]) + (kBias ? bias[expert] : 0) : own[expert]);
      best = max(best, keys[i]);
    }
    float largest = 0, total = 1;
    if (!kSigmoid && !kNormalize) {
      largest = fromOrderedBits(__reduce_max_sync(kAllLanes, best));
      total = 0;
#pragma unroll
      for (int i = 0; i < kLaneExperts; i++) total += keys[i] == kTaken ? 0 : expf(fromOrderedBits(keys[i]) - largest);
      total = reduceLanes(total, Sum());
    }
    if (kGroups > 1) keepBestGroups(keys);

    int id = 0;
    float score = -infinity();
#pragma unroll
    for (int k = 0; k < kTopK; k++) {
      u32 key = keys[0], expert = lane;
#pragma unroll
      for (int i = 1; i < kLaneExperts; i++) {
        if (keys[i] > key) key = keys[i], expert = 32 * i + lane;
      }
      best = __reduce_max_sync(kAllLanes, key);
      const u32 winner = __reduce_min_sync(kAllLanes, key == best ? expert : kExperts);
#pragma unroll
      for (int i = 0; i < kLaneExperts; i++) {
        if (32 * i + lane == winner) keys[i] = kTaken;
      }
      if (lane == k) id = winner, score = fromOrderedBits(best);
    }
    if (Shape::kHash && lane < kTopK) {
      const int token = tokens[row * tokenStride];
      id = table[(token < 0 ? last[~token] : token) * kTopK + lane];
    }
    return {id, score, largest, total};
  }

  DEVICE float weigh(int row, Choice c) const {
    if (kNormalize) c.largest = __shfl_sync(kAllLanes, c.score, 0);
    const float share = laneId() >= kTopK ? 0
                        : kSigmoid        ? affinity(fmaxf(logits[row * kExperts + c.id], -infinity()))
                                          : expf(c.score - c.largest);
    if (kNormalize) c.total = reduceLanes(share, Sum()) + (kSigmoid ? 1e-20f : 0);
    return Shape::kGains ? share / c.total * gains[c.id] : share / c.total;
  }

  DEVICE void store(int row, int id, float weight) const {
    if (laneId() >= kTopK) return;
    ids[row * kTopK + laneId()] = id;
    weights[row * kTopK + laneId()] = weight;
    if (kLoad) atomicAdd(load + id, 1);
  }

  // Does all three, and returns the lane's expert.
  DEVICE int run(int row) const {
    const Choice choice = choose(row);
    store(row, choice.id, weigh(row, choice));
    return choice.id;
  }
};
