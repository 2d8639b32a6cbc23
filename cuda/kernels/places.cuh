// Looks up where a token's chosen experts are placed. A warp takes a token, and lane k its choice k.
//
// Shape: kTopK; kIds, the experts; kCopies, the most replicas of one. The table is [kIds, kCopies].
#pragma once
#include "base.cuh"

// As ops.Place: a destination, the id that the expert has there, and its number of replicas.
struct Place {
  int to, id, copies;
};

// Returns whether no lower lane has the same value. The whole warp calls it.
template <class T>
DEVICE bool firstWith(T value) {
  return __ffs(__match_any_sync(kAllLanes, value)) - 1 == laneId();
}

// The last argument picks among replicas. An id that is out of range goes nowhere.
template <class Shape>
DEVICE Place placeOf(int id, const Place* places, int spread) {
  if (u32(id) >= Shape::kIds) return {-1, kNoExpert};
  const Place first = places[id * Shape::kCopies];
  return Shape::kCopies > 1 && first.copies > 1 ? places[id * Shape::kCopies + spread % first.copies] : first;
}

template <class Shape>
struct Choice {
  int id;
  Place place;

  // An id that a lower lane has too goes nowhere.
  DEVICE Choice(const int* ids, int row, const Place* places, int spread) {
    id = laneId() < Shape::kTopK ? ids[row * Shape::kTopK + laneId()] : kNoExpert;
    place = placeOf<Shape>(firstWith(id) ? id : kNoExpert, places, spread);
  }

  DEVICE bool goes() const { return place.to >= 0; }
  DEVICE bool bad() const { return !goes() && id != kNoExpert; }
};
