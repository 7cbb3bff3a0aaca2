// What the forward kernel is given: its compile-time config, its parameters and its shared memory.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>
#include <variant>

#include "attention/forward/choice.hpp"
#include "attention/forward/shapes.hpp"
#include "attention/forward/work_queue.cuh"
#include "attention/logits.hpp"
#include "attention/row_state.cuh"
#include "attention/softmax.cuh"
#include "pagewarp/device/fragment.cuh"
#include "pagewarp/device/paged_tensor_map.cuh"
#include "pagewarp/device/pipeline.cuh"
#include "pagewarp/device/tile.cuh"
#include "plan/device_plan.hpp"

namespace pagewarp::gpu::fwd {

using Fp8 = __nv_fp8_e4m3;

template <class Query_, int kShapeIndex>
struct Config {
  static constexpr Shape kShape = kShapes[kShapeIndex];
  static constexpr bool kFp8Cache = kShape.form == Form::fp8;
  static constexpr bool kSplitsColumns = kShape.splits_columns();

  using Query = Query_;
  using Stored = std::conditional_t<kFp8Cache, Fp8, Query>;
  /// Of the weights and the values when they are multiplied. e4m3 widens to float16 most cheaply.
  using Weight = std::conditional_t<kFp8Cache, __half, Query>;
  using Out = std::conditional_t<std::is_same_v<Query, Fp8>, __nv_bfloat16, Query>;
  static constexpr Summing kSumming =
      std::is_same_v<Query, Fp8> ? Summing::float16 : Summing::float32;
  static constexpr bool kWidensKeys = !std::is_same_v<Stored, Query>;

  static constexpr int kConsumerWarps = kShape.consumers * kWarpgroupWarps;
  static constexpr int kWidenerWarps = kFp8Cache ? kWarpgroupWarps : 0;
  static constexpr int kThreads =
      kWarpgroupThreads + (kConsumerWarps + kWidenerWarps) * kWarpThreads;

  // The most that fit: a CTA has 168 registers a thread with three warpgroups, and 128 with four.
  static constexpr int kProducerRegisters = kShape.consumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kShape.consumers == 3 ? 160 : kFp8Cache ? 216 : 232;

  /// A block's values come as this many tiles, side by side.
  static constexpr int kValueParts = kSplitsColumns ? kShape.consumers : 1;
  static constexpr int kValueColumns = kShape.value_dim / kValueParts;

  /// A stage for each 64 rows.
  using QueryTile =
      SharedTile<Query, kFragmentRows, kShape.head_dim, kShape.tile_rows() / kFragmentRows>;
  using KeyTile = SharedTile<Stored, kShape.block_keys, kShape.head_dim, kShape.key_stages>;
  using ValueTile =
      SharedTile<Stored, kShape.block_keys, kValueColumns, kShape.value_stages * kValueParts>;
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

/// A member that only some kernels have.
template <bool kPresent, class T>
using MemberIf = std::conditional_t<kPresent, T, std::monostate>;

/// The descales of one sequence and KV head, applied.
struct ItemScales {
  LogitMap logits;
  float values;
};

/// What the consumer that scores passes to the other, where they split the columns.
template <int kKeys>
struct Handover {
  uint4 weights[kKeys / 16][kWarpgroupThreads];  ///< Each thread's registers, as they are.
  float factors[kFragmentRows];
  RowTotal totals[kFragmentRows];
  RowTotal priors[kFragmentRows];
  Pipeline<1> pipeline;
};

template <class Config>
struct SharedMemory {
  static constexpr Shape kShape = Config::kShape;
  static constexpr int kWidenedStages = 2;
  template <class T, int kColumns>
  using WidenedTile = SharedTile<T, kShape.block_keys, kColumns, kWidenedStages>;
  using LatentQueryTile =
      SharedTile<typename Config::Query, kFragmentRows, Config::kValueColumns, Config::kValueParts>;

  typename Config::QueryTile queries;
  typename Config::KeyTile keys;
  typename Config::ValueTile values;
  [[no_unique_address]] MemberIf<kShape.form == Form::latent, LatentQueryTile> latent_queries;
  [[no_unique_address]] MemberIf<Config::kFp8Cache, WidenedTile<__half, kShape.value_dim>>
      widened_values;
  [[no_unique_address]] MemberIf<Config::kWidensKeys,
                                 WidenedTile<typename Config::Query, kShape.head_dim>> widened_keys;
  MemberIf<Config::kSplitsColumns, Handover<kShape.block_keys>> handover;

  Pipeline<1> query_pipelines[Config::QueryTile::kStages];
  Pipeline<Config::KeyTile::kStages> key_pipeline;
  Pipeline<Config::ValueTile::kStages> value_pipeline;
  MemberIf<Config::kFp8Cache, Pipeline<kWidenedStages>> widened_key_pipeline,
      widened_value_pipeline;
  MemberIf<Config::kFp8Cache, ItemScales[Config::QueryTile::kStages]>
      scales;  ///< With the queries.
  WorkQueue queue;
};

}  // namespace pagewarp::gpu::fwd
