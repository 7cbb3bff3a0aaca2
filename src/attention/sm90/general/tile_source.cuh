// Where a warpgroup's keys or values come from. Both sources have a `PipelineReader`'s calls, and
// a view of each stage.
#pragma once

#include <utility>

#include "attention/sm90/general/config.cuh"
#include "attention/sm90/producer/block_lists.cuh"
#include "attention/sm90/producer/loaded_tiles.cuh"

namespace pagewarp::gpu::fwd::general {

/// Tiles that this CTA's widener made.
template <class Tile>
class WidenedTiles : public PipelineReader<Tile::kStages> {
 public:
  PAGEWARP_DEVICE WidenedTiles(Tile& tile, Pipeline<Tile::kStages>& pipeline)
      : PipelineReader<Tile::kStages>(pipeline), tile_(tile) {}

  PAGEWARP_DEVICE auto operator[](int stage) const { return tile_[stage]; }
  PAGEWARP_DEVICE void skip() { PipelineReader<Tile::kStages>::skip(1); }

 private:
  Tile& tile_;
};

template <class Config>
PAGEWARP_DEVICE auto key_source(const Params& params, SharedMemory<Config>& shared) {
  if constexpr (Config::kWidensKeys) {
    return WidenedTiles(shared.widened_keys, shared.widened_key_pipeline);
  } else {
    return LoadedTiles(params, shared.keys, shared.key_pipeline);
  }
}

template <class Config>
PAGEWARP_DEVICE auto value_source(const Params& params, SharedMemory<Config>& shared) {
  if constexpr (Config::kFp8Cache) {
    return WidenedTiles(shared.widened_values, shared.widened_value_pipeline);
  } else {
    return LoadedTiles(params, shared.values, shared.value_pipeline);
  }
}

template <class Config>
PAGEWARP_DEVICE auto blocks_of_items(const Params& params, const SharedMemory<Config>& shared) {
  if constexpr (Config::kFlex) {
    return ListedBlocks<Config::kShape.block_keys>(params, shared.queue);
  } else {
    return BlockRanges{};
  }
}

template <class Config>
using KeySource =
    decltype(key_source(std::declval<Params>(), std::declval<SharedMemory<Config>&>()));

template <class Config>
using ValueSource =
    decltype(value_source(std::declval<Params>(), std::declval<SharedMemory<Config>&>()));

}  // namespace pagewarp::gpu::fwd::general
