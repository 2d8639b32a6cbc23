// Prepares the grouped GEMMs of a rank's experts (ops.Experts): a counting sort of the (token, expert) choices by
// expert, with each expert's rows cut into tiles. No row is moved. The GEMMs find their inputs and outputs through the
// tables in Groups.
//
//   counts: [kSources], the tokens from each source rank
//   slots: [kSources, kCapacity, kTopK], each choice's local expert, or kNoExpert
//   outputs: for each source [kCapacity, kTopK, kHidden] bf16, and if kLone a second such list
//
// Every block counts all choices, and then places those of its own share of the experts, so no block waits for another.
// The order of an expert's rows varies between runs, and changes no result.
//
// Shape:
//   kSources, kCapacity, kHidden, kTileRows, and those of moe_route.cuh
//   those of barrier.cuh, for a wait that comes first
//   kSlots   the experts on this rank
//   kLone    a token with just one choice here sends its result to the second list of outputs
//   kRoute   run the router first, for one source with at most a token for each warp
//   kCast    blocks with blockIdx.y > 0 meanwhile quantise the tokens to FP8; kPortable is as in fp8.cuh
//   kTileStep, whose multiples are the heights of all but an expert's last tile. They are as even as that allows
#include "barrier.cuh"
#include "fp8.cuh"
#include "moe_route.cuh"
#include "gemm_tile.cuh"
#include "segments.cuh"

struct Groups {
  int* tileCount;
  Tile* tiles;
  int* gather;     // for each sorted row, its row among the sources' tokens
  bf16** scatter;  // and where its output goes
  u32* touched;
};

// Turns each slot's count into its first sorted row. One warp calls it.
template <class Shape>
DEVICE void layOut(int* cursors, const Groups& out) {
  constexpr int kSlots = Shape::kSlots, kTileRows = Shape::kTileRows, kStep = Shape::kTileStep;
  constexpr int kShare = ceilDiv(kSlots, 32);
  const int begin = min(laneId() * kShare, kSlots), end = min(begin + kShare, kSlots);
  int rows = 0, tiles = 0, used = 0;
  for (int slot = begin; slot < end; slot++) {
    rows += cursors[slot];
    tiles += ceilDiv(cursors[slot], kTileRows);
    used += cursors[slot] > 0;
  }
  int row = scanLanes(rows) - rows, tile = scanLanes(tiles) - tiles;
  used = __reduce_add_sync(kAllLanes, used);
  for (int slot = begin; slot < end; slot++) {
    const int count = cursors[slot];
    for (int done = 0, height; blockIdx.x == 0 && done < count; done += height) {
      const int left = count - done;
      height = min(left, kStep == kTileRows ? kStep : kStep * ceilDiv(left, kStep * ceilDiv(left, kTileRows)));
      out.tiles[tile++] = {slot, row + done, height};
    }
    cursors[slot] = row;
    row += count;
  }
  if (blockIdx.x == 0 && laneId() == 31) {
    *out.tileCount = tile;
    atomicAdd(out.touched, used);
  }
}

template <class Shape>
struct Cast {
  static constexpr int kSources = Shape::kSources, kCapacity = Shape::kCapacity, kHidden = Shape::kHidden;
  static constexpr bool kPortable = Shape::kPortable;

  const bf16* in;  // [kSources, kCapacity, kHidden]
  uint2* out;
  float* scales;

  // A warp takes 256 channels at a time.
  DEVICE void run(const int* counts) const {
    constexpr int kRuns = ceilDiv(kHidden, 256), kBlocks = ceilDiv(kHidden, 8 * kScaleVecs);
    const int warps = blockDim.x / 32, first = ((blockIdx.y - 1) * gridDim.x + blockIdx.x) * warps + warpId();
    for (int source = 0; source < kSources; source++) {
      for (int i = first; i < counts[source] * kRuns; i += (gridDim.y - 1) * gridDim.x * warps) {
        const u64 token = source * kCapacity + i / kRuns;
        const int vec = i % kRuns * 32 + laneId();
        const bool inside = 8 * vec < kHidden;
        float scale;
        const uint2 cast = toFP8<kPortable>(inside ? Vec8::load(in + token * kHidden + 8 * vec) : Vec8{}, false, scale);
        if (inside) out[token * (kHidden / 8) + vec] = cast;
        if (inside && vec % kScaleVecs == 0) scales[token * kBlocks + vec / kScaleVecs] = scale;
      }
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(1024)
    moe_group(const int* counts, const int* slots, Route<Shape> route, Cast<Shape> cast, Groups out,
              const __grid_constant__ Array<bf16*, Shape::kLone ? 2 * Shape::kSources : Shape::kSources> outputs,
              const __grid_constant__ Barrier<Shape> barrier) {
  constexpr int kSources = Shape::kSources, kCapacity = Shape::kCapacity, kSlots = Shape::kSlots, kTopK = Shape::kTopK;
  constexpr int kHidden = Shape::kHidden;
  constexpr bool kLone = Shape::kLone, kRoute = Shape::kRoute, kCast = Shape::kCast;

  __shared__ int cursors[kSlots];
  for (int slot = threadIdx.x; slot < kSlots; slot += blockDim.x) cursors[slot] = 0;
  barrier.runFirst();
  const int warp = warpId(), firstCount = counts[0];
  __syncthreads();
  pdlWait();
  if (kCast && blockIdx.y > 0) return cast.run(counts);

  int routed = kNoExpert;
  if constexpr (kRoute) {
    if (warp < firstCount) routed = route.run(warp);
    if (laneId() >= kTopK) routed = kNoExpert;
  }
  const auto forEachChoice = [&](auto visit) {
    if constexpr (kRoute) {
      if (routed != kNoExpert) visit(0, warp * kTopK + laneId(), routed);
    } else {
      // Threads take the choices in order, as if every source had the most, so that no source waits for another's
      // loads.
      constexpr int kBatch = 8;
      const int each = (kSources > 1 ? largestCount<kSources>(counts) : firstCount) * kTopK;
      const auto sourceOf = [&](int i) { return kSources > 1 ? i / each : 0; };
      for (int first = threadIdx.x; first < kSources * each; first += kBatch * blockDim.x) {
        u32 slot[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
          const int at = first + i * blockDim.x, source = sourceOf(at), choice = at - source * each;
          slot[i] = at < kSources * each ? slots[source * kCapacity * kTopK + choice] : kNoExpert;
          if (kSources > 1 && at < kSources * each && choice >= counts[source] * kTopK) slot[i] = u32(kNoExpert);
        }
#pragma unroll
        for (int i = 0; i < kBatch; i++) {
          const int at = first + i * blockDim.x, source = sourceOf(at);
          if (slot[i] < kSlots) visit(source, at - source * each, slot[i]);
        }
      }
    }
  };

  forEachChoice([&](int, int, int slot) { atomicAdd(&cursors[slot], 1); });
  __syncthreads();
  if (warp == 0) layOut<Shape>(cursors, out);
  __syncthreads();
  forEachChoice([&](int source, int choice, int slot) {
    if ((slot & (gridDim.x - 1)) != blockIdx.x) return;  // the grid is a power of two
    const int row = atomicAdd(&cursors[slot], 1);
    const int token = source * kCapacity + choice / kTopK;
    int chosen = 0;
    for (int k = 0; kLone && k < kTopK; k++) chosen += slots[token * kTopK + k] != kNoExpert;
    out.gather[row] = token;
    out.scatter[row] = outputs.at[chosen == 1 ? kSources + source : source] + u64(choice) * kHidden;
  });
}
