// What the prefill kernel is given: its compile-time config, its parameters and its shared memory.
#pragma once

#include <cstdint>

#include "attention/logits.hpp"
#include "attention/prefill/choice.hpp"
#include "attention/prefill/shapes.hpp"
#include "pagewarp/device/fragment.cuh"
#include "pagewarp/device/paged_tensor_map.cuh"
#include "pagewarp/device/pipeline.cuh"
#include "pagewarp/device/tile.cuh"
#include "plan/device_plan.hpp"

namespace pagewarp::gpu::prefill {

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
  Problem problem;
  LogitMap logits;
  Tiling tiling;
  DevicePlan plan;
};

/// Between the scheduler and every other warp.
struct WorkQueue {
  /// Enough that the ring never holds the loaders back, even when each item is a single block.
  static constexpr int kStages = 8;

  WorkItem items[kStages];
  Pipeline<kStages> pipeline;
  Barrier wanted;       ///< In the team's first CTA: every key loader nears the end of its item.
  Barrier ticket_sent;  ///< In its second CTA: `ticket` has come.
  int64_t ticket;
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

}  // namespace pagewarp::gpu::prefill
