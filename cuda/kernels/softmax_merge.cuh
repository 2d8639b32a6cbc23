// The merge of split-KV attention, in which blocks or warps each attend to a part of one context.
#pragma once
#include "base.cuh"

// Four channels of one head, merged from the results over parts of a context. Those are not normalised, and each comes
// with its largest score, times log2(e), and its sum of weights.
struct Merged {
  struct Addresses {
    const float4* out;
    const float2* weight;
  };

  float4 out = {};
  float largest = -infinity(), total = 0;

  DEVICE void add(float4 o, float2 weight) {
    const float top = fmaxf(fmaxf(largest, weight.x), -3e38f);  // finite, even if both are empty
    const float keep = exp2Fast(largest - top), take = exp2Fast(weight.x - top);
    out = {fmaf(out.x, keep, o.x * take), fmaf(out.y, keep, o.y * take), fmaf(out.z, keep, o.z * take),
           fmaf(out.w, keep, o.w * take)};
    largest = top, total = fmaf(total, keep, weight.y * take);
  }

  // Merges results in shared memory. It is faster than adding them in turn, since no step waits for the one before.
  template <int kParts, class Find>
  static DEVICE Merged of(Find find) {
    Merged m;
    m.largest = -3e38f;  // finite, even if all are empty
#pragma unroll
    for (int i = 0; i < kParts; i++) m.largest = fmaxf(m.largest, find(i).weight->x);
#pragma unroll
    for (int i = 0; i < kParts; i++) {
      const float4 o = *find(i).out;
      const float take = exp2Fast(find(i).weight->x - m.largest);
      m.out = {fmaf(o.x, take, m.out.x), fmaf(o.y, take, m.out.y), fmaf(o.z, take, m.out.z), fmaf(o.w, take, m.out.w)};
      m.total = fmaf(find(i).weight->y, take, m.total);
    }
    return m;
  }

  // Adds what other blocks have written. find(part) gives the addresses of a part's channels and of its weight.
  template <int kBatch, class Find>
  DEVICE void addParts(int parts, Find find) {
    for (int first = 0; first < parts; first += kBatch) {
      float4 outs[kBatch];
      float2 weights[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; j++) {
        const Addresses from = find(min(first + j, parts - 1));
        outs[j] = __ldcg(from.out), weights[j] = __ldcg(from.weight);
      }
#pragma unroll
      for (int j = 0; j < kBatch; j++) {
        if (first + j < parts) add(outs[j], weights[j]);
      }
    }
  }

  DEVICE float4 result() const {
    const float scale = __frcp_rn(total);
    return {out.x * scale, out.y * scale, out.z * scale, out.w * scale};
  }
};
