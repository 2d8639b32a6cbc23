// A tiled GEMM with 4-bit weights and BF16 inputs (W4A16), for Hopper. It serves dense layers and, grouped by expert,
// MoE layers. The epilogue may add a bias, accumulate, or apply SwiGLU, for which a matrix has 2 kN rows.
//
//   in: [rows, kK] bf16; weight: [experts, kN, kK] in FP4 or Int4, with scales -> out: [rows, kN] = in · weightᵀ
//
// Blocks are persistent, and their warps are specialised and joined by two rings of stages in shared memory:
//
//   - one warp fills the ring of weights, 256 channels a stage: the values by TMA, their scales by cp.async;
//   - two warps fill the ring of inputs by cp.async, gathering an expert's rows if need be; or one thread does by TMA;
//   - each of kGroups warpgroups dequantises 64 rows of weights to BF16 in its registers, a panel's 64 channels at a
//     time, and multiplies them by the tile's input rows. It never waits for global memory within a tile.
//
// wgmma takes only its left operand from registers, so the weights are on the left and the accumulators hold the tile
// transposed. That makes the input rows wgmma's N, and each tile takes the least "height" N that holds its rows.
//
// It adds along K in order, so a row's result does not depend on the tile's shape or on the other rows, unless kSplits
// is above 1 or kFewRows is set.
//
// Shape: that of quant_gemm.cuh, and
//   kGroups, kSplits   kSplits warpgroups share each 64 rows of weights, and take equal parts of every stage
//   kWeightStages
//   kInputStages       of kStagePanels each
//   kTmaInputs         inputs come by TMA, which loads kTileRows rows however few the tile has
//   kHeightStep        heights are its multiples, or powers of two below it
//   kFewRows           unpacking costs more than multiplying. So a height of 8 takes mma.sync, which is fewer
//                      instructions, and an Int4 scale multiplies its block's sum, not each weight, where it can
//   kRowsFirst         the order of the tiles
#include "quant_gemm.cuh"
#include "quant_gemm_w4a16.cuh"
#include "wgmma.cuh"

template <class Shape>
struct QuantGemmW4A16 {
  using Op = Gemm<Shape>;
  using Q = Quant<Shape>;
  using Scale = typename Q::Scale;
  static constexpr int kK = Shape::kK, kN = Shape::kN, kMode = Shape::kMode, kTileRows = Shape::kTileRows;
  static constexpr int kGroup = Shape::kGroup, kGroups = Shape::kGroups, kSplits = Shape::kSplits;
  static constexpr int kWeightStages = Shape::kWeightStages, kInputStages = Shape::kInputStages;
  static constexpr int kStagePanels = Shape::kStagePanels, kHeightStep = Shape::kHeightStep;
  static constexpr bool kScatter = Shape::kScatter, kZeros = Shape::kZeros, kGated = Op::kGated;
  static constexpr bool kTmaInputs = Shape::kTmaInputs, kFewRows = Shape::kFewRows;
  static constexpr int kScaleBytes = Q::kScaleBytes;

  static constexpr int kMultiplyingWarps = 4 * kGroups * kSplits, kCopyingThreads = 64;
  static constexpr int kThreads = 32 * kMultiplyingWarps + 128;
  static constexpr int kTileColumns = 64 * kGroups, kTileOutputs = kGated ? kTileColumns / 2 : kTileColumns;

  // A step is the channels of a stage of weights. It has kScales scales in each row, one for every kScaleK channels.
  static constexpr int kStepK = 256, kStepPanels = kStepK / kPanelK, kPanels = ceilDiv(kK, kPanelK);
  static constexpr int kScaleK = kGroup % kStepK == 0 ? kStepK : kGroup & -kGroup, kScales = kStepK / kScaleK;
  static constexpr int kSplitPanels = kStepPanels / kSplits;

  static_assert(Q::kBits == 4 && Q::kBundled && kN % 8 == 0, "scales are copied for eight rows at a time");
  static_assert(kSplits == 1 || kStagePanels == kStepPanels, "every warpgroup has a panel in each stage");
  static_assert(!kFewRows || kStagePanels == kStepPanels, "addShortStep takes one stage of inputs");

  struct Pipeline {
    MBarrier weightsFull[kWeightStages], weightsEmpty[kWeightStages];
    MBarrier inputsCopied[kInputStages], inputsFull[kInputStages], inputsEmpty[kInputStages];
  };

  // Shared memory holds, in this order:
  //
  //   inputs    [kInputStages, kStagePanels] panels of kTileRows
  //   weights   [kWeightStages, kTileColumns] rows of 128 bytes, swizzled as a panel's; with SwiGLU, gates and then ups
  //   scales    [kWeightStages, kTileColumns / 8, kScales, 8], and the zero points likewise
  //   sums      [kSplits - 1, kTileRows / 2, 128 kGroups] f32
  static constexpr int kPanelBytes = kTileRows * kPanelRowBytes, kWeightBytes = kTileColumns * kPanelRowBytes;
  static constexpr int kEntries = kTileColumns * kScales;
  static DEVICE u32 inputsAt(int slot) { return alignedShared() + slot * kStagePanels * kPanelBytes; }
  static DEVICE u32 weightsAt(int slot) { return inputsAt(kInputStages) + slot * kWeightBytes; }
  static DEVICE u32 scalesAt(int slot) { return weightsAt(kWeightStages) + slot * kEntries * kScaleBytes; }
  static DEVICE u32 zerosAt(int slot) { return scalesAt(kWeightStages) + slot * kEntries; }
  static DEVICE float* splitSums() {
    return static_cast<float*>(__cvta_shared_to_generic(zerosAt(kZeros ? kWeightStages : 0)));
  }

  // As forEachTile, but it loads each tile's entry while it visits the one before. It makes the call of pdlWait, as
  // late as it can. A warp that reads nothing but weights may need none.
  template <bool kOnlyWeights = false, class Visit>
  static DEVICE void forEachTileAhead(const Op& p, Visit visit) {
    if (!Op::kEarlyTiles) pdlWait();
    const int rowTiles = p.rowTiles(), tiles = rowTiles * ceilDiv(kN, kTileOutputs);
    const auto place = [&](int i) { return placeTile<Shape, kTileOutputs, Shape::kRowsFirst>(i, max(rowTiles, 1)); };
    Tile next = p.tile(place(blockIdx.x).rowTile);
    if (Op::kEarlyTiles && !kOnlyWeights) pdlWait();
    for (int i = blockIdx.x; i < tiles; i += gridDim.x) {
      const Tile tile = next;
      if (i + gridDim.x < tiles) next = p.tile(place(i + gridDim.x).rowTile);
      visit(tile, place(i).firstColumn);
    }
  }

  // Starts to copy the scales and zero points of a step. Past the matrix's ends, it takes the last ones.
  static DEVICE void copyScales(const Op& p, int slot, int expert, int firstColumn, int step) {
    constexpr int kCopies = kEntries / 8;
#pragma unroll
    for (int first = 0; first < kCopies; first += 32) {
      const int i = first + laneId(), row = i / kScales * 8;
      if (kCopies % 32 != 0 && i >= kCopies) break;
      const int weightRow = min(firstColumn + row % kTileOutputs, kN - 8) + row / kTileOutputs * kN;
      const u64 from = typename Q::ScaleRow(expert, weightRow).index(step * kStepK + i % kScales * kScaleK);
      copyEightAsync<kScaleBytes>(scalesAt(slot) + 8 * i * kScaleBytes,
                                  static_cast<const char*>(p.scales) + from * kScaleBytes);
      if (kZeros) copyEightAsync<1>(zerosAt(slot) + 8 * i, p.zeros + from);
    }
  }

  static DEVICE void fetchWeights(const Op& p, const TensorMap& weights, Pipeline& pipe) {
    Ring<kWeightStages> ring;
    forEachTileAhead<true>(p, [&](Tile tile, int firstColumn) {
#pragma unroll 1
      for (int step = 0; step < ceilDiv(kK, kStepK); step++, ring.advance()) {
        MBarrier& full = pipe.weightsFull[ring.slot];
        pipe.weightsEmpty[ring.slot].await(ring.lap ^ 1);
        if (laneId() == 0) {
          full.arriveExpecting(kWeightBytes);
#pragma unroll
          for (int half = 0; half < (kGated ? 2 : 1); half++) {
            const u32 to = weightsAt(ring.slot) + half * kWeightBytes / 2;
            const int row = tile.expert * Op::kWeightRows + half * kN + firstColumn;
            tmaLoad(to, weights, step * kPanelRowBytes / 2, row, full);
          }
        }
        copyScales(p, ring.slot, tile.expert, firstColumn, step);
        full.arriveAfterCopies();
      }
    });
    commitCopies();
    awaitCopies<0>();
  }

  static DEVICE void fetchInputs(const Op& p, const TensorMap& inputs, Pipeline& pipe) {
    Ring<kInputStages> ring;
    forEachTileAhead(p, [&](Tile tile, int) {
#pragma unroll 1
      for (int first = 0; first < kPanels; first += kStagePanels, ring.advance()) {
        MBarrier& full = pipe.inputsFull[ring.slot];
        pipe.inputsEmpty[ring.slot].await(ring.lap ^ 1);
        full.arriveExpecting(kStagePanels * kPanelBytes);
#pragma unroll
        for (int panel = 0; panel < kStagePanels; panel++)
          tmaLoad(inputsAt(ring.slot) + panel * kPanelBytes, inputs, (first + panel) * kPanelK, tile.first, full);
      }
    });
  }

  // Each copy waits for its address, so there are few instructions between two. The last row stands in for those past
  // it in a batch.
  static DEVICE void copyInputs(const Op& p, Pipeline& pipe, int thread) {
    constexpr int kBatch = kStepPanels / kStagePanels;  // of eight rows
    const int firstRow = thread / 8, vec = thread % 8;
    const u32 own = held(inputsAt(0) + panelOffset(firstRow, vec));
    Ring<kInputStages> ring;
    forEachTileAhead(p, [&](Tile tile, int) {
      u32 rows[kTileRows / 8];
#pragma unroll
      for (int i = 0; i < kTileRows / 8; i++) rows[i] = p.inRow(tile.first + min(firstRow + 8 * i, tile.rows - 1));
      const bf16* from = p.in + 8 * vec;
#pragma unroll 1
      for (int first = 0; first < kPanels; first += kStagePanels, from += kStagePanels * kPanelK, ring.advance()) {
        const u32 to = own + ring.slot * kStagePanels * kPanelBytes;
        pipe.inputsEmpty[ring.slot].await(ring.lap ^ 1);
#pragma unroll
        for (int i = 0; i < kTileRows / 8; i++) {
          if (i % kBatch == 0 && firstRow + 8 * i >= tile.rows) break;
          const bf16* row = offsetBy(from, rows[i], 2 * kK);
#pragma unroll
          for (int panel = 0; panel < kStagePanels; panel++) {
            const bool inside = kK % (kStagePanels * kPanelK) == 0 || (first + panel) * kPanelK + 8 * vec < kK;
            copyAsync(to + panel * kPanelBytes + 8 * i * kPanelRowBytes, inside ? row + panel * kPanelK : p.in, inside);
          }
        }
        pipe.inputsCopied[ring.slot].arriveAfterCopies();
      }
    });
    commitCopies();
    awaitCopies<0>();
  }

  // What cp.async has written needs a proxy fence before wgmma reads it. The fence is slow, so one thread makes it for
  // all.
  static DEVICE void fenceInputs(const Op& p, Pipeline& pipe) {
    Ring<kInputStages> ring;
    forEachTileAhead(p, [&](Tile, int) {
#pragma unroll 1
      for (int stage = 0; stage < ceilDiv(kPanels, kStagePanels); stage++, ring.advance()) {
        pipe.inputsCopied[ring.slot].await(ring.lap);
        fenceAsyncProxy();
        pipe.inputsFull[ring.slot].arrive();
      }
    });
  }

  // A multiplying warp. It has 16 rows of weights: eight from `upper` on and eight from `lower` on, within the tile.
  // A "turn" is its work on one panel.
  struct Multiplier {
    static constexpr int kLowerRows = kGated ? kTileOutputs : 8;

    const Op& p;
    int split, upper, lower;
    Ring<kWeightStages> weights;
    Ring<kInputStages> inputs;
    // Where this lane reads in the first slot of each ring, in its first turn.
    u32 ownWords, ownScale, ownZero, ownInputs;
    u32 ownPanel;  // the lower half of wgmma's descriptor
    u32 barriers;

    DEVICE Multiplier(const Op& p, Pipeline& pipe, int warp)
        : p(p),
          split(kSplits > 1 ? warp / (4 * kGroups) : 0),
          upper(warp % (4 * kGroups) * (kGated ? 8 : 16)),
          lower(upper + kLowerRows) {
      const int lane = laneId(), panel = split * kSplitPanels;
      const int entry = upper * kScales + panel * kPanelK / kScaleK * 8 + lane / 4;
      ownWords = held(weightsAt(0) + panelOffset((lane & 8 ? lower : upper) + lane % 8, 2 * panel + lane / 16));
      ownScale = held(scalesAt(0) + entry * kScaleBytes);
      ownZero = held(zerosAt(0) + entry);
      ownPanel = uniform(u32(wgmmaDescriptor(inputsAt(0) + panel * kPanelBytes)));
      ownInputs = held(inputsAt(0) + panel * kPanelBytes + panelOffset(lane % 8, lane / 8));
      barriers = uniform(sharedAddress(&pipe));
    }

    DEVICE Pipeline& rings() const { return sharedAt<Pipeline>(barriers); }

    static DEVICE void release(MBarrier& empty) {
      __syncwarp();
      if (laneId() == 0) empty.arrive();
    }

    // Reports whether one of a warp's chunks in a step is the first to have its scale.
    static DEVICE constexpr bool changesScale(int turn, int chunk) { return 32 * (2 * turn + chunk) % kScaleK == 0; }

    // A lane's share of a panel: a word of each of two chunks, in its upper and its lower row, and their scales.
    struct Packed {
      uint4 words;
      typename Q::StoredScale scales[2][2];
    };

    DEVICE Packed load(int turn) const {
      Packed packed{loadMatrices((ownWords ^ 32 * turn) + weights.slot * kWeightBytes)};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int chunk = i / 2, half = i % 2;
        if (!changesScale(turn, chunk)) continue;
        const u32 entry = weights.slot * kEntries + half * kLowerRows * kScales + (2 * turn + chunk) * 32 / kScaleK * 8;
        packed.scales[chunk][half] = {loadEntry<kScaleBytes>(ownScale + entry * kScaleBytes),
                                      kZeros ? loadEntry<1>(ownZero + entry) : 8};
      }
      return packed;
    }

    // Gives the operands of the two products that cover a chunk. `scales` carries over from the chunk before. With
    // kScalesSums, their factors are floats, and are left to addScaled.
    template <bool kScalesSums>
    static DEVICE void dequantize(uint4* a, Scale (&scales)[2], const Packed& packed, int turn, int chunk) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        if (!changesScale(turn, chunk)) continue;
        scales[half] = packed.scales[chunk][half].prepared();
        if (kScalesSums) scales[half].factor = __float_as_uint(packed.scales[chunk][half].value());
      }
      const auto pair = [&](int half, int i) {
        const u32 word = wordOf(packed.words, 2 * chunk + half);
        return kScalesSums ? Q::centred(word, i, scales[half]) : Q::dequantize(word, i, scales[half]);
      };
      a[0] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
      a[1] = {pair(0, 2), pair(1, 2), pair(0, 3), pair(1, 3)};
    }

    template <int n>
    static DEVICE void addScaled(float (&c)[n], const float (&part)[n], const Scale (&scales)[2]) {
#pragma unroll
      for (int i = 0; i < n; i++) c[i] = fmaf(part[i], __uint_as_float(scales[i / 2 % 2].factor), c[i]);
    }

    // Adds the first kTurns turns of a step to eight rows, by mma.sync.
    template <int kTurns>
    DEVICE void addShortStep(float (&c)[4]) {
      constexpr bool kScalesSums = Shape::kFormat == kInt4;
      rings().weightsFull[weights.slot].await(weights.lap);
      Packed next = load(0);
      rings().inputsFull[inputs.slot].await(inputs.lap);
      Scale scales[2];
      float part[4];
      u32 loaded = 0;  // has bits of each load of what TMA has written
      float (&sums)[4] = kScalesSums ? part : c;
#pragma unroll
      for (int turn = 0; turn < kTurns; turn++) {
        const Packed packed = next;
        const bool last = turn == kTurns - 1;
        if (!last) next = load(turn + 1);
        loaded |= packed.words.x;
#pragma unroll
        for (int chunk = 0; chunk < 2; chunk++) {
          uint4 operands[2];
          dequantize<kScalesSums>(operands, scales, packed, turn, chunk);
#pragma unroll
          for (int i = 0; kScalesSums && changesScale(turn, chunk) && i < 4; i++) part[i] = 0;
          const uint4 b = loadMatrices((ownInputs ^ 64 * chunk) + (inputs.slot * kStagePanels + turn) * kPanelBytes);
          if (kTmaInputs) loaded |= b.x;
          mma(sums, operands[0], b.x, b.y);
          mma(sums, operands[1], b.z, b.w);
          if (kScalesSums && (changesScale(turn, chunk + 1) || (last && chunk == 1))) addScaled(c, part, scales);
        }
      }
      // TMA's next write could overtake an ldmatrix that is on its way, and ptxas may move an arrival above the mma
      // that waits for one. So the arrivals' addresses depend on the loads, through a zero that it cannot foresee.
      const u32 zero = loaded & barriers % alignof(Pipeline);
      release(rings().weightsEmpty[weights.slot + zero]);
      release(rings().inputsEmpty[inputs.slot + (kTmaInputs ? zero : 0)]);
      inputs.advance();
    }

    // The same for any height, by wgmma.
    template <int kTurns, int n>
    DEVICE void addTallStep(float (&c)[n]) {
      constexpr int kStageTurns = kStagePanels / kSplits;
      constexpr bool kScalesSums = kFewRows && Shape::kFormat == kInt4 && kScaleK >= kPanelK;
      rings().weightsFull[weights.slot].await(weights.lap);
      Scale scales[2];
      Packed packed = load(0);
      float part[n];
      float (&sums)[n] = kScalesSums ? part : c;
#pragma unroll
      for (int turn = 0; turn < kTurns; turn++) {
        const bool starts = kScalesSums && changesScale(turn, 0), last = turn == kTurns - 1;
        uint4 operands[4];
        dequantize<kScalesSums>(operands, scales, packed, turn, 0);
        dequantize<kScalesSums>(operands + 2, scales, packed, turn, 1);
        if (!last) packed = load(turn + 1);
        if (turn % kStageTurns == 0) rings().inputsFull[inputs.slot].await(inputs.lap);
        const u32 in = (inputs.slot * kStagePanels + turn % kStageTurns) * kPanelBytes;
        wgmmaFence();
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const u64 b = wgmmaDescriptor(0) >> 32 << 32 | (ownPanel + in / 16 + 2 * i);
          wgmmaRegisters(sums, operands[i], b, !starts || i > 0);
        }
        wgmmaCommit();
        if (last) release(rings().weightsEmpty[weights.slot]);
        wgmmaWait<0>();
        if (last || turn % kStageTurns == kStageTurns - 1) {
          release(rings().inputsEmpty[inputs.slot]);
          inputs.advance();
        }
        if (kScalesSums && (last || changesScale(turn + 1, 0))) {
          fenceRegisters(part);
          addScaled(c, part, scales);
        }
      }
    }

    // Adds a step, of which only the first kCount panels may lie within K.
    template <int kCount, int n>
    DEVICE void addStep(float (&c)[n]) {
      constexpr int kTurns = kCount < kSplitPanels ? kCount : kSplitPanels;
      if constexpr (kFewRows && n == 4) addShortStep<kTurns>(c);
      else addTallStep<kTurns>(c);
      weights.advance();
    }

    // Adds the other splits' sums to those of split 0.
    template <int n>
    DEVICE void joinSplits(float (&c)[n]) const {
      constexpr int kSplitThreads = 128 * kGroups;
      float* sums = splitSums() + threadIdx.x % kSplitThreads;
#pragma unroll
      for (int i = 0; split > 0 && i < n; i++) sums[((split - 1) * n + i) * kSplitThreads] = c[i];
      waitAtBarrier(1, 32 * kMultiplyingWarps);
#pragma unroll
      for (int i = 0; split == 0 && i < (kSplits - 1) * n; i++) c[i % n] += sums[i * kSplitThreads];
      waitAtBarrier(1, 32 * kMultiplyingWarps);
    }

    // What the epilogue needs from global memory. Lane i has the addresses of the tile's rows i, i + 32, and so on.
    template <int kHeight>
    struct Destination {
      u64 scattered[ceilDiv(kHeight, 32)];
      Bias biases[2];
      float rowScales[2];

      DEVICE void load(const Op& p, Tile tile, int column) {
#pragma unroll
        for (int i = 0; kScatter && i < ceilDiv(kHeight, 32); i++)
          scattered[i] = u64(p.outRow(tile.first + min(32 * i + laneId(), tile.rows - 1)));
        biases[0] = p.biasOf(tile.expert, column + laneId() / 4);
        if (!kGated) biases[1] = p.biasOf(tile.expert, column + laneId() / 4 + 8);
#pragma unroll
        for (int half = 0; half < 2; half++)
          rowScales[half] = Q::rowScale(p, tile.expert, Op::weightRow(column + laneId() / 4, half));
      }
    };

    // Stores the warp's columns, from `column` on. Elements 4j and 4j + 1 of c are this lane's upper row of weights
    // times rows 8j + 2t and 8j + 2t + 1 of the tile, and the next two its lower.
    template <int kHeight>
    DEVICE void store(Tile tile, int column, const Destination<kHeight>& to, const float (&c)[kHeight / 2]) const {
      static_assert(!kScatter || kMode == kStoreBF16, "experts give BF16");
      const int g = laneId() / 4, t = laneId() % 4;
#pragma unroll
      for (int j = 0; j < kHeight / 8; j++) {
        float values[2][2];  // by half and row
#pragma unroll
        for (int i = 0; i < 2; i++) {
          const float scale = p.scaleOf(tile.first + min(8 * j + 2 * t + i, tile.rows - 1));
          const float upperSum = Q::kSumFactor * to.rowScales[0] * c[4 * j + i];
          const float lowerSum = Q::kSumFactor * to.rowScales[1] * c[4 * j + 2 + i];
          values[0][i] = p.finish(scale, to.biases[0], upperSum, lowerSum);
          if (!kGated) values[1][i] = p.finish(scale, to.biases[1], lowerSum, 0);
        }
        if constexpr (kMode == kStoreBF16 || kGated) {
          // Transposed, lane (g, t) has columns 2t and 2t + 1 of a half, in row g.
          const auto pair = [&](int half) { return transposeMatrix(packBF16(values[half][0], values[half][1])); };
          const int row = 8 * j + g;
          bf16* out = reinterpret_cast<bf16*>(kScatter ? __shfl_sync(kAllLanes, to.scattered[j / 4], row)
                                                       : u64(p.outRow(tile.first + row)));
          if constexpr (kGated) {
            const u32 own = pair(0);
            if (row < tile.rows && column < kN) *reinterpret_cast<u32*>(out + column + 2 * t) = own;
          } else {
            // Neighbours trade, so that even lanes store four upper columns and odd lanes four lower ones.
            const u32 upperPair = pair(0), lowerPair = pair(1);
            const u32 got = __shfl_xor_sync(kAllLanes, t % 2 ? upperPair : lowerPair, 1);
            const int first = column + t % 2 * 8 + t / 2 * 4;
            if (row < tile.rows && first < kN)
              *reinterpret_cast<uint2*>(out + first) = t % 2 ? uint2{got, lowerPair} : uint2{upperPair, got};
          }
        } else {
#pragma unroll
          for (int i = 0; i < 4; i++) {
            const int row = 8 * j + 2 * t + i % 2;
            if (row < tile.rows) Op::storeOne(p.outRow(tile.first + row), column + i / 2 * 8 + g, values[i / 2][i % 2]);
          }
        }
      }
    }

    // Computes a tile at the least height, from kHeight on, that holds some rows.
    template <int kHeight>
    DEVICE void multiplyTile(Tile tile, int firstColumn, int rows) {
      if constexpr (kHeight < kTileRows) {
        constexpr int kTaller = kHeight + (kHeight < kHeightStep ? kHeight : kHeightStep);
        if (rows > kHeight) return multiplyTile<kTaller>(tile, firstColumn, rows);
      }
      constexpr bool kSpareRegisters = kHeight <= 64;
      Destination<kHeight> destination;
      if (kSpareRegisters) destination.load(p, tile, firstColumn + upper);
      float c[kHeight / 2] = {};
      fenceRegisters(c);
#pragma unroll 1
      for (int step = 0; step < kPanels / kStepPanels; step++) addStep<kStepPanels>(c);
      if constexpr (kPanels % kStepPanels != 0) addStep<kPanels % kStepPanels>(c);
      fenceRegisters(c);
      if (!kSpareRegisters) destination.load(p, tile, firstColumn + upper);
      if (kSplits > 1) joinSplits(c);
      if (split == 0) store(tile, firstColumn + upper, destination, c);
    }

    DEVICE void run() {
      constexpr int kLeastHeight = !Shape::kGrouped && kTileRows <= 64 ? kTileRows : kTileRows <= 32 ? 8 : kHeightStep;
      // With many heights the compiler would make this a call, and keep the rings in local memory.
      forEachTileAhead(p, [&](Tile tile, int firstColumn) __attribute__((always_inline)) {
        // A warpgroup whose columns are all past kN must keep pace with the rings, and does so at the least height.
        const bool idle =
            kSplits == 1 && firstColumn + upper / (kTileOutputs / kGroups) * (kTileOutputs / kGroups) >= kN;
        multiplyTile<kLeastHeight>(tile, firstColumn, uniform(idle ? 0 : tile.rows));
      });
    }
  };

  static DEVICE void run(const Op& p, const TensorMap& weights, const TensorMap& inputs) {
    __shared__ Pipeline pipe;
    if (threadIdx.x < kWeightStages) {
      pipe.weightsFull[threadIdx.x].init(1 + 32);
      pipe.weightsEmpty[threadIdx.x].init(kMultiplyingWarps);
    }
    if (threadIdx.x < kInputStages) {
      pipe.inputsCopied[threadIdx.x].init(kCopyingThreads);
      pipe.inputsFull[threadIdx.x].init(1);
      pipe.inputsEmpty[threadIdx.x].init(kMultiplyingWarps);
    }
    fenceAsyncProxy();
    if (threadIdx.x == kThreads - 32) prefetch(weights);
    if (kTmaInputs && threadIdx.x == kThreads - 64) prefetch(inputs);
    __syncthreads();

    // The accumulators of tall tiles need more than an equal share of the registers.
    constexpr bool kTradesRegisters = kTileRows > 128;
    static_assert(!kTradesRegisters || (kSplits == 1 && (kGroups == 2 || kGroups == 3)), "the shares must add up");
    const int warp = warpId();
    if (warp < kMultiplyingWarps) {
      if constexpr (kTradesRegisters) growRegisters<kGroups == 3 ? 152 : 208>();
      Multiplier(p, pipe, warp).run();
    } else {
      if constexpr (kTradesRegisters) shrinkRegisters<kGroups == 3 ? 56 : 88>();
      if (warp < kMultiplyingWarps + kCopyingThreads / 32) {
        if constexpr (!kTmaInputs) copyInputs(p, pipe, threadIdx.x - 32 * kMultiplyingWarps);
      } else if (warp == kThreads / 32 - 1) {
        fetchWeights(p, weights, pipe);
      } else if (laneId() == 0) {
        if constexpr (kTmaInputs) fetchInputs(p, inputs, pipe);
        else fenceInputs(p, pipe);
      }
    }
  }
};

template <class Shape>
__global__ void __launch_bounds__(QuantGemmW4A16<Shape>::kThreads, 1)
    quant_gemm_w4a16(const __grid_constant__ Gemm<Shape> p, const __grid_constant__ TensorMap weights,
                     const __grid_constant__ TensorMap inputs) {
  QuantGemmW4A16<Shape>::run(p, weights, inputs);
}
