// The decode kernel's compile-time config and its shared memory. Its parameters are the general
// kernel's.
#pragma once

#include <cstddef>
#include <type_traits>

#include "attention/sm90/common/params.cuh"
#include "attention/sm90/decode/shapes.hpp"
#include "attention/sm90/decode/softmax.cuh"
#include "attention/sm90/producer/work_queue.cuh"
#include "pagewarp/device/tile.cuh"
#include "runtime/sm90/cta.cuh"

namespace pagewarp::gpu::fwd::decode {

/// Half an SM, so that the next call's CTA can get ready beside this one. The producers need their
/// registers to merge.
inline constexpr Roles kRoles{.consumers = 1, .server_registers = 112, .ctas_per_sm = 2};
inline constexpr int kThreads = kRoles.threads();
/// What that leaves each of an SM's 228 KiB, of which CUDA takes 1 KiB a CTA.
inline constexpr size_t kSharedBytes = (228 / kRoles.ctas_per_sm - 1) * 1024;

/// Over an FP8 cache, one kernel takes queries of any type.
template <class Stored_, int kShapeIndex>
struct Config {
  static constexpr Shape kShape = kShapes[kShapeIndex];
  static constexpr bool kFp8Cache = kShape.cache == Cache::fp8;
  static constexpr bool kTallSharedTiles = kShape.has_tall_shared_tiles();

  using Stored = Stored_;
  /// Of all that is multiplied. e4m3 widens to float16 in one instruction.
  using Factor = std::conditional_t<kFp8Cache, __half, Stored>;
  using Out = std::conditional_t<kFp8Cache, Either16, Stored>;

  /// A block's keys, and its values, come as `kParts` tiles side by side.
  static constexpr int kPartColumns = lesser(kShape.width, 128);
  static constexpr int kParts = kShape.width / kPartColumns;
  static constexpr int kKeyParts = kParts;
  static constexpr int kValueParts = kParts;
  static constexpr bool kSharesGathers = false;
  static constexpr bool kReadsOddWidths = false;
  /// Two tiles of scattered rows in flight are too few for HBM, so L2 is asked for the next block.
  /// With more keys or columns to a block, the warp has no time for that.
  static constexpr bool kPrefetchesGathers = !kFp8Cache && kShape.width == 128;

  using CacheTile = SharedTile<Stored, kShape.block_keys, kPartColumns, 3>;
  /// Narrow heads have the shortest items, and the room to load several items' queries ahead.
  using QueryTile = SharedTile<Factor, kTileRows, kShape.width,
                               lesser(256 / kShape.width, 512 / kShape.block_keys)>;
  using WeightTile = SharedTile<Factor, kTileRows, kShape.block_keys>;
  using Queue = WorkQueue;
};

/// What comes with the queries of an item over an FP8 cache.
struct QueryScales {
  ItemScales item;
  float rows[kTileRows];  ///< What each row was divided by to fit float16.
};

template <class Config>
struct SharedMemory {
  typename Config::CacheTile keys;
  typename Config::CacheTile values;
  typename Config::QueryTile queries;
  typename Config::WeightTile weights;
  ColumnExchange exchange;
  MemberIf<Config::kFp8Cache, QueryScales[Config::QueryTile::kStages]> scales;

  Pipeline<Config::QueryTile::kStages> query_pipeline;
  Pipeline<Config::CacheTile::kStages> key_pipeline;
  Pipeline<Config::CacheTile::kStages> value_pipeline;
  typename Config::Queue queue;
};

}  // namespace pagewarp::gpu::fwd::decode
