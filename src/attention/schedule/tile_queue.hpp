// The tile queue: the order of a dynamic tile scheduler, for prefill. Tiles differ in cost by their
// sequence and their mask, so clusters fetch work ids from one counter as they come free, and a
// plan turns an id into a work item. The costly items come first (longest processing time first),
// so that the cheap ones level the finish:
//
//   sequences     by falling cost class, since their lengths may differ without bound
//     sections    of as many KV heads as stay in the cache together
//       tiles     last rows first, since under a causal mask they see the most keys
//         heads
//           splits (split-KV), if a tile alone is much more than a cluster's part of the batch
//
// The plan holds one entry for each sequence, however long it is. No result depends on the order.
#pragma once

#include <cstdint>

#include "attention/schedule/schedule.hpp"
#include "attention/schedule/work_item.hpp"

namespace pagewarp {

/// What beginning and finishing an item costs, in blocks (measured on an H100 at width 128).
inline constexpr int kItemCost = 2;
/// Two splits would only turn one round of tiles into two rounds of halves.
inline constexpr int kMinQueueSplits = 3;

struct PlanEntry {
  int64_t end_work_id;  ///< One past this sequence's last work id. It never falls along the plan.
  int splits;           ///< Of each tile.
  int first_split;      ///< Among all the batch's splits.
  Sequence sequence;
};

struct QueueCounters {
  unsigned long long fetched;  ///< So far, apart from any work ids that clusters start with.
  int64_t count;
};

/// A sequence's work in the queue, before any tile is split.
struct QueueLoad {
  int count;
  int mean_blocks;

  PAGEWARP_HOST_DEVICE static QueueLoad of(const Problem& problem, const Schedule& schedule,
                                           const Sequence& sequence) {
    if (schedule.uses_stream_k(problem, sequence)) return {0, 0};
    const int queries = sequence.queries.length;
    const Range middle = problem.mask.visible(queries / 2, queries, sequence.keys);
    const int keys = middle.end - greater(middle.begin, sequence.live_keys(problem).begin);
    return {schedule.cluster_tiles(problem, sequence) * problem.k.heads,
            schedule.block_keys.quotient_up(greater(keys, 1))};
  }

  PAGEWARP_HOST_DEVICE int64_t cost() const { return int64_t{count} * (mean_blocks + kItemCost); }
};

/// For tiles that are long beside the batch. They take no more of the splits than they do of
/// `batch_cost`, so all sequences together stay within the schedule's.
PAGEWARP_HOST_DEVICE int splits_by_cost(const Schedule& schedule, QueueLoad load,
                                        int64_t batch_cost) {
  const int64_t cost = load.mean_blocks + kItemCost;
  const int budget = schedule.queue_splits - schedule.last_round.work_ids;
  if (cost * budget < kMinQueueSplits * batch_cost) return 1;
  // One round of splits, unless rounding down would leave over a fifth of the clusters idle.
  const int64_t splits = cost * lesser(schedule.clusters, budget) / batch_cost;
  return static_cast<int>(splits < 4 ? cost * budget / batch_cost : splits);
}

/// The splits to cut each tile of batch entry `entry` into.
PAGEWARP_HOST_DEVICE int split_count(const Schedule& schedule, int entry, QueueLoad load,
                                     int64_t batch_cost) {
  const LastRound& last = schedule.last_round;
  const bool fills_last_round = entry >= last.first_entry && load.count <= last.tiles;
  const int wanted =
      greater(splits_by_cost(schedule, load, batch_cost), fills_last_round ? last.splits : 1);
  const int count = lesser(wanted, load.mean_blocks / schedule.tiling.shortest_split);
  return count < kMinQueueSplits ? 1 : count;
}

/// What sequences take of the plan. The plan is a counting sort by cost class: sum the claims of
/// each class, give each class a start, costliest first, and place each sequence at its class's
/// next.
struct Claim {
  static constexpr int kClasses = 32;

  int entries;
  int splits;  ///< Work ids that are splits.
  int64_t work_ids;

  PAGEWARP_HOST_DEVICE Claim operator+(const Claim& other) const {
    return {entries + other.entries, splits + other.splits, work_ids + other.work_ids};
  }
};

/// One sequence on its way into the plan.
struct Candidate {
  Sequence sequence;
  int cost_class;  ///< The bit width of an item's blocks.
  int splits;
  Claim claim;  ///< All zeros for a sequence with no work in the queue.

  PAGEWARP_HOST_DEVICE static Candidate of(const Problem& problem, const Schedule& schedule,
                                           const Sequence& sequence, int64_t batch_cost) {
    const QueueLoad load = QueueLoad::of(problem, schedule, sequence);
    if (load.count == 0) return {sequence, 0, 1, {0, 0, 0}};
    const int splits = split_count(schedule, sequence.entry, load, batch_cost);
    const int work_ids = load.count * splits;
    return {sequence,
            class_of(load.mean_blocks / splits),
            splits,
            {1, splits > 1 ? work_ids : 0, work_ids}};
  }

  PAGEWARP_HOST_DEVICE static int class_of(int cost) {
    int bits = 0;
    for (; cost > 0; cost /= 2) ++bits;
    return bits;
  }

  /// `before` is the sum of the claims that precede this one in the plan.
  PAGEWARP_HOST_DEVICE void place(const Claim& before, PlanEntry* plan) const {
    if (claim.entries == 0) return;
    plan[before.entries] = {before.work_ids + claim.work_ids, splits, before.splits, sequence};
  }
};

/// The unsplit tile of the cluster's CTA `rank` for `work_id`. `entry` is the first whose
/// `end_work_id` is past it.
PAGEWARP_HOST_DEVICE WorkItem item_for_work_id(const Problem& problem, const Schedule& schedule,
                                               const PlanEntry& entry, int64_t work_id, int rank,
                                               bool beside_stream_k) {
  const Tiling& tiling = schedule.tiling;
  const Sequence& sequence = entry.sequence;
  const int cluster_tiles = schedule.cluster_tiles(problem, sequence);
  const int heads = problem.k.heads;
  const int live_keys = greater(sequence.live_keys(problem).size(), 1);
  // Stream-K's keys pass through the same cache, and leave little of it.
  const int cached_keys = beside_stream_k ? tiling.cached_keys / 4 : tiling.cached_keys;
  const int section_heads = clamped(cached_keys / live_keys, 1, heads);

  // Counting back from the end puts the one narrow section first and a full one last, where the
  // finish needs many tiles to choose from.
  const auto from_end = static_cast<int>(entry.end_work_id - 1 - work_id);
  const int tile = entry.splits == 1 ? from_end : from_end / entry.splits;
  const int first_head = tile / (section_heads * cluster_tiles) * section_heads;
  const int width = lesser(section_heads, heads - first_head);
  const int in_section = tile - first_head * cluster_tiles;
  return make_work_item(problem, schedule, sequence, first_head + in_section % width,
                        in_section / width * tiling.cluster_rows(), rank);
}

/// Narrows what `item_for_work_id` gave to the id's own split, if its sequence's tiles are split.
/// Each split also writes one of the schedule's `merges`, which finishes a part of the tile's rows.
template <class Merges>
PAGEWARP_HOST_DEVICE void narrow_to_split(const Problem& problem, const Schedule& schedule,
                                          const PlanEntry& entry, int64_t work_id, int rank,
                                          WorkItem& item, Merges&& merges) {
  const Tiling& tiling = schedule.tiling;
  const int splits = entry.splits;
  if (splits == 1) return;

  const auto from_end = static_cast<int>(entry.end_work_id - 1 - work_id);
  const int tile = from_end / splits;
  const int split = from_end - tile * splits;
  const int first_slot = (entry.first_split + tile * splits) * tiling.cluster_size + rank * splits;
  const int first_state = schedule.queue_states + first_slot * tiling.rows;
  Merge& merge = merges[schedule.clusters + first_slot + split];
  merge = {splits, first_state, tiling.rows, {}, item};
  const auto part_of = [&](int size) {
    return Range{size * split / splits, size * (split + 1) / splits};
  };
  merge.rows = part_of(item.reserved_tile(problem, tiling).size());

  const Range all = item.blocks;
  const Range part = part_of(all.size());
  item.blocks = part.empty() ? Range{all.end, all.end + 1}
                             : Range{all.begin + part.begin, all.begin + part.end};
  if (split > 0) item.prior_state = kNoState;
  item.result_state = first_state + split * tiling.rows;
}

}  // namespace pagewarp
