#pragma once

// Consecutive rows of a product that use one expert's weights.
struct alignas(16) Tile {
  int expert, first, rows;
};
