// What the forward kernel is given: its compile-time config, its parameters and its shared memory.
#pragma once

#include <cstdint>

#include "attention/forward/choice.hpp"
#include "attention/forward/shapes.hpp"
#include "attention/forward/work_queue.cuh"
#include "attention/logits.hpp"
#include "attention/row_state.cuh"
#include "pagewarp/device/fragment.cuh"
#include "pagewarp/device/paged_tensor_map.cuh"
#include "pagewarp/device/pipeline.cuh"
#include "pagewarp/device/tile.cuh"
#include "plan/device_plan.hpp"

namespace pagewarp::gpu::fwd {

template <class T, int kShapeIndex>
struct Config {
  using Element = T;
  static constexpr Shape kShape = kShapes[kShapeIndex];

  static constexpr int kConsumerWarps = kShape.consumers * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kShape.consumers) * kWarpgroupThreads;

  // The most that fit: a CTA has 168 registers a thread with two consumers, and 128 with three.
  static constexpr int kProducerRegisters = kShape.consumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kShape.consumers == 2 ? 232 : 160;

  /// A stage for each consumer.
  using QueryTile = SharedTile<T, kFragmentRows, kShape.head_dim, kShape.consumers>;
  using KeyTile = SharedTile<T, kShape.block_keys, kShape.head_dim, kShape.key_stages>;
  using ValueTile = SharedTile<T, kShape.block_keys, kShape.value_dim, kShape.value_stages>;
};

struct Params {
  PagedTensorMap key_map;  ///< The maps are set for the TMA path only.
  PagedTensorMap value_map;
  LoadPath path;
  Merger merger;
  bool has_margin;
  Problem problem;
  LogitMap logits;
  Schedule schedule;
  DevicePlan plan;
  States states;
};

template <class Config>
struct SharedMemory {
  typename Config::QueryTile queries;
  typename Config::KeyTile keys;
  typename Config::ValueTile values;
  Pipeline<1> query_pipelines[Config::kShape.consumers];
  Pipeline<Config::kShape.key_stages> key_pipeline;
  Pipeline<Config::kShape.value_stages> value_pipeline;
  WorkQueue queue;
};

}  // namespace pagewarp::gpu::fwd
