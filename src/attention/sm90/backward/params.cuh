// What the backward kernel is given: its compile-time config, its parameters and its shared memory.
#pragma once

#include "attention/sm90/backward/launch.hpp"
#include "pagewarp/device/fragment.cuh"
#include "pagewarp/device/paged_tensor_map.cuh"
#include "pagewarp/device/tile.cuh"
#include "runtime/sm90/cta.cuh"
#include "runtime/sm90/item_queue.cuh"

namespace pagewarp::gpu::bwd {

inline constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
inline constexpr int kAdders = 2;

template <class T, int kShapeIndex>
struct Config {
  using Element = T;
  static constexpr Shape kShape = kShapes[kShapeIndex];
  static constexpr bool kFlex = kShape.calls == Serves::flex;
  static constexpr int kClusterSize = kShape.cluster_size();
  static constexpr int kCtaKeys = kBlockKeys / kClusterSize;
  static constexpr int kCtaSlabs = lesser(kShape.head_dim / kSlab, kConsumers);  ///< Of dQ.
  static constexpr int kQueries = kShape.tile_queries;
  static constexpr Roles kRoles{.consumers = kConsumers,
                                .server_registers = kShape.held_columns > 0 ? 24 : 40};

  using KeyTile = SharedTile<T, kCtaKeys, kShape.head_dim>;
  using ValueTile = SharedTile<T, kCtaKeys, kShape.value_dim>;
  /// In a cluster: the other CTA's keys, at the columns of this one's slabs of dQ.
  using PartnerTile = MemberIf<(kClusterSize > 1), SharedTile<T, kSlab, kCtaSlabs * kSlab>>;
  using QueryTile = SharedTile<T, kQueries, kShape.head_dim, kShape.query_stages>;
  using GradOutTile = SharedTile<T, kQueries, kShape.value_dim, kShape.query_stages>;
  /// Keys are contiguous, so that a line is whole swizzle spans for any number of queries.
  using LogitTile = SharedTile<T, kBlockKeys, kQueries, kShape.logit_stages, Major::column>;
};

struct Params : Call {
  PagedTensorMap key_map;
  PagedTensorMap value_map;
  PagedTensorMap query_map;
  PagedTensorMap grad_out_map;
};

/// Of the gradients that this launch makes.
template <class Config>
PAGEWARP_DEVICE int first_column(const Params& params) {
  return Config::kShape.head_dim > kPassColumns ? params.first_column : 0;
}

/// Zeros for the rows past a sequence's end.
template <int kQueries>
struct alignas(8) RowStatistics {
  float lse_log2[kQueries];
  float delta[kQueries];
};

using WorkQueue = ItemQueue<BackwardItem, 4>;

template <class Config>
struct SharedMemory {
  static constexpr Shape kShape = Config::kShape;

  typename Config::KeyTile keys;
  typename Config::ValueTile values;
  typename Config::QueryTile queries;
  typename Config::GradOutTile grad_outs;
  typename Config::LogitTile grad_logits;
  typename Config::PartnerTile partner_keys;
  alignas(128) float query_sums[kShape.sum_stages][Config::kCtaSlabs][Config::kQueries][kSlab];
  RowStatistics<Config::kQueries> statistics[kShape.query_stages];

  Pipeline<1> key_pipeline;                      ///< With the values.
  Pipeline<kShape.query_stages> query_pipeline;  ///< With `grad_outs`, `statistics` and `peaks`.
  Pipeline<kShape.logit_stages> logit_pipeline;
  Barrier weights_handed[kShape.logit_stages];  ///< In a cluster.
  Pipeline<kAdders> sum_pipeline;               ///< A stage for each adder, whatever the buffers.
  WorkQueue queue;
  alignas(8) float peaks[kShape.query_stages][Config::kQueries];  ///< Only if a row has one.
};

}  // namespace pagewarp::gpu::bwd
