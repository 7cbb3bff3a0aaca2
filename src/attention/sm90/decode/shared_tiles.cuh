// Shared tiles (schedule/cascade.hpp) as work items. They go through the CTA's queue early in its
// stream-K range, and its key and value loaders take each for a sequence that is the node.
#pragma once

#include "attention/sm90/decode/cascade_merge.cuh"
#include "attention/sm90/producer/work_queue.cuh"

namespace pagewarp::gpu::fwd::decode {

/// This kernel has no tile queue. Like its items, these meet other tiles' reads in L2.
inline constexpr Source kSharedTile = Source::tile_queue;

/// Who has the rows of a shared tile. There is one beside each stage of the queue.
struct SharedRows {
  Member members[Cascade::kMaxTileMembers];
  int slot;

  /// Null for a row that is not in use.
  PAGEWARP_DEVICE const char* query(const CascadeParams& params, int kv_head, int row) const {
    const int own_row = params.cascade.member_rows.remainder(row);
    const Member member = member_of(params, row);
    return own_row < member.rows ? member.item(kv_head).query(params.problem, own_row) : nullptr;
  }

  /// `kNoState` for such a row.
  PAGEWARP_DEVICE int state(const CascadeParams& params, int kv_head, int row) const {
    const int own_row = params.cascade.member_rows.remainder(row);
    const Member member = member_of(params, row);
    return own_row < member.rows
               ? params.cascade.state_of(params.problem, member.item(kv_head), slot) + own_row
               : kNoState;
  }

 private:
  PAGEWARP_DEVICE Member member_of(const CascadeParams& params, int row) const {
    const int index = params.cascade.member_rows.quotient(row);
    return index < Cascade::kMaxTileMembers ? members[index] : Member{};
  }
};

/// In shared memory.
class SharedTiles {
 public:
  PAGEWARP_DEVICE const SharedRows& rows_of(const WorkQueue& queue, const QueuedItem& item) const {
    return rows_[&item - queue.items];
  }

  /// The tile scheduler calls it, with a lane to a member. A tile none of whose members follows the
  /// tree has no item.
  PAGEWARP_DEVICE void publish(const CascadeParams& params, const SharedWork& work,
                               int split_blocks, WorkQueue& queue,
                               PipelineWriter<WorkQueue::kStages>& writer) {
    const Problem& problem = params.problem;
    const Cascade& cascade = params.cascade;
    const int member = lesser(work.members.begin + lane_index(), work.members.end - 1);
    const int entry = clamped(cascade.tree->members[member], 0, problem.batch - 1);
    const Sequence sequence = read_entry(problem, entry);
    Member own = Member::of(params, sequence, split_blocks);
    if (lane_index() >= work.members.size()) own.rows = 0;
    const unsigned following = __ballot_sync(kWholeWarp, own.rows > 0);
    if (following == 0) return;

    const auto [stage, full] = writer.acquire();
    rows_[stage].members[lane_index()] = own;
    if (lane_index() == __ffs(following) - 1) {
      const int earlier = cascade.slots_taken(problem, entry, work.node.depth, split_blocks);
      rows_[stage].slot = lesser(earlier + work.split, cascade.slots - 1);
      queue.items[stage] = {cascade.item_for(problem, work, sequence), kSharedTile};
    }
    full.arrive_as_warp();
  }

 private:
  SharedRows rows_[WorkQueue::kStages];
};

}  // namespace pagewarp::gpu::fwd::decode
