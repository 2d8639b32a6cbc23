// What a block of mla_pipeline.cuh does at a time: up to kTileRows rows over a range of tiles. A row is a token's head.
#pragma once

struct MlaJob {
  static constexpr int kTileRows = 64, kTileKeys = 64, kWhole = -1;

  int firstRow, rows;       // among the step's; no rows end a block's jobs
  int firstPosition, keys;  // the last key that the first token sees, and how many the last token sees
  int table;                // where the sequence's block table begins
  int beginTile, endTile;
  int partial;  // where the result goes, or kWhole
};
