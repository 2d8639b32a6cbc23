// The chunked form of scan_delta. Let S be the state before a tile, and D(s, t) the product of the decays of its tokens
// after s and up to t, for each channel. Token t adds k[t] ⊗ w[t] to the state, where q and k are as they are given,
// and the factors that normalise them stand apart:
//
//   r[t] = Sᵀ D(-1, t) k[t] + Σ_{s < t} (k[t] · D(s, t) k[s]) w[s]
//   w[t] = sigmoid(rate[t]) keyFactor[t] (v[t] - keyFactor[t] r[t])
//   result[t] = queryFactor[t] (Sᵀ D(-1, t) q[t] + Σ_{s ≤ t} (q[t] · D(s, t) k[s]) w[s])
//   S = D(-1, 15) S + Σ_s D(s, 15) k[s] ⊗ w[s]
//
// The first two lines are a triangular system. scan_delta_prepare inverts it for all tiles at once, since that needs no
// state, and scan_delta_tiles does the rest. No decay is ever divided by, so none is too strong.
#pragma once
#include "scan_tiles.cuh"

// What scan_delta_prepare leaves for token t lies where its results will, once in each 64 columns of `out`. These are
// the places in that row.
enum Prepared {
  kSolution = 0,    // [s]: the share in w[t] of v[s] - keyFactor[s] Sᵀ D(-1, s) k[s]
  kScores = kTile,  // [s]: q[t] · D(s, t) k[s], or 0 if s is later
  kKeyFactor = 2 * kTile,
  kQueryFactor,
  kPreparedWidth = 2 * kTile + 4,
};
