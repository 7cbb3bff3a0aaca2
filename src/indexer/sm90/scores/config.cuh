// The score kernel's parameters and shared memory. Keys take the 64 rows of each product, and the
// heads of one or more queries its columns, so a thread sums over heads in its own registers.
#pragma once

#include <cuda.h>
#include <cuda_fp8.h>

#include "indexer/sm90/launch.hpp"
#include "pagewarp/device/fragment.cuh"
#include "pagewarp/device/pipeline.cuh"
#include "pagewarp/device/tile.cuh"
#include "runtime/sm90/collectives.cuh"
#include "runtime/sm90/cta.cuh"

namespace pagewarp::gpu::index {

using Fp8 = __nv_fp8_e4m3;

struct ScoreParams {
  CUtensorMap key_map;
  Pass pass;
  int box_rows;
};

/// Each consumer takes half of every block's keys.
inline constexpr Roles kRoles{.consumers = kBlockKeys / kFragmentRows};
inline constexpr int kConsumerWarps = kRoles.consumers * kWarpgroupWarps;
inline constexpr int kKeyWarps = kWarpgroupWarps - 1;  ///< The other producer brings the queries.

/// A tile has the queries whose heads, padded to a power of two, fill wgmma's widest product.
inline constexpr int kTileColumns = 256;
/// The product for a decode step.
inline constexpr int kNarrowColumns = 64;

inline constexpr int kKeyStages = 2 * kKeyWarps;
inline constexpr int kQueryStages = 2;
using KeyTile = SharedTile<Fp8, kBlockKeys, indexer::kHeadDim, kKeyStages>;
using QueryTile = SharedTile<Fp8, kTileColumns, indexer::kHeadDim, kQueryStages>;

struct ScoreMemory {
  KeyTile keys;
  QueryTile queries;
  alignas(16) float scales[kKeyStages][kBlockKeys];
  float weights[kQueryStages][kTileColumns];
  int ends[indexer::kMaxPassRows];  ///< The blocks of all tiles that begin at or before a row.
  CtaSums<int> sums;
  Pipeline<kKeyStages> key_pipeline;
  Pipeline<kQueryStages> query_pipeline;
};

}  // namespace pagewarp::gpu::index
