// The dispatch send (ops.DispatchSend): it writes each token's row into the inbox of every rank that has one of its
// experts. An inbox is a peer's mapped memory, or a buffer that a transport sends on.
//
//   in.rows: [rows, kHidden] bf16, in.ids and in.weights: [rows, kTopK] -> the same in each target
//
// A token keeps its row number in every inbox, so senders need no counters and do not wait for each other. Every inbox
// gets the token's weights and ids, with kNoExpert for experts that live elsewhere; the row itself goes only where it
// is needed. A warp takes a segment of 1,024 channels of a row, reads it once, and writes it to each such inbox. The
// signal that follows tells the peers; with few rows, the last block stores it.
//
// Shape: those of places.cuh and barrier.cuh, and
//   kTargets, kHidden
//   kToFP8        the rows are quantised on the way
//   kCompact      the rows are a filled round's. A token then has another row in each inbox, and only in those it needs
//   kPowerOfTwo   round their scales up to a power of two; kPortable is as in fp8.cuh
#include "barrier.cuh"
#include "fp8.cuh"
#include "inbox.cuh"
#include "places.cuh"
#include "segments.cuh"

// As ops.DispatchSend.
struct DispatchSend {
  Inbox in;
  const int* live;
  const Place* places;
  int *sent, *firsts;
  float* factors;
  u64 *load, *tally;
  const int *first, *positions;
  int skip, most, rank;
};

// A lane's part of a segment, on its way.
template <class Shape>
struct Payload {
  static constexpr int kHidden = Shape::kHidden;
  static constexpr bool kToFP8 = Shape::kToFP8, kPowerOfTwo = Shape::kPowerOfTwo;
  static constexpr bool kPortable = Shape::kPortable;

  static constexpr int kVecs = kHidden / 8, kScales = ceilDiv(kVecs, kScaleVecs);

  uint4 wide[kLaneUnits];
  uint2 narrow[kLaneUnits];
  float scales[kLaneUnits];

  DEVICE Payload(const Inbox& in, Segment s) {
#pragma unroll
    for (int i = 0; i < kLaneUnits; i++) {
      wide[i] = loadOnce(static_cast<uint4*>(in.rows) + u64(s.row) * kVecs + s.unit(i), s.unit(i) < kVecs);
    }
  }

  DEVICE void cast() {
#pragma unroll
    for (int i = 0; i < kLaneUnits; i++) narrow[i] = toFP8<kPortable>(Vec8::of(wide[i]), kPowerOfTwo, scales[i]);
  }

  DEVICE void store(const Inbox& to, Segment s) const {
#pragma unroll
    for (int i = 0; i < kLaneUnits; i++) {
      if (s.unit(i) >= kVecs) continue;
      const u64 at = u64(s.row) * kVecs + s.unit(i);
      if (kToFP8) static_cast<uint2*>(to.rows)[at] = narrow[i];
      else static_cast<uint4*>(to.rows)[at] = wide[i];
      if (kToFP8 && s.unit(i) % kScaleVecs == 0) to.scales[s.row * kScales + s.unit(i) / kScaleVecs] = scales[i];
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(1024, 1)
    exchange_dispatch_send(const __grid_constant__ DispatchSend op,
                           const __grid_constant__ Array<Inbox, Shape::kTargets> targets, Health health,
                           const __grid_constant__ Barrier<Shape> barrier, u32* finished) {
  constexpr int kTopK = Shape::kTopK, kTargets = Shape::kTargets;
  constexpr bool kCompact = Shape::kCompact;
  const int rows = min(max(*op.live - op.skip, 0), op.most), firstToken = kCompact ? *op.first : 0;
  pdlWait();
  if (op.sent && blockIdx.x == 0 && threadIdx.x == 0) *op.sent = rows;

  forEachSegment<Payload<Shape>::kVecs>(rows, [&](Segment s) {
    const int token = firstToken + s.row, at = s.row * kTopK + laneId();
    Payload<Shape> payload(op.in, {token, s.firstUnit});
    const int position = kCompact && laneId() < kTopK ? op.positions[at] : s.row;
    const Choice<Shape> choice(op.in.ids, token, op.places, op.rank + op.skip + token);
    const bool first = firstWith(choice.place.to) && choice.goes();
    const int together = __popc(__match_any_sync(kAllLanes, choice.place.to));  // choices that lead to this inbox
    const bool routes = s.leads() && laneId() < kTopK;
    const float weight = routes ? op.in.weights[token * kTopK + laneId()] : 0;
    const auto storeRouting = [&](int to, int row) {
      targets.at[to].ids[row * kTopK + laneId()] = choice.place.to == to ? choice.place.id : kNoExpert;
      targets.at[to].weights[row * kTopK + laneId()] = weight;
    };
    if (routes) {
      for (int to = 0; !kCompact && to < kTargets; to++) storeRouting(to, s.row);
      if (op.firsts) {
        op.firsts[at] = first ? 0 : kNoExpert;
        op.factors[at] = together == 1 ? weight : 1;
      }
      if (op.load && choice.goes()) atomicAdd(op.load + choice.id, 1);
      if (op.tally && first) countIn(op.tally, choice.place.to, together);
      if (choice.bad()) health.fail(kBadExpert, op.rank, 0);
    }
    if (Shape::kToFP8) payload.cast();
    const u64 rows = first ? u64(targets.at[choice.place.to].rows) : 0;  // which inboxes may share
    forEachLane(__ballot_sync(kAllLanes, firstWith(rows) && first), [&](int k) {
      const int to = __shfl_sync(kAllLanes, choice.place.to, k);
      const int row = kCompact ? __shfl_sync(kAllLanes, position, k) : s.row;
      if (kCompact && routes) storeRouting(to, row);
      payload.store(targets.at[to], {row, s.firstUnit});
    });
  });
  barrier.runLast(finished);
}
