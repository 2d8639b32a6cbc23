// Decides which of a step's chunks take MLA's expanded form (see mla_expand.cuh). They are its last ones, so that the
// absorbed form merely sees a shorter step: as many as save the most time, of those whose contexts fit the scratch.
// If `prompts` is not null, it takes exactly that many, which ops.Batch has promised to fit.
//
// One warp runs, and walks the chunks backwards.
//
// Shape: that of mla.cuh; kTileRows, the queries in a tile of mla_expand_attention; kMultiprocessors; kPicked, the most
// keys that a token picks, or 0 without picks.
#include "mla_expand.cuh"

// The work of some chunks for one head. Times are in multiply-adds.
template <class Shape>
struct Workload {
  static constexpr int kLatentDim = Shape::kLatentDim, kRopeDim = Shape::kRopeDim, kTileRows = Shape::kTileRows;
  static constexpr float kUpProjection = 2 * kExpandedDim * kLatentDim;

  int tokens = 0, queryTiles = 0, keyTiles = 0, longest = 0;
  float pairs = 0, paddedPairs = 0;  // of a query and a key

  DEVICE void add(int chunk, int context) {
    const int tiles = ceilDiv(chunk, kTileRows);
    const float seen = context - chunk / 2;
    tokens += chunk, queryTiles += tiles, keyTiles += ceilDiv(context, kExpandedKeys);
    longest = max(longest, context);
    pairs += chunk * (Shape::kPicked > 0 ? fminf(seen, Shape::kPicked) : seen);
    paddedPairs += tiles * kTileRows * (seen + kExpandedKeys / 2);
  }

  // Returns how many times longer a kernel takes for leaving multiprocessors idle.
  static DEVICE float slowdown(float blocks) { return fmaxf(1, __fdividef(Shape::kMultiprocessors, blocks)); }

  DEVICE float absorbedTime() const {
    constexpr float kBlockRows = 64, kPairCost = 1.2f * (2 * kLatentDim + kRopeDim);  // its kernel is less efficient
    return tokens * kUpProjection + pairs * kPairCost * slowdown(tokens * (Shape::kHeads / kBlockRows));
  }

  DEVICE float expandedTime(int passHeads) const {
    return keyTiles * (kExpandedKeys * kUpProjection) +
           paddedPairs * (2 * kExpandedDim + kRopeDim) * slowdown(queryTiles * passHeads);
  }
};

// The scratch has room for `room` tiles of one panel. With picks, only contexts up to maskedContext have masks.
template <class Shape>
__global__ void __launch_bounds__(32) mla_expand_plan(const __grid_constant__ Batch b, int room, int passes,
                                                      int maskedContext, Expansion* plan, const int* prompts) {
  constexpr int kHeads = Shape::kHeads;
  const int decodes = *b.decodes, end = decodes + *b.chunks;
  pdlWait();

  Workload<Shape> taken;
  Expansion best = {*b.tokens, end - decodes, end, end, 0, 0};
  float mostSaved = 0;
  for (int last = end - 1; last >= decodes; last -= 32) {
    // A lane weighs the chunks from its own to the step's last.
    const int s = max(last - laneId(), decodes), start = b.starts[s];
    const int chunk = b.starts[s + 1] - start, context = b.positions[start] + chunk;
    Workload<Shape> own;
    for (int lane = 0; lane < min(32, last + 1 - decodes); lane++) {
      taken.add(__shfl_sync(kAllLanes, chunk, lane), __shfl_sync(kAllLanes, context, lane));
      if (lane <= laneId()) own = taken;
    }
    plan->firstTiles[end - s] = own.keyTiles;

    const int fitting = (room / own.keyTiles - 1) / kHeadPanels;
    const bool fits = fitting * passes >= kHeads && (Shape::kPicked == 0 || own.longest <= maskedContext);
    const int passHeads = fits ? ceilDiv(kHeads, ceilDiv(kHeads, fitting)) : 1;  // the passes come out even
    float saved = 0;
    if (fits) saved = prompts ? s == end - *prompts : own.absorbedTime() - own.expandedTime(passHeads);
    const float most = reduceLanes(saved, Max());
    if (most > mostSaved) {
      const int winner = __ffs(__ballot_sync(kAllLanes, saved == most)) - 1;
      const auto won = [&](int x) { return __shfl_sync(kAllLanes, x, winner); };
      best = {won(start), won(s) - decodes, won(s), end, won(passHeads), won(own.keyTiles)};
      mostSaved = most;
    }
  }
  if (laneId() == 0) *plan = best;
}
