// Causal prefill attention on Hopper, in the manner of FlashAttention-3, whatever holds the keys and values.
//
// Blocks are persistent, and draw tiles of queries from a counter. Their warps are specialised:
//
//   - a producer warpgroup draws the tiles, copies their queries, and fills one ring of buffers with keys and one with
//     values. It runs ahead into the next tile while the last is being finished;
//   - a consumer warpgroup for each 64 rows computes QKᵀ, the online softmax and PV, with wgmma.
//
// A consumer issues the QKᵀ of one tile of keys together with the PV of the tile before, and the consumers take turns
// at that. So the tensor cores have work during every softmax:
//
//   tensor cores   | QK₁ PV₀ for A | QK₁ PV₀ for B | QK₂ PV₁ for A | QK₂ PV₁ for B |
//   consumer A             | softmax₁       |              | softmax₂       |
//   consumer B                             | softmax₁       |              | softmax₂
//
// A Source says where the operands lie. It has
//
//   kKeyDim, kValueDim                      the channels of a head, in whole panels
//   kArrivals                               how many arrivals fill a buffer
//   batch(), scale()                        the step, and the factor of its scores times log2(e)
//   tiles(), heads()                        the QueryTiles and the KV heads to attend for
//   query(tile, row)                        the address of a row's query
//   prepare(held, tile, warpRow)            may change the channels of a warp's queries that stay in registers
//   mask(tile, warpRow)                     NoMask, or an object like it that hides more keys from a warp's rows
//   copy<kValues>(tile, firstKey, buffer)   starts to fill a Buffer, once it is empty; all producers call it
//   finish(buffer, oneFollows)              completes such a copy, after which one more may have been started
//   store(softmax, tile, warpRow)           writes a warp's results
//   sums                                    the PartialSums, if tiles may be split
//
// Shape: that of attention_parts.cuh; kStages, the buffers in each ring; kHeldDim, the first channels of the queries,
// which stay in registers, so that wgmma reads less shared memory.
#pragma once
#include "attention_parts.cuh"
#include "wgmma.cuh"

// A ring's buffer on one lap. Its panels have a row for each key.
struct Buffer {
  u32 address, lap;
  Stage& stage;

  DEVICE void awaitEmpty() const { stage.empty.await(lap ^ 1); }
  DEVICE void awaitFull() const { stage.full.await(lap); }
};

// load starts to fetch a tile's mask before its scores are computed, and apply sets the hidden ones to minus infinity.
struct NoMask {
  DEVICE void prepare(float (&largest)[2]) const {}
  DEVICE void load(int firstKey) const {}
  template <class Scores>
  DEVICE void apply(Scores& scores, int firstKey) const {}
};

template <class Shape, class Source>
class AttentionPipeline {
  using Tile = TilePart<Shape>;
  using Softmax = RunningSoftmax<Shape, Source::kValueDim>;
  static constexpr int kTileRows = Shape::kTileRows, kTileKeys = Shape::kTileKeys, kStages = Shape::kStages;
  static constexpr int kKeyPanels = Source::kKeyDim / kPanelK, kValuePanels = Source::kValueDim / kPanelK;
  static constexpr int kSteps = Source::kKeyDim / 16, kHeldSteps = Shape::kHeldDim / 16;
  static constexpr int kConsumers = kTileRows / 64, kConsumerWarps = 4 * kConsumers;
  static constexpr int kQueryPanelBytes = kTileRows * kPanelRowBytes, kKeyPanelBytes = kTileKeys * kPanelRowBytes;
  static constexpr int kProducersBarrier = 1, kFirstTurnBarrier = 2;

  static_assert(kConsumers == 2 || kConsumers == 3, "run divides the registers for these");
  static_assert(kStages >= 2, "keys are copied a tile ahead of values");

  struct Shared {
    Stage queries, keys[kStages], values[kStages];
    Tile tiles[2];  // by the lap of the queries' buffer
    int ticket;
  };

  const Source& source;
  Shared& shared;
  Ring<kStages> ring;
  u32 queryLap = 0;

  // Shared memory holds the queries, then the keys, then the values.
  static DEVICE u32 queryPanel(int panel) { return alignedShared() + panel * kQueryPanelBytes; }

  DEVICE Buffer keysAt(Ring<kStages> at) const {
    return {queryPanel(kKeyPanels) + at.slot * kKeyPanels * kKeyPanelBytes, at.lap, shared.keys[at.slot]};
  }

  DEVICE Buffer valuesAt(Ring<kStages> at) const {
    const int panel = kStages * kKeyPanels + at.slot * kValuePanels;
    return {queryPanel(kKeyPanels) + panel * kKeyPanelBytes, at.lap, shared.values[at.slot]};
  }

  // Values lag a tile behind keys, so these two move along one ring.
  DEVICE Buffer nextKeys() const { return keysAt(ring); }
  DEVICE Buffer lastValues() const { return valuesAt(before(ring)); }
  static DEVICE Ring<kStages> before(Ring<kStages> at) {
    return at.slot > 0 ? Ring<kStages>{at.slot - 1, at.lap} : Ring<kStages>{kStages - 1, at.lap ^ 1};
  }

  // Returns how many tickets there are, and the tile that one stands for. Tickets go head by head, so that the blocks
  // share few keys in the L2 cache, and within a head from the longest tile to the shortest. The last heads go
  // together, so that the blocks have enough short tiles to end at the same time.
  DEVICE int tileOf(int ticket, Tile& tile) const {
    const Batch& b = source.batch();
    const auto tiles = source.tiles();
    const int heads = source.heads();
    tile.rows = 0;
    if (tiles.first == tiles.end) return 0;
    const int end = tiles.firstOf(b, tiles.end), count = end - tiles.firstOf(b, tiles.first);
    const int tickets = heads * count * Tile::mostParts(heads * count), number = ticket;
    if (ticket < tickets) {
      if (Tile::kSplits) ticket %= heads * count;
      const int together = min(heads, ceilDiv(3 * gridDim.x, count)), alone = heads - together;
      const int late = ticket - alone * count;
      const int head = late < 0 ? ticket / count : alone + late % together;
      tile = {tiles.at(b, end - 1 - (late < 0 ? ticket % count : late / together), head)};
      tile.become(number, heads * count);
    }
    return tickets;
  }

  // A tile with no rows tells the consumers to end.
  DEVICE void copyQueries(const Tile& tile) {
    const int thread = threadIdx.x % 128, vec = thread % 8;
    shared.queries.empty.await(queryLap ^ 1);
#pragma unroll 1
    for (int row = thread / 8; row < ceilDiv(tile.rows, 64) * 64; row += 16) {
      const bf16* query = source.query(tile, min(row, tile.rows - 1)) + 8 * vec;
#pragma unroll
      for (int panel = 0; panel < kKeyPanels; panel++) {
        copyAsync(queryPanel(panel) + panelOffset(row, vec), query + panel * kPanelK, row < tile.rows);
      }
    }
    commitCopies();
    if (thread == 0) shared.tiles[queryLap] = tile;
  }

  DEVICE void finishQueries() {
    awaitCopies<0>();
    if (kHeldSteps < kSteps) fenceAsyncProxy();
    shared.queries.full.arrive();
    queryLap ^= 1;
  }

  // Copies in the order of use: K₀, then K₁ and V₀, and so on. Each copy is finished while the next is on its way.
  DEVICE void copyKeysAndValues(const Tile& tile) {
    const int first = tile.begin(), end = tile.end();
#pragma unroll 1
    for (int firstKey = first; firstKey - kTileKeys < end; firstKey += kTileKeys) {
      const bool hasKeys = firstKey<end, hasValues = firstKey> first;
      if (hasKeys) source.template copy<false>(tile, firstKey, nextKeys());
      if (firstKey > first + kTileKeys) source.finish(valuesAt(before(before(ring))), hasKeys);
      if (hasValues) source.template copy<true>(tile, firstKey - kTileKeys, lastValues());
      if (hasKeys) source.finish(nextKeys(), hasValues);
      if (!hasValues) finishQueries();
      if (hasKeys) ring.advance();
    }
    source.finish(lastValues(), false);
  }

  // A block's first ticket is its own number, and it draws one more after each that is valid. So there are as many
  // draws as tickets, and the last leaves the counter at zero for the next launch.
  DEVICE void produce(u32* counter) {
    Tile tile;
    int ticket = blockIdx.x;
    const int tickets = tileOf(ticket, tile);
    pdlWait();
#pragma unroll 1
    while (ticket < tickets) {
      if (tile.rows > 0) {
        copyQueries(tile);
        copyKeysAndValues(tile);
      }
      waitAtBarrier(kProducersBarrier, 128);  // all have read the last ticket
      if (threadIdx.x % 128 == 0) shared.ticket = gridDim.x + atomicInc(counter, tickets - 1);
      waitAtBarrier(kProducersBarrier, 128);
      ticket = uniform(shared.ticket);
      tileOf(ticket, tile);
    }
    copyQueries(Tile{});
    finishQueries();
  }

  static DEVICE void awaitTurn(int consumer) { waitAtBarrier(kFirstTurnBarrier + consumer, 256); }
  static DEVICE void passTurn(int consumer) {
    passBarrier(kFirstTurnBarrier + (consumer == kConsumers - 1 ? 0 : consumer + 1), 256);
  }

  // A consumer with no rows in a tile only keeps the others going.
  DEVICE void idle(const Tile& tile, int consumer) {
    const int first = uniform(tile.begin()), end = uniform(tile.end());
    const auto skip = [](const Buffer& buffer) {
      buffer.awaitFull();
      __syncwarp();
      buffer.stage.release();
    };
    __syncwarp();
    shared.queries.release();
#pragma unroll 1
    for (int firstKey = first; firstKey < end; firstKey += kTileKeys, ring.advance()) {
      awaitTurn(consumer);
      passTurn(consumer);
      skip(nextKeys());
      if (firstKey > first) skip(lastValues());
    }
    skip(lastValues());
  }

  // A warp's queries, as the left operands of wgmma.
  struct Queries {
    uint4 held[kHeldSteps ? kHeldSteps : 1];
    u64 descriptor;

    DEVICE explicit Queries(int warp) : descriptor(wgmmaDescriptor(queryPanel(0) + warp / 4 * 64 * kPanelRowBytes)) {
#pragma unroll
      for (int step = 0; step < kHeldSteps; step++) {
        held[step] =
            loadMatrices(queryPanel(step / 4) + panelOffset(16 * warp + laneId() % 16, step % 4 * 2 + laneId() / 16));
      }
    }

    DEVICE void startScores(float (&scores)[kTileKeys / 2], const Buffer& keys) const {
      const u64 first = wgmmaDescriptor(uniform(keys.address));
      wgmmaFence();
#pragma unroll
      for (int step = 0; step < kSteps; step++) {
        const u64 k = first + step / 4 * kKeyPanelBytes / 16 + step % 4 * 2;
        if (step < kHeldSteps) wgmmaRegisters(scores, held[step], k, step > 0);
        else wgmmaShared(scores, descriptor + step / 4 * kQueryPanelBytes / 16 + step % 4 * 2, k, step > 0);
      }
      wgmmaCommit();
    }
  };

  static DEVICE void startValues(Softmax& softmax, const uint4 (&weights)[kTileKeys / 16], const Buffer& values) {
    const u64 first = wgmmaDescriptor(uniform(values.address), kKeyPanelBytes);
    values.awaitFull();
    wgmmaFence();
#pragma unroll
    for (int j = 0; j < kTileKeys / 16; j++) wgmmaTransposed(softmax.out, weights[j], first + j * kPanelRowBytes);
    wgmmaCommit();
  }

  static DEVICE void finishValues(Softmax& softmax, const Buffer& values) {
    wgmmaWait<0>();
    fenceRegisters(softmax.out);
    values.stage.release();
  }

  DEVICE void attend(const Tile& tile, int warp) {
    const int consumer = warp / 4, warpRow = 16 * warp, end = uniform(tile.end());
    const int unmaskedBegin = uniform(tile.hidden(warpRow + 15)), unmaskedEnd = uniform(tile.keys(warpRow));
    Queries queries(warp);
    source.prepare(queries.held, tile, warpRow);
    Softmax softmax;
    auto mask = source.mask(tile, warpRow);
    mask.prepare(softmax.largest);
    float scores[kTileKeys / 2] = {};
    uint4 weights[kTileKeys / 16];
    int firstKey = uniform(tile.begin());

    // The queries' buffer is free after the last QKᵀ that reads it.
    const auto exponentiate = [&](const Buffer& keys, bool isFirst) {
      fenceRegisters(scores);
      keys.stage.release();
      if (kHeldSteps == kSteps ? isFirst : firstKey + kTileKeys >= end) shared.queries.release();
      if (firstKey + kTileKeys > unmaskedEnd || (Shape::kWindow && firstKey < unmaskedBegin)) {
        Softmax::mask(scores, tile, warpRow, firstKey);
      }
      mask.apply(scores, firstKey);
      return softmax.exponentiate(scores, source.scale());
    };

    const Buffer firstKeys = nextKeys();
    mask.load(firstKey);
    firstKeys.awaitFull();
    awaitTurn(consumer);
    queries.startScores(scores, firstKeys);
    passTurn(consumer);
    wgmmaWait<0>();
    exponentiate(firstKeys, true);
    Softmax::pack(scores, weights);
    ring.advance();

#pragma unroll 1
    for (firstKey += kTileKeys; firstKey < end; firstKey += kTileKeys, ring.advance()) {
      const Buffer keys = nextKeys(), values = lastValues();
      mask.load(firstKey);
      keys.awaitFull();
      awaitTurn(consumer);
      fenceRegisters(softmax.out);
      queries.startScores(scores, keys);
      startValues(softmax, weights, values);
      passTurn(consumer);
      wgmmaWait<1>();
      const auto keep = exponentiate(keys, false);
      fenceRegisters(scores);
      finishValues(softmax, values);
      Softmax::pack(scores, weights);
      if (__any_sync(kAllLanes, keep.at[0] != 1 || keep.at[1] != 1)) softmax.rescale(keep);
    }

    const Buffer values = lastValues();
    fenceRegisters(softmax.out);
    startValues(softmax, weights, values);
    finishValues(softmax, values);
    if constexpr (Tile::kSplits) {
      if (tile.parts > 1 && (warpRow >= tile.rows || !source.sums.merge(softmax, tile, warp, source.scale()))) return;
    }
    source.store(softmax, tile, warpRow);
  }

  DEVICE void consume(int warp) {
    if (warp / 4 == kConsumers - 1) passTurn(warp / 4);
    pdlWait();
#pragma unroll 1
    for (;; queryLap ^= 1) {
      shared.queries.full.await(queryLap);
      const Tile& tile = shared.tiles[queryLap];
      const int rows = uniform(tile.rows);
      if (rows == 0) return;
      if (warp / 4 * 64 < rows) attend(tile, warp);
      else idle(tile, warp / 4);
    }
  }

  DEVICE AttentionPipeline(const Source& source, Shared& shared) : source(source), shared(shared) {}

 public:
  static constexpr int kThreads = 128 * (kConsumers + 1);

  // The counter is zero before and after.
  static DEVICE void run(const Source& source, u32* counter) {
    __shared__ Shared shared;
    if (threadIdx.x == 0) shared.queries.init(128, kConsumerWarps);
    if (threadIdx.x < kStages) {
      shared.keys[threadIdx.x].init(Source::kArrivals, kConsumerWarps);
      shared.values[threadIdx.x].init(Source::kArrivals, kConsumerWarps);
      fenceAsyncProxy();
    }
    __syncthreads();
    const int warp = warpId();
    if (warp >= kConsumerWarps) {
      shrinkRegisters<kConsumers == 2 ? 40 : 32>();
      AttentionPipeline(source, shared).produce(counter);
    } else {
      growRegisters<kConsumers == 2 ? 232 : 160>();
      AttentionPipeline(source, shared).consume(warp);
    }
  }
};
