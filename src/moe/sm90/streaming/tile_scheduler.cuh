// A static tile scheduler: CTA n takes tiles n, n + CTAs, and so on. Each producer warp works that
// out for itself from the sort's table.
//
// Tiles go expert by expert, and within one by tokens first. Those that read the same weights then
// run at the same time, and HBM delivers each weight once.
#pragma once

#include "moe/sm90/streaming/routes.cuh"

namespace pagewarp::experts::streaming {

/// A whole warp makes each call.
template <class Shared>
class TileScheduler {
 public:
  PAGEWARP_DEVICE TileScheduler(const Params& params, Split split, const Shared& shared)
      : params_(params),
        split_(split),
        shared_(shared),
        entries_(one_warp_sorts(params) ? kWarpThreads : params.product.experts) {}

  /// Of all CTAs.
  PAGEWARP_DEVICE int tiles() const {
    return uniform(shared_.ends[entries_].tiles) * feature_tiles().value();
  }

  /// Calls `work(tile)` for each of the CTA's tiles.
  template <class Work>
  PAGEWARP_DEVICE void for_each(Work work) const {
    const int count = tiles();
    int entry = 0;
#pragma unroll 1
    for (int id = blockIdx.x; id < count; id += gridDim.x) {
      entry = seek(feature_tiles().quotient(id), entry);
      const Ends begin = gpu::from_lane(shared_.ends[entry], 0);
      const Ends end = gpu::from_lane(shared_.ends[entry + 1], 0);
      const unsigned own_tiles = end.tiles - begin.tiles;
      const unsigned own = id - begin.tiles * feature_tiles().value();
      const int feature_tile = own_tiles == 1 ? own : own / own_tiles;
      const int first_place =
          begin.places + (own - feature_tile * own_tiles) * split_.tile_tokens();
      work(Tile{.expert = expert_of(entry),
                .first_feature = feature_tile * split_.tile_features(),
                .first_place = first_place,
                .tokens = lesser(end.places - first_place, split_.tile_tokens())});
    }
  }

 private:
  PAGEWARP_DEVICE const Divisor& feature_tiles() const {
    return params_.feature_tiles[split_.bits];
  }

  /// The entry that has a tile of tokens, from `first` on. The lanes look at 32 at once.
  PAGEWARP_DEVICE int seek(int token_tile, int first) const {
    for (;; first += kWarpThreads) {
      const Ends ends = shared_.ends[lesser(first + lane_index() + 1, entries_)];
      const unsigned past = __ballot_sync(kWholeWarp, ends.tiles > token_tile);
      if (past != 0) return first + __ffs(past) - 1;
    }
  }

  PAGEWARP_DEVICE int expert_of(int entry) const {
    return one_warp_sorts(params_) ? uniform(shared_.expert_at[entry]) : entry;
  }

  const Params& params_;
  const Split split_;
  const Shared& shared_;
  const int entries_;
};

}  // namespace pagewarp::experts::streaming
