// Stream-K's part in cascade attention. A sequence that follows a shared prefix leaves the states
// of its own keys, and the CTA that finishes them counts them in once its range is done.
#pragma once

#include <cstdint>

#include "attention/sm90/decode/cascade_merge.cuh"

namespace pagewarp::gpu::fwd::decode {

/// In shared memory. Tiles are numbered in stream-K's order, with a head group counted once.
class OwnParts {
 public:
  PAGEWARP_DEVICE void init() {
    split_blocks_ = 0;
    whole_tiles_ = {INT32_MAX, 0};
  }

  /// Where an item's result goes. Every thread of the consumer calls it.
  PAGEWARP_DEVICE int result_state(const CascadeParams& params, const WorkItem& item) {
    if (!OwnKeys::follow_prefix(params.cascade, item) || item.result_state != kNoState) [[likely]] {
      return item.result_state;
    }
    // All write the same. Under a branch, ptxas would take the consumer's loops for divergent.
    const int tile = tile_of(params, item);
    whole_tiles_ = {lesser(whole_tiles_.begin, tile), tile + 1};
    return params.cascade.state_of(params.problem, item, 0);
  }

  /// The tile scheduler calls it first, if anything is shared.
  PAGEWARP_DEVICE int choose_splits(const CascadeParams& params) {
    return split_blocks_ = choose_split_blocks(params);
  }

  /// The tile scheduler calls it once all the range's items are queued.
  PAGEWARP_DEVICE void redirect(const CascadeParams& params, RangeEdges& edges) const {
    if (split_blocks_ == 0) return;
    WorkItem& split = crossing_at(edges, lane_index()).merge.item;
    if (lane_index() < kRangeEdges && OwnKeys::follow_prefix(params.cascade, split)) {
      split.result_state = params.cascade.state_of(params.problem, split, 0);
    }
    __syncwarp();
  }

  /// Every merger calls it after `merge_if_last`, which leaves `ranges` only to the tiles that it
  /// merged.
  template <class Config>
  PAGEWARP_DEVICE void finish(const CascadeParams& params, RangeEdges& edges,
                              CompleteMembers& complete, Mergers mergers) const {
    if (split_blocks_ == 0) [[likely]]
      return;
#pragma unroll 1
    for (int first = -kRangeEdges; first < greater(whole_tiles_.size(), 0); first += kWarpThreads) {
      merge_complete<Config>(params, complete, mergers, [&] {
        const int index = first + lane_index();
        const Crossing& crossing = crossing_at(edges, index + kRangeEdges);
        if (index < 0 ? crossing.ranges == 0 : index >= whole_tiles_.size()) return MemberOfHead{};
        return member_at(
            params, index < 0 ? tile_of(params, crossing.merge.item) : whole_tiles_.begin + index);
      });
    }
  }

 private:
  PAGEWARP_DEVICE static int tile_of(const Params& params, const WorkItem& item) {
    return params.schedule.in_head_groups(item.sequence.entry * params.problem.k.heads +
                                          item.kv_head);
  }

  PAGEWARP_DEVICE MemberOfHead member_at(const CascadeParams& params, int tile) const {
    const int head_group = params.schedule.tiling.head_group;
    const int place = tile * head_group + blockIdx.x % head_group;
    const int heads = params.problem.k.heads;
    return {Member::of(params, read_entry(params.problem, place / heads), split_blocks_),
            place % heads};
  }

  int split_blocks_;   ///< 0 if nothing is shared.
  Range whole_tiles_;  ///< From the first that follows a prefix to the last.
};

}  // namespace pagewarp::gpu::fwd::decode
