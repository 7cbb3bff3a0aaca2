// What passes between the tile scheduler and every other warp, in shared memory.
#pragma once

#include <cstdint>

#include "attention/schedule/survey.hpp"
#include "attention/sm90/planner/device_plan.hpp"
#include "pagewarp/device/fragment.cuh"
#include "pagewarp/device/pipeline.cuh"
#include "runtime/sm90/collectives.cuh"
#include "runtime/sm90/item_queue.cuh"

namespace pagewarp::gpu::fwd {

/// One each for the queries, the keys and the values.
inline constexpr int kLoaderWarps = 3;

/// Where an item comes from. A work id is fetched after each, except in the middle of a range.
enum class Source { stream_k, end_of_range, tile_queue };

/// One with no blocks ends the queue.
struct QueuedItem : WorkItem {
  Source source;

  PAGEWARP_DEVICE bool is_work() const { return !blocks.empty(); }

  /// False for the item that ends the queue, too.
  PAGEWARP_DEVICE bool has_rows_for(const Problem& problem, int consumer) const {
    return reserved_rows(problem) > consumer * kFragmentRows;
  }
};

/// The CTA's stream-K range. It lives here because the scheduler has no registers to keep it in.
struct RangeState {
  int stream_k_clusters;
  bool has_first_item;  ///< It is made already, and lies in the queue's first stage.
  StreamKIterator iterator;
  RangeEdges edges;
};

/// The key loaders request the next work id.
struct WorkQueue : ItemQueue<QueuedItem, kQueuedItems> {
  CtaSums<Survey> sums;
  RangeState range;

  PAGEWARP_DEVICE void next_of_range(const Problem& problem, const Schedule& schedule,
                                     const Sequence& sequence, StreamKIterator& iterator,
                                     QueuedItem& item) {
    iterator.next(problem, schedule, sequence, cluster_rank(), item, range.edges);
    item.source = iterator.done() ? Source::end_of_range : Source::stream_k;
  }
};

}  // namespace pagewarp::gpu::fwd
