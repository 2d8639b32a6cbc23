// The tile scheduler of gemm_wgmma.cuh. A block's first tile follows from its number, and it claims each further one
// from a counter when it has requested all weights of the last. So a block that drew a short tile, such as an expert's
// last, takes more, and the tiles under way are always neighbours, which share their operands in the L2 cache.
//
// The two blocks of a cluster act as one: they take tiles that lie above each other, of which the lower may have no
// rows.
#pragma once
#include "cluster.cuh"
#include "gemm.cuh"

// It lies in shared memory, where one thread posts the claims for all warps to read.
template <class Shape, int kTileOutputs>
struct TileScheduler {
  static constexpr int kCluster = Shape::kCluster, kColumnTiles = ceilDiv(Shape::kN, kTileOutputs);
  // A dense layer's tiles go down bands of 16 row tiles. An expert's go along their rows.
  static constexpr int kBandHeight = Shape::kGrouped ? 1 : 16 / kCluster;
  static constexpr int kPosts = 16;

  static_assert(kPosts > Shape::kStages + 2, "the claims run ahead of their readers by a tile for each stage at most");
  static_assert(kCluster == 1 || !Shape::kGrouped, "the tiles of a cluster have the same weights");

  u64 posts[kPosts];  // [ the block's turn, from 1 | the tile's index ]

  DEVICE void init() {
    if (threadIdx.x < kPosts) posts[threadIdx.x] = 0;
  }

  // Visits the block's tiles, in the one thread that claims them. Each tile of the GEMM leads to one claim, and the
  // last takes the counter back to 0. All GEMMs share it, so the kernel before must have ended.
  template <class Visit>
  DEVICE void claimEach(const Gemm<Shape>& p, u32* counter, Visit visit) {
    forEach(p, visit, [&](int turn, int tiles) {
      if (blockIdx.x % kCluster == 0) {
        pdlWait();
        const u64 post = u64(turn) << 32 | (gridDim.x / kCluster + atomicInc(counter, tiles - 1));
        static_cast<volatile u64&>(posts[turn % kPosts]) = post;
        if (kCluster == 2) storeToTwin(posts[turn % kPosts], 1, post);
      }
      return await(turn);
    });
  }

  // Visits the same tiles in another thread, or in a whole warp.
  template <bool kWholeWarp = true, class Visit>
  DEVICE void followEach(const Gemm<Shape>& p, Visit visit) const {
    forEach(p, visit, [&](int turn, int) { return kWholeWarp ? __shfl_sync(kAllLanes, await(turn), 0) : await(turn); });
  }

 private:
  DEVICE int await(int turn) const {
    while (true) {
      const u64 post = static_cast<const volatile u64&>(posts[turn % kPosts]);
      if (int(post >> 32) == turn) return int(post);
    }
  }

  template <class Visit, class Next>
  static DEVICE void forEach(const Gemm<Shape>& p, Visit visit, Next next) {
    const int rowTiles = ceilDiv(p.rowTiles(), kCluster), tiles = rowTiles * kColumnTiles;
    for (int i = blockIdx.x / kCluster, turn = 1; i < tiles; i = next(turn++, tiles)) {
      const int top = i / (kBandHeight * kColumnTiles) * kBandHeight, within = i % (kBandHeight * kColumnTiles);
      const int height = kBandHeight == 1 ? 1 : min(kBandHeight, rowTiles - top);
      visit(p.tile((top + within % height) * kCluster + blockIdx.x % kCluster), within / height * kTileOutputs);
    }
  }
};
