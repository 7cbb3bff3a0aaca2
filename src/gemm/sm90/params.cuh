// What the grouped kernel is given: its compile-time config, its parameters and its shared memory.
#pragma once

#include <cstdint>

#include "gemm/sm90/choice.hpp"
#include "gemm/sm90/out_subtile.cuh"
#include "gemm/sm90/tiling.hpp"
#include "gemm/sm90/workspace.hpp"
#include "pagewarp/device/pipeline.cuh"
#include "pagewarp/device/tensor_map_manager.cuh"
#include "pagewarp/device/tile.cuh"
#include "runtime/sm90/item_queue.cuh"

namespace pagewarp::gemm {

template <class T, int kShapeIndex, Major kInputMajor, Major kWeightMajor>
struct Config {
  using Element = T;
  static constexpr Shape kShape = kShapes[kShapeIndex];
  static constexpr int kConsumerSlabs = kShape.consumer_slabs();
  static constexpr bool kPingPong = kShape.consumers == Consumers::ping_pong;
  static constexpr int kHeightStep = height_step(kInputMajor);

  using InputTile =
      SharedTile<T, kShape.tile_tokens, kShape.block_depth, kShape.stages, kInputMajor>;
  /// A stage's slabs are neighbours.
  using WeightTile =
      SharedTile<T, kSlabFeatures, kShape.block_depth, kShape.stages * kTileSlabs, kWeightMajor>;
};

struct Params {
  CUtensorMap models[kTileMaps];  ///< Types, swizzles and boxes. The scheduler sets the rest.
  Problem problem;
  Tiling tiling;
  int clusters;
  Groups groups;
  DeviceWorkspace* workspace;
  bool has_margin;
};

/// One of no height ends the queue. Its descriptors start at the origins of its tokens and depth
/// and at feature 0, and end where the tile's tokens and the group's depth and features do.
struct WorkItem : Tile {
  const CUtensorMap* maps;
  int features;
  Matrix out;  ///< From the same origin as its descriptor.
  const char* bias;
  bool opens_run;

  PAGEWARP_DEVICE bool is_work() const { return height > 0; }
  PAGEWARP_DEVICE int blocks(int block_depth) const {
    return ceil_div(depth.live.end, block_depth);
  }
};

struct WorkQueue : gpu::ItemQueue<WorkItem, kQueueStages> {
  TensorMaps<kTileMaps> staged_maps;
};

template <class Config>
struct SharedMemory {
  static constexpr Shape kShape = Config::kShape;

  typename Config::InputTile inputs;
  typename Config::WeightTile weights;
  OutSubtile subtiles[kConsumers][kShape.out_stages];
  Pipeline<kShape.stages> pipeline;
  /// A subtile is "full" when the consumer may write it, and "empty" when it has.
  Pipeline<kShape.out_stages> subtile_pipelines[kConsumers];
  WorkQueue queue;
};

}  // namespace pagewarp::gemm
