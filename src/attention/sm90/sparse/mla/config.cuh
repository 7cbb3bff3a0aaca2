// The sparse MLA kernel's parameters, its division of registers, and its shared memory.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "attention/sm90/common/logits.hpp"
#include "attention/sm90/common/row_state.cuh"
#include "attention/sm90/sparse/launch.hpp"
#include "pagewarp/device/fragment.cuh"
#include "pagewarp/device/pipeline.cuh"
#include "pagewarp/device/tile.cuh"

namespace pagewarp::gpu::fwd::sparse::mla {

using Element = __nv_bfloat16;

struct Params {
  Problem problem;
  SlotLists sources[2];  ///< With unions, their lists stand in for the tokens'.
  ListUnions unions;
  ListSchedule schedule;
  LogitMap logits;
  States states;
  bool has_margin;
  bool reads_keys_once;
};

/// Who shares one reading of a list.
enum class Sharing {
  none,
  tokens,  ///< Several in a tile, through the union of their lists.
  cluster  ///< Two CTAs with 64 heads each, which each dequantise half of the records.
};

/// Three warpgroups: the loaders, the scorer and the follower.
inline constexpr int kThreads = 3 * kWarpgroupThreads;

/// Of the output. The scorer also holds the queries, so it keeps only a quarter.
inline constexpr int kScorerColumns = 128;
inline constexpr int kFollowerColumns = kLatentDim - kScorerColumns;

/// The queries' last columns stay in shared memory, which has room for no more of them.
inline constexpr int kStoredQueryColumns = 64;

/// For keys that are `kWidth_` wide: their value, and perhaps rotary columns after it.
template <int kWidth_, Sharing kSharing>
struct Config {
  static constexpr int kWidth = kWidth_;
  static constexpr bool kUnion = kSharing == Sharing::tokens;
  static constexpr int kClusterSize = kSharing == Sharing::cluster ? 2 : 1;
  static constexpr bool kRotary = kWidth > kLatentDim;
  static constexpr int kHeldQueryColumns = kWidth - kStoredQueryColumns;

  // ptxas puts the operands of a wgmma at R24 and above. So each consumer takes 32 registers more
  // than those, and the loaders get what is left.
  static constexpr int kScorerRegisters =
      32 + kHeldQueryColumns / 4 + (kBlockKeys + kScorerColumns) / 2;
  static constexpr int kFollowerRegisters = 32 + kFollowerColumns / 2;
  static constexpr int kLoaderRegisters = 504 - kScorerRegisters - kFollowerRegisters;
};

/// A stage holds a tile's queries or a block of keys, which have the same shape. A block's rotary
/// columns are dead once it is scored, so its weights take their place.
inline constexpr int kStages = 3;
using Ring = SharedTile<Element, kBlockKeys, kLatentDim + kRotaryDim, kStages>;
using Stage = Ring::View;
static_assert(kTileRows == kBlockKeys && kBlockKeys == kRotaryDim);

template <int kCount>
PAGEWARP_DEVICE auto columns(Stage stage, int first) {
  return transposed(transposed(stage).rows<kCount>(first));
}

PAGEWARP_DEVICE auto weights_of(Stage stage) { return columns<kBlockKeys>(stage, kLatentDim); }

inline constexpr int kWarpKeys = kBlockKeys / kWarpgroupWarps;  ///< For each loader warp.

struct alignas(8) Destination {
  int tile;
  int result_state;
};

/// What the loaders say of a stage.
struct Label {
  BlockMasks masks;                  ///< Of a union.
  uint16_t hidden[kWarpgroupWarps];  ///< A bit for each key that is absent.
  Destination destination;
  int blocks;   ///< With the queries: those that follow. 0 ends the CTA's work.
  int is_wild;  ///< The scorer's, in a union: some score is not finite.
};

struct SharedMemory {
  Ring ring;
  SharedTile<Element, kTileRows, kStoredQueryColumns> stored_queries;
  Label labels[kStages];
  Destination loading[kWarpgroupWarps];  ///< A loader warp has no registers to keep it in.
  /// The scorer's for the follower. With keys they rescale its sums, and with queries they
  /// normalise those of the tile before.
  float factors[kStages][kTileRows];
  Pipeline<kStages> pipeline;
  Barrier passed_on[kStages];  ///< From the scorer to the follower.
};

/// The CTA's rows of one of the schedule's tiles.
template <class Config>
PAGEWARP_DEVICE WorkItem own_rows(const Params& params, int tile, int result_state = kNoState) {
  const int first = Config::kClusterSize > 1 ? cluster_rank() * kTileRows : 0;
  WorkItem item =
      params.schedule.item(tile, result_state == kNoState ? kNoState : result_state + first);
  item.first_row += first;
  return item;
}

template <class Config>
PAGEWARP_DEVICE void release(SharedMemory& shared, int stage) {
  Barrier& empty = shared.pipeline.empty[stage];
  if (Config::kClusterSize == 1) return empty.arrive_as_warp();
  const int lane = fresh_lane_index();  // `Barrier` would keep the address in a register.
  __syncwarp();
  ptx::mbarrier_arrive_in_cluster_if(lane < Config::kClusterSize,
                                     ptx::map_to_rank(ptx::shared_address(&empty), lane));
}

}  // namespace pagewarp::gpu::fwd::sparse::mla
