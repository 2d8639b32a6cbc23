// The part of the gated delta rule's chunked form (ops.GatedDeltaRule, gated_delta_tile.cuh) that needs no state: the
// matrices N and P and the factors of each tile of a long chunk.
//
//   scratch: the convolved q and k; rates -> in: a Prepared for each token and value head
//
// The grid is (tiles, groups of value heads), and a warp takes one head. Tokens past a tile's end are zeros that do not
// decay.
//
// Shape: that of gated_delta.cuh; kWarps.
#include "gated_delta_tile.cuh"

template <class Shape>
struct GatedDeltaPrepare {
  using Op = GatedDelta<Shape>;
  static constexpr int kKeyDim = Shape::kKeyDim, kWarps = Shape::kWarps, kTokens = kTileTokens;

  static_assert(kKeyDim % 32 == 0, "mmaRows has K = 32");

  // 32 rows of 32 floats, or of a Prepared's. A vector of padding spreads a column over all banks.
  struct alignas(16) Matrix {
    float rows[kTokens][kTokens + 4];

    template <class T>
    DEVICE T& at(int row, int column) {
      return reinterpret_cast<T&>(rows[row][column]);
    }
  };

  // A warp's shared memory.
  struct Tile {
    Matrix n, p;                                                      // first KKᵀ and QKᵀ
    float decays[kTokens], overlaps[kTokens], querySquares[kTokens];  // g, βκ² and q·q

    // Finds the lower triangles of KKᵀ and QKᵀ.
    DEVICE void multiplyVectors(const Op& d, int head, int first, int tokens) {
      const int g = laneId() / 4, t = laneId() % 4;
      float keyKey[2][16] = {}, queryKey[2][16] = {}, queryQuery[2][8] = {};
#pragma unroll
      for (int channel = 0; channel < kKeyDim; channel += 32) {
        uint4 k[4], q[4];  // of each eight tokens
#pragma unroll
        for (int eight = 0; eight < 4; eight++) {
          const int row = 8 * eight + g;
          k[eight] = loadOnce(d.key(first + row, head) + channel + 8 * t, row < tokens);
          q[eight] = loadOnce(d.query(first + row, head) + channel + 8 * t, row < tokens);
        }
#pragma unroll
        for (int m = 0; m < 2; m++) {
#pragma unroll
          for (int j = 0; j < 2 * m + 2; j++) {
            mmaRows(&keyKey[m][4 * j], k[2 * m], k[2 * m + 1], k[j]);
            mmaRows(&queryKey[m][4 * j], q[2 * m], q[2 * m + 1], k[j]);
            if (j < 2) mmaRows(&queryQuery[m][4 * j], q[2 * m], q[2 * m + 1], q[2 * m + j]);
          }
        }
      }
#pragma unroll
      for (int eight = 0; eight < 4; eight++) {
        const int m = eight / 2, h = eight % 2, row = 8 * eight + g;
#pragma unroll
        for (int j = 0; j <= eight; j++) {
          n.template at<float2>(row, 8 * j + 2 * t) = {keyKey[m][4 * j + 2 * h], keyKey[m][4 * j + 2 * h + 1]};
          p.template at<float2>(row, 8 * j + 2 * t) = {queryKey[m][4 * j + 2 * h], queryKey[m][4 * j + 2 * h + 1]};
        }
        if (t == g / 2) querySquares[row] = g % 2 ? queryQuery[m][6 * h + 1] : queryQuery[m][6 * h];
      }
    }

    // From here on a lane has a token, and its row of each matrix.

    // Stores the token's factors, if it is inside the tile, and returns its ρ.
    DEVICE float findFactors(Update u, Prepared* to, bool inside) {
      const int i = laneId();
      const float ofKey = keyFactor(n.rows[i][i]), ofQuery = queryFactor<Shape>(querySquares[i]);
      const float next = __shfl_down_sync(kAllLanes, u.decay, 1);
      float upTo = u.decay, after = i + 1 < kTokens ? next : 1;
#pragma unroll
      for (int distance = 1; distance < kTokens; distance *= 2) {
        const float below = __shfl_up_sync(kAllLanes, upTo, distance);
        const float above = __shfl_down_sync(kAllLanes, after, distance);
        if (i >= distance) upTo *= below;
        if (i + distance < kTokens) after *= above;
      }
      const float overlap = u.rate * ofKey * ofKey, whole = __shfl_sync(kAllLanes, upTo, kTokens - 1);
      decays[i] = u.decay, overlaps[i] = overlap;
      if (inside) Vec8{{u.rate * ofKey, -overlap * upTo, ofQuery * upTo, after, whole}}.store(to->factors);
      return ofQuery;
    }

    // Gives the lane's row of (I + A)⁻¹, by substitution from the last column to the first.
    DEVICE void invert(float (&row)[kTokens]) {
#pragma unroll
      for (int j = 0; j < kTokens; j++) row[j] = j == laneId();
#pragma unroll
      for (int m = kTokens - 1; m > 0; m--) {
        const float weight = -row[m] * overlaps[m];
#pragma unroll
        for (int j = kTokens - 4; j >= 0; j -= 4) {
          if (j >= m) continue;
          const float4 x = n.template at<float4>(m, j);
          const float products[] = {x.x, x.y, x.z, x.w};
#pragma unroll
          for (int e = 3; e >= 0; e--) {
            if (j + e < m) row[j + e] = fmaf(weight, products[e], row[j + e]);
          }
        }
      }
    }

    static DEVICE void storeTerms(Matrix& to, const float (&row)[kTokens]) {
#pragma unroll
      for (int vec = 0; vec < 4; vec++) {
        const Terms<2> terms = Terms<2>::of(&row[8 * vec]);
        to.template at<uint4>(laneId(), 4 * vec) = terms.at[0];
        to.template at<uint4>(laneId(), 4 * vec + 16) = terms.at[1];
      }
    }

    DEVICE void findMatrices(float ofQuery) {
      float ofN[kTokens], ofP[kTokens];
      invert(ofN);
#pragma unroll
      for (int j = 0; j < kTokens; j += 4) {
        const float4 x = p.template at<float4>(laneId(), j);
        ofP[j] = x.x, ofP[j + 1] = x.y, ofP[j + 2] = x.z, ofP[j + 3] = x.w;
      }
      float decay = 1;  // Gᵢⱼ
#pragma unroll
      for (int j = kTokens - 1; j >= 0; j--) {
        ofN[j] = j < laneId() ? ofN[j] * decay : 0;
        ofP[j] = j <= laneId() ? ofP[j] * ofQuery * decay : 0;
        if (j <= laneId()) decay *= decays[j];
      }
      __syncwarp();
      storeTerms(n, ofN);
      storeTerms(p, ofP);
    }

    DEVICE void storeMatrices(const Op& d, int head, int first, int tokens) {
      const int vec = laneId() % 8;
#pragma unroll
      for (int i = 0; i < kTokens; i += 4) {
        const int row = i + laneId() / 8;
        if (row >= tokens) continue;
        Prepared* to = Prepared::of(d, first + row, head);
        to->n[vec] = n.template at<uint4>(row, 4 * vec), to->p[vec] = p.template at<uint4>(row, 4 * vec);
      }
    }
  };

  static DEVICE void run(const Op& d) {
    __shared__ Tile tiles[kWarps];
    const int head = blockIdx.y * kWarps + warpId();
    const auto [s, first, tokens] = d.template findTile<kTokens>(blockIdx.x);
    if (tokens <= 0 || head >= Shape::kValueHeads || !d.isLong(s, d.starts[s + 1] - d.starts[s])) return pdlWait();
    const Decay decay(d, head);
    pdlWait();

    Tile& tile = tiles[warpId()];
    const bool inside = laneId() < tokens;
    const float2 rates = d.ratesOf(first + min(laneId(), tokens - 1), head);
    tile.multiplyVectors(d, head, first, tokens);
    __syncwarp();
    const Update u = inside ? decay.update(rates, 0) : Update{1, 0};
    const float ofQuery = tile.findFactors(u, Prepared::of(d, first + laneId(), head), inside);
    __syncwarp();
    tile.findMatrices(ofQuery);
    __syncwarp();
    tile.storeMatrices(d, head, first, tokens);
  }
};

template <class Shape>
__global__ void __launch_bounds__(32 * Shape::kWarps, 12 / Shape::kWarps)
    gated_delta_prepare(const __grid_constant__ GatedDelta<Shape> d) {
  GatedDeltaPrepare<Shape>::run(d);
}
