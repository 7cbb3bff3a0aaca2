// A dynamic tile scheduler: one warp turns each of its cluster's work ids into a tile.
//
// A cluster is one CTA, or two that share a tile's tokens and take neighbouring features. Experts
// come in order. Each one's tokens are cut evenly, and walked in bands, so that clusters which run
// at the same time read each other's lines from L2.
#pragma once

#include "moe/sm90/tiled/config.cuh"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::experts::tiled {

template <class Config>
class TileScheduler {
  /// FP8's tiles are the shortest, and their clusters the widest.
  static constexpr unsigned kBandTiles = Config::kIsScaled ? 16 : 8;

 public:
  PAGEWARP_DEVICE TileScheduler(const Params& params, SharedMemory<Config>& shared)
      : params_(params),
        shared_(shared),
        feature_clusters_(ceil_div(params.product.weights.half_rows,
                                   params.cluster_size * Config::kTileFeatures)) {}

  PAGEWARP_DEVICE void run() {
    PipelineWriter writer(shared_.queue.pipeline);
    gpu::TileFetcher fetcher(shared_.queue.mailbox);
    fetcher.expect_request();
    for (int work_id = gpu::cluster_index();;) {
      const Found found = seek(work_id);
      const auto [stage, full] = writer.acquire();
      if (found.expert < 0) {
        shared_.queue.items[stage].height = 0;
        full.arrive_as_warp();
        return;
      }
      const Tile tile = describe(found);
      shared_.queue.items[stage] = tile;
      if (params_.gathers() && !tile.places.empty()) look_up_rows(tile);
      full.arrive_as_warp();
      work_id = params_.clusters +
                static_cast<int>(fetcher.fetch_next(*params_.places.counter, params_.cluster_size));
    }
  }

 private:
  struct Found {
    int expert;  ///< Negative past the last tile.
    Range places;
    unsigned index;  ///< Among the expert's work ids.
  };

  /// What an expert's tiles are cut from.
  PAGEWARP_DEVICE int extent(Range places) const {
    return Config::kSumsPlaces ? params_.product.weights.depth : places.size();
  }

  /// The lanes look at 32 experts at once. Work ids only rise, so the search never goes back.
  PAGEWARP_DEVICE Found seek(int work_id) {
    const int experts = params_.product.experts;
    for (; first_expert_ < experts; first_expert_ += kWarpThreads) {
      const int expert = first_expert_ + lane_index();
      const int* offsets = params_.places.offsets + lesser(expert, experts - 1);
      const Range places{offsets[0], offsets[1]};
      const int ids =
          expert < experts ? ceil_div(extent(places), Config::kTileTokens) * feature_clusters_ : 0;
      const int total = __reduce_add_sync(kWholeWarp, ids);
      if (work_id < first_work_id_ + total) {
        const unsigned index = work_id - first_work_id_ - gpu::warp_sums(ids).before;
        const int lane = __ffs(__ballot_sync(kWholeWarp, index < ids)) - 1;
        return gpu::from_lane(Found{expert, places, index}, lane);
      }
      first_work_id_ += total;
    }
    return {-1, {}, 0};
  }

  PAGEWARP_DEVICE Tile describe(const Found& found) const {
    Tile tile{};
    const int length = extent(found.places);
    const unsigned tiles = ceil_div(length, Config::kTileTokens);
    const unsigned bands = (tiles + kBandTiles - 1) / kBandTiles;
    const unsigned band = (tiles + bands - 1) / bands;
    const unsigned first_in_band = found.index / (band * feature_clusters_) * band;
    const unsigned width = lesser(band, tiles - first_in_band);
    const unsigned in_band = found.index - first_in_band * feature_clusters_;
    tile.expert = found.expert;
    tile.first_feature =
        (in_band / width * params_.cluster_size + cluster_rank()) * Config::kTileFeatures;
    tile.streams_weights = !Config::kSumsPlaces && tiles == 1;

    const unsigned steps = ceil_div(length, Config::kCutStep);
    const auto cut = [&](unsigned index) {
      return (index * (steps / tiles) + lesser(index, steps % tiles)) * Config::kCutStep;
    };
    const unsigned index = first_in_band + in_band % width;
    const Range own{static_cast<int>(cut(index)), lesser(cut(index + 1), length)};
    if constexpr (Config::kSumsPlaces) {
      tile.places = found.places;
      tile.first_column = own.begin;
      tile.height = cut(index + 1) - own.begin;
      tile.blocks = ceil_div(found.places.size(), Config::kDepth);
    } else {
      tile.places = {found.places.begin + own.begin, found.places.begin + own.end};
      tile.height = ceil_div(own.size(), kHeightStep) * kHeightStep;
      tile.blocks = ceil_div(params_.product.weights.depth, Config::kDepth);
    }
    return tile;
  }

  /// The last is repeated past the tile's places.
  PAGEWARP_DEVICE void look_up_rows(const Tile& tile) const {
    constexpr int kLoads = sizeof(shared_.rows) / sizeof(int) / kWarpThreads;
    int rows[kLoads];
    PAGEWARP_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int place = tile.places.begin + i * kWarpThreads + lane_index();
      rows[i] = params_.places.token_at[lesser(place, tile.places.end - 1)];
    }
    PAGEWARP_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      shared_.rows[i * kWarpThreads + lane_index()] = rows[i];
    }
  }

  const Params& params_;
  SharedMemory<Config>& shared_;
  const int feature_clusters_;
  int first_expert_ = 0;
  int first_work_id_ = 0;  ///< Of that expert.
};

}  // namespace pagewarp::experts::tiled
