// How mla_wgmma divides a step's attention among its blocks, which are as many as the card runs at once.
//
// A row is a token's head, and a tile is 64 keys. A "unit" is as many consecutive tokens of a sequence as have 64 rows,
// or one token if that has more: then each column of the grid takes 64 of its heads, and all columns get the same jobs.
// A job is a unit over a range of tiles. There are two ways to hand them out, and the one that ends sooner is taken:
//
//   dealt    Each unit is cut into equally many pieces, as      block  |  0   |  1   |  2   |  3   |
//            many as there are blocks for, and the blocks       unit   |      a      |      b      |
//            take those in turn. It cuts the least.
//
//   packed   The units' tiles lie end to end, and each block    block  |  0   |  1   |  2   |  3   |
//            takes an equal share, as in Stream-K. That         unit   |         a        | b  | c |
//            balances contexts of any lengths.
//
// A unit that is cut leaves a partial result in each of its blocks, which are consecutive, for mla_wgmma_merge. So a
// block has at most two: one of a unit that began earlier, and one of a unit that begins in it.
//
// Shape: that of mla.cuh; kBlocks, the blocks of a column; kSplit, to allow cuts, which change the order of sums.
#pragma once
#include "mla.cuh"
#include "mla_job.cuh"

template <class Shape>
struct MlaSchedule {
  using Job = MlaJob;
  static constexpr int kHeads = Shape::kHeads, kLatentDim = Shape::kLatentDim, kBlocks = Shape::kBlocks;
  static constexpr int kTileRows = Job::kTileRows, kTileKeys = Job::kTileKeys;
  static constexpr int kUnitTokens = kHeads < kTileRows ? kTileRows / kHeads : 1, kUnitRows = kUnitTokens * kHeads;

  // What it costs to begin and end a job, and to write and merge partial results, in the time of a tile.
  static constexpr int kJobCost = 1, kMergeCost = 3;

  // A unit's results over a part of its context, as Merged takes them.
  struct Partial {
    float4 out[kUnitRows][kLatentDim / 4];
    float2 weight[ceilDiv(kUnitRows, 16) * 16];
  };

  // The unit that begins in a block and goes on in the next ones. It has no rows if there is none.
  struct alignas(16) Split {
    int firstRow, rows, parts;
  };

  static DEVICE int partialOf(int firstBlock, int part) { return part == 0 ? kBlocks + firstBlock : firstBlock + part; }

  struct Sequence {
    int firstToken, tokens, firstPosition;

    static DEVICE Sequence at(const Batch& b, int s) {
      if (s < *b.decodes) return {s, 1, b.positions[s]};
      if (s >= *b.decodes + *b.chunks) return {};
      return {b.starts[s], b.starts[s + 1] - b.starts[s], b.positions[b.starts[s]]};
    }
    DEVICE int units() const { return ceilDiv(tokens, kUnitTokens); }
    DEVICE int tiles() const { return ceilDiv(firstPosition + tokens, kTileKeys); }
  };

  // Either way, units lie end to end on a line of cells. Dealt, a cell is a piece, and a block takes every kBlocks-th.
  // Packed, a unit has kJobCost idle cells and then one for each tile, and a block takes `share` cells in a row.
  struct Line {
    int pieces, share;  // one of them is 0

    // The whole warp calls it.
    static DEVICE Line choose(const Batch& b) {
      if (!Shape::kSplit) return {1, 0};
      int units = 0, cells = 0, masked = 0, longest = 0;
      for (int s = laneId(); s < *b.decodes + *b.chunks; s += 32) {
        const Sequence q = Sequence::at(b, s);
        units += q.units(), cells += q.units() * (kJobCost + q.tiles()), longest = max(longest, q.tiles());
        masked += q.units() * (q.tokens / 2 / kTileKeys);  // a chunk's earlier units leave their last cells idle
      }
      units = max(__reduce_add_sync(kAllLanes, units), 1);
      const int pieces = max(kBlocks / units, 1), share = ceilDiv(__reduce_add_sync(kAllLanes, cells), kBlocks);
      const int job = kJobCost + ceilDiv(__reduce_max_sync(kAllLanes, longest), pieces);
      const int dealt =
          min(ceilDiv(units, kBlocks) * job, share - __reduce_add_sync(kAllLanes, masked) / kBlocks + job);
      return dealt <= share + kMergeCost ? Line{pieces, 0} : Line{0, share};
    }

    DEVICE int cellsOfUnit(const Sequence& q) const { return share ? kJobCost + q.tiles() : pieces; }

    // Gives a job the tiles that a block has of a unit, if any, and returns the number of the unit's parts.
    DEVICE int cut(Job& job, int block, int cell, int unitCell) const {
      const int tiles = ceilDiv(job.keys, kTileKeys);
      int part, parts;
      if (share) {
        const int firstTile = unitCell + kJobCost, firstBlock = firstTile / share;
        part = block - firstBlock, parts = (firstTile + tiles - 1) / share - firstBlock + 1;
        job.beginTile = max(block * share - firstTile, 0), job.endTile = min((block + 1) * share - firstTile, tiles);
      } else {
        const int each = ceilDiv(tiles, pieces);
        part = cell - unitCell, parts = ceilDiv(tiles, each);
        job.beginTile = part * each, job.endTile = min(job.beginTile + each, tiles);
      }
      job.partial = parts == 1 ? Job::kWhole : partialOf(block - part, part);
      return parts;
    }
  };

  // Calls take(job, parts) for each of a block's jobs, with the rows of all columns. The whole warp calls it.
  template <class Take>
  static DEVICE void forEachJob(const Batch& b, int block, Take take) {
    const Line line = Line::choose(b);
    const int endCell = line.share ? (block + 1) * line.share : 0x7fffffff;
    int cell = line.share ? block * line.share : block;
    // Each lane looks at one of 32 sequences, whose cells end at `end`.
    for (int first = 0, end = 0; first < *b.decodes + *b.chunks && cell < endCell; first += 32) {
      const Sequence own = Sequence::at(b, first + laneId());
      end = __shfl_sync(kAllLanes, end, 31) + scanLanes(own.units() * line.cellsOfUnit(own));
      while (cell < endCell && __any_sync(kAllLanes, cell < end)) {
        const int lane = __ffs(__ballot_sync(kAllLanes, cell < end)) - 1;
        const auto found = [&](int x) { return __shfl_sync(kAllLanes, x, lane); };
        const Sequence q = {found(own.firstToken), found(own.tokens), found(own.firstPosition)};
        const int cells = line.cellsOfUnit(q), firstCell = found(end) - q.units() * cells;
        const int unit = (cell - firstCell) / cells, unitCell = firstCell + unit * cells;
        const int skipped = unit * kUnitTokens, tokens = min(q.tokens - skipped, kUnitTokens);
        Job job = {(q.firstToken + skipped) * kHeads, tokens * kHeads, q.firstPosition + skipped,
                   q.firstPosition + skipped + tokens, b.blockTableStarts[first + lane]};
        const int parts = line.cut(job, block, cell, unitCell);
        if (job.beginTile < job.endTile) take(job, parts);
        cell = line.share ? unitCell + cells : cell + kBlocks;
      }
    }
  }
};
