// The general kernel's compile-time config, its shared memory and its consumers' own barriers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/sm90/common/params.cuh"
#include "attention/sm90/common/softmax.cuh"
#include "attention/sm90/general/row_stage.cuh"
#include "attention/sm90/general/shapes.hpp"
#include "attention/sm90/producer/work_queue.cuh"
#include "pagewarp/device/fragment.cuh"
#include "pagewarp/device/pipeline.cuh"
#include "pagewarp/device/tile.cuh"
#include "runtime/sm90/cta.cuh"
#include "runtime/sm90/named_barriers.cuh"

namespace pagewarp::gpu::fwd::general {

/// `Query` is as the score product reads it. For `Form::fp8`, float16 also serves bfloat16 calls.
template <class Query_, int kShapeIndex>
struct Config {
  static constexpr Shape kShape = kShapes[kShapeIndex];
  static constexpr bool kFp8Cache = kShape.has_fp8_cache();
  static constexpr bool kSplitsColumns = kShape.splits_columns();
  static constexpr bool kLatent = kShape.is_latent();
  static constexpr bool kFlex = kShape.is_flex();
  static constexpr bool kSharesGathers = kShape.can_share_gathers();
  static constexpr bool kPrefetchesGathers = false;
  static constexpr bool kReadsOddWidths = kShape.calls == Serves::flex && !kFp8Cache;

  using Query = Query_;
  using Stored = std::conditional_t<kFp8Cache, Fp8, Query>;
  /// Of the weights and the values when they are multiplied. e4m3 widens to float16 most cheaply,
  /// but MLA's values also meet the queries.
  using Weight = std::conditional_t<kShape.form == Form::fp8, __half, Query>;
  static constexpr bool kFitsQueries = kShape.form == Form::fp8 && std::is_same_v<Query, __half>;
  using Out = std::conditional_t<std::is_same_v<Query, Fp8>, __nv_bfloat16,
                                 std::conditional_t<kFitsQueries, Either16, Query>>;
  static constexpr Summing kSumming =
      std::is_same_v<Query, Fp8> ? Summing::float16 : Summing::float32;
  /// MLA's consumers read their own descales.
  static constexpr bool kScalesComeWithQueries = kShape.form == Form::fp8;
  static constexpr bool kWidensKeys = !std::is_same_v<Stored, Query>;
  /// Beside a widener, only FP8 queries fit in registers.
  static constexpr bool kQueryInRegisters =
      kShape.query_home == QueryHome::registers && !kWidensKeys;

  static constexpr int kConsumerWarps = kShape.consumers * kWarpgroupWarps;
  static constexpr int kWidenerWarps = kFp8Cache ? kWarpgroupWarps : 0;
  /// The widener is the helper. A fourth warpgroup leaves the producers fewer registers.
  static constexpr Roles kRoles{
      .consumers = kShape.consumers,
      .server_registers = kShape.consumers == 3 || kShape.form == Form::fp8 ? 32 : 40,
      .helper_registers = kFp8Cache ? (kLatent ? 40 : 48) : 0};
  static constexpr int kThreads = kRoles.threads();

  /// A block's keys, and its values, come as this many tiles side by side.
  static constexpr int kKeyParts = 1;
  static constexpr int kValueParts = kSplitsColumns ? kShape.consumers : 1;
  static constexpr int kValueColumns = kShape.value_dim / kValueParts;
  /// Of one wgmma with the values. ptxas fits each instruction into the registers that a thread
  /// starts with: 128 beside a widener. No instruction is wider than 256.
  static constexpr int kProductColumns = kValueColumns > 256
                                             ? 64
                                             : lesser(kValueColumns, kFp8Cache ? 128 : 256);

  /// A stage for each 64 rows.
  using QueryTile =
      SharedTile<Query, kFragmentRows, kShape.head_dim, kShape.tile_rows() / kFragmentRows>;
  using KeyTile = SharedTile<Stored, kShape.block_keys, kShape.head_dim, kShape.key_stages>;
  using ValueTile =
      SharedTile<Stored, kShape.block_keys, kValueColumns, kShape.value_stages * kValueParts>;

  using LatentQueryTile = SharedTile<Query, kFragmentRows, kValueColumns, kValueParts>;
  using OutTile = SharedTile<Out, kWarpRows, kShape.value_dim, kConsumerWarps>;

  static constexpr int kWidenedStages = 2;
  template <class T, int kColumns, int kParts>
  using WidenedTile = SharedTile<T, kShape.block_keys, kColumns, kWidenedStages * kParts>;
  using WidenedKeyTile = MemberIf<kWidensKeys, WidenedTile<Query, kShape.head_dim, kKeyParts>>;
  using WidenedValueTile = MemberIf<kFp8Cache, WidenedTile<Weight, kValueColumns, kValueParts>>;

  /// Whether the other tiles leave room for the output's, with 2 KiB for padding, barriers and the
  /// queue.
  static constexpr bool kStagesRows =
      !kSplitsColumns && sizeof(QueryTile) + sizeof(KeyTile) + sizeof(ValueTile) +
                                 sizeof(WidenedKeyTile) + sizeof(WidenedValueTile) +
                                 sizeof(OutTile) <=
                             225 * 1024;
};

/// What the consumer that scores passes to the other, where they split the columns.
template <int kKeys>
struct Handover {
  uint4 weights[kKeys / 16][kWarpgroupThreads];  ///< Each thread's registers, as they are.
  float factors[kFragmentRows];
  RowTotal totals[kFragmentRows];
  Pipeline<1> pipeline;
};

template <class Config>
struct SharedMemory {
  static constexpr Shape kShape = Config::kShape;

  typename Config::QueryTile queries;
  typename Config::KeyTile keys;
  typename Config::ValueTile values;
  // An absent tile before a present one wastes 1 KiB. [[no_unique_address]] would not, but nvcc and
  // the host's compiler lay it out differently, and the launch would ask for too little.
  MemberIf<Config::kLatent, typename Config::LatentQueryTile> latent_queries;
  MemberIf<Config::kStagesRows, typename Config::OutTile> out;
  typename Config::WidenedValueTile widened_values;
  typename Config::WidenedKeyTile widened_keys;
  MemberIf<Config::kSplitsColumns, Handover<kShape.block_keys>> handover;

  Pipeline<1> query_pipelines[Config::QueryTile::kStages];
  Pipeline<Config::KeyTile::kStages> key_pipeline;
  Pipeline<Config::ValueTile::kStages> value_pipeline;
  MemberIf<Config::kFp8Cache, Pipeline<Config::kWidenedStages>> widened_key_pipeline;
  MemberIf<Config::kFp8Cache, Pipeline<Config::kWidenedStages * Config::kValueParts>>
      widened_value_pipeline;
  MemberIf<Config::kScalesComeWithQueries, ItemScales[Config::QueryTile::kStages]> scales;
  WorkQueue queue;
};

/// Between a consumer's writes to a tile and its product. A kernel has up to three consumers.
PAGEWARP_DEVICE void sync_consumer(int index) {
  ptx::named_barrier_sync(NamedBarriers<3>::kOwnSync + index, kWarpgroupThreads);
}

}  // namespace pagewarp::gpu::fwd::general
