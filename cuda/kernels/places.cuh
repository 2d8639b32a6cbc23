// Finds where a row's choices go, with lane k taking choice k.
//
// Constants: kTopK; kIds and kCopies, the shape of the table.
#pragma once
#include "base.cuh"

// As ops.Place.
struct Place {
  int to, id, copies;
};

// Returns whether no lower lane has the same value. The whole warp calls it.
template <class T>
DEVICE bool firstWith(T value) {
  return __ffs(__match_any_sync(kAllLanes, value)) - 1 == laneId();
}

struct Choice {
  int id;
  Place place = {-1, kNoExpert};

  DEVICE Choice(const int* ids, int row, const Place* places, int turn) {
    id = laneId() < kTopK ? ids[row * kTopK + laneId()] : kNoExpert;
    if (!firstWith(id) || u32(id) >= kIds) return;
    place = places[id * kCopies];
    if (kCopies > 1 && place.copies > 1) place = places[id * kCopies + turn % place.copies];
  }

  DEVICE bool goes() const { return place.to >= 0; }
  DEVICE bool bad() const { return !goes() && id != kNoExpert; }
};
