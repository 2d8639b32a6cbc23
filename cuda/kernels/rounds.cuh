// A count that also tells how many rounds its sender needs, as ops.RoundsShift describes.
#pragma once
#include "base.cuh"

constexpr int kRoundsShift = 16;

DEVICE int withRounds(int rows, int rounds) { return rounds << kRoundsShift | rows; }
DEVICE int rowsIn(int count) { return count & ((1 << kRoundsShift) - 1); }
DEVICE int roundsIn(int count) { return count >> kRoundsShift; }
