// A loader warp: streams one half of each tile's weights, and its share of the tokens.
#pragma once

#include <cstdint>
#include <type_traits>

#include "moe/sm90/tiled/token_sources.cuh"
#include "moe/sm90/weight_map.cuh"

namespace pagewarp::experts::tiled {

/// Whether the loaders use cp.async, so that the forwarder has work.
template <class Config>
PAGEWARP_DEVICE bool uses_cp_async(const Params& params) {
  return Config::kIsScaled || params.gathers();
}

/// FP8's scales of a loader's half of the weights, and of half of the tokens.
template <class Config>
class ScaleLoader {
  static constexpr int kCopies = Config::kTileTokens / (kLoaders * kWarpThreads);

 public:
  PAGEWARP_DEVICE ScaleLoader(const Params& params, const Tile& tile, const int* rows, int loader)
      : params_(params), loader_(loader) {
    const Matrices& weights = params.product.weights;
    const int feature = tile.first_feature + lane_index() % 2 * (Config::kTileFeatures - 1);
    of_weights_ =
        weights.scales_of(tile.expert, weights.row(loader, lesser(feature, weights.half_rows - 1)));
    PAGEWARP_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      const int place = lesser(tile.places.begin + token(i), tile.places.end - 1);
      rows_[i] = params.gathers() ? rows[token(i)] : place;
    }
  }

  PAGEWARP_DEVICE void copy(BlockScales<Config::kTileTokens>& scales, int block) const {
    const Activations& in = params_.product.in;
    PAGEWARP_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      ptx::cp_async_4(ptx::shared_address(&scales.of_token[token(i)]),
                      in.scales + uint64_t{rows_[i]} * in.row_scales + block, /*zeros=*/false);
    }
    if (lane_index() < 2) {
      ptx::cp_async_4(ptx::shared_address(&scales.of_weights[loader_][lane_index()]),
                      of_weights_ + block, /*zeros=*/false);
    }
  }

 private:
  PAGEWARP_DEVICE int token(int copy) const {
    return (copy * kLoaders + loader_) * kWarpThreads + lane_index();
  }

  const Params& params_;
  const int loader_;
  const float* of_weights_;
  uint32_t rows_[kCopies];
};

struct NoScales {
  PAGEWARP_DEVICE NoScales(const Params& /*params*/, const Tile& /*tile*/, const int* /*rows*/,
                           int /*loader*/) {}
  PAGEWARP_DEVICE void copy(BlockScales<1>& /*scales*/, int /*block*/) const {}
};

template <class Config>
class Loader {
 public:
  PAGEWARP_DEVICE Loader(const Params& params, SharedMemory<Config>& shared, int index)
      : params_(params), shared_(shared), index_(index), writer_(shared.pipeline) {}

  PAGEWARP_DEVICE void run() {
    shared_.queue.for_each([&](const Tile& tile) {
      if constexpr (Config::kSumsPlaces) {
        load<DepthGather<Config>>(tile);
      } else {
        params_.gathers() ? load<RowGather<Config>>(tile) : load<TokenBoxes<Config>>(tile);
      }
    });
    ptx::cp_async_wait_all();  // The arrivals are this warp's own.
  }

 private:
  template <class Tokens>
  PAGEWARP_DEVICE void load(const Tile& tile) {
    // Fetching a work id and finding its tile take less time than multiplying this many.
    constexpr int kLookaheadBlocks = 12;
    const int blocks = uniform(tile.blocks);
    // Up to here, a depth gather reads the rows that the next tile's will replace.
    const int blocks_on_rows = Config::kSumsPlaces ? lesser(Config::kStages, blocks) : 0;
    const int request_block = greater(blocks - kLookaheadBlocks, blocks_on_rows);
    const Tokens tokens(params_, shared_, tile, index_);
    const std::conditional_t<Config::kIsScaled, ScaleLoader<Config>, NoScales> scales(
        params_, tile, shared_.rows, index_);
    const Origin origin{.expert = uniform(tile.expert),
                        .feature = uniform(tile.first_feature),
                        .places = gpu::from_lane(tile.places, 0),
                        .policy = uniform(tile.streams_weights) ? ptx::L2Policy::evict_first()
                                                                : ptx::L2Policy::normal()};
#pragma unroll 1
    for (int block = 0;; ++block) {
      if (block == request_block) {
        shared_.queue.mailbox.request_next();
      }
      if (block == blocks) break;
      const auto [stage, full] = writer_.acquire();
      if (ptx::elect_one()) copy_weights(origin, block, stage, full);
      __syncwarp();
      tokens.copy(stage, block, full, sizeof(typename Config::WeightStage));
      __syncwarp();
      scales.copy(shared_.scales[stage], block);
      if (uses_cp_async<Config>(params_)) shared_.landed[stage].arrive_after_copies();
    }
  }

  /// What places a tile's weights.
  struct Origin {
    int expert;
    int feature;
    Range places;
    ptx::L2Policy policy;
  };

  PAGEWARP_DEVICE void copy_weights(const Origin& origin, int block, int stage,
                                    Barrier& full) const {
    const auto copy = [&]<int kRank>(const CUtensorMap& map, const int32_t (&at)[kRank]) {
      ptx::tma_load(ptx::shared_address(&shared_.weights[stage][index_]), &map, at,
                    ptx::shared_address(&full), origin.policy);
    };
    const int depth = block * Config::kDepth;
    if constexpr (Config::kSumsPlaces) {
      const Range places{origin.places.begin + depth, origin.places.end};
      copy(params_.halves_map, RaggedBox(places, origin.feature, index_).at);
    } else if constexpr (Config::kPass == Pass::input_gradient) {
      copy(params_.weight_map, {origin.feature, depth, index_, origin.expert});
    } else if constexpr (Config::kFeed == Feed::widened) {
      copy(params_.weight_map, {block * ChunkLayout<Config::kFormat, 1>::kPanelWidth,
                                origin.feature / kChunkRows, index_, origin.expert});
    } else {
      copy(params_.weight_map, {depth, origin.feature, index_, origin.expert});
    }
  }

  const Params& params_;
  SharedMemory<Config>& shared_;
  const int index_;  ///< And its half.
  PipelineWriter<Config::kStages> writer_;
};

}  // namespace pagewarp::experts::tiled
