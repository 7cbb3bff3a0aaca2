// The tile scheduler of both forward kernels. One warp decides what the CTA does next, so that the
// others never wait for that. It makes work items first from the CTA's stream-K range
// (schedule/stream_k.hpp), and then as a dynamic tile scheduler from the work ids that it fetches
// (schedule/tile_queue.hpp).
#pragma once

#include <cstdint>

#include "attention/schedule/stream_k.hpp"
#include "attention/schedule/tile_queue.hpp"
#include "attention/sm90/common/params.cuh"
#include "attention/sm90/common/split_merge_last_cta.cuh"
#include "attention/sm90/planner/queue_sort.cuh"
#include "attention/sm90/producer/block_lists.cuh"
#include "attention/sm90/producer/work_queue.cuh"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gpu::fwd {

/// `Batch` is a `Problem`, or `OwnKeys`.
template <class Batch, class Blocks = BlockRanges>
class TileScheduler {
 public:
  PAGEWARP_DEVICE TileScheduler(const Batch& problem, const Schedule& schedule,
                                const DevicePlan& plan, WorkQueue& queue, Blocks blocks = {})
      : problem_(problem),
        schedule_(schedule),
        plan_(plan),
        queue_(queue),
        blocks_(blocks),
        writer_(queue.pipeline),
        fetcher_(queue.mailbox) {}

  PAGEWARP_DEVICE void run(Merger merger) {
    const Route route = schedule_.route;
    if (route == Route::tile_queue) {
      ptx::wait_for_earlier_grids();
    } else {
      publish_first_item();
      walk_range();
    }
    if (merger == Merger::last_cta) {
      prepare_arrivals(plan_, queue_.range.edges);
    } else if (cluster_rank() == 0) {
      // The merge kernel gets what the range has left open, if anything.
      copy_as_warp(plan_.merges[cluster_index()], queue_.range.edges.leaving.merge);
    }
    if (route != Route::stream_k) walk_tile_queue(queue_.range.stream_k_clusters);
    close();
  }

  /// For a kernel that knows neither the tile queue nor the merge kernel. `early(writer)` may queue
  /// other items, after any that the range finder has made.
  template <class Early>
  PAGEWARP_DEVICE void run_stream_k(Early early) {
    publish_first_item();
    early(writer_);
    walk_range();
    close();
    prepare_arrivals(plan_, queue_.range.edges);
  }

 private:
  PAGEWARP_DEVICE void close() {
    const auto [stage, full] = writer_.acquire();
    if (lane_index() == 0) queue_.items[stage] = {};
    full.arrive_as_warp();
  }

  PAGEWARP_DEVICE void publish_first_item() {
    if (queue_.range.has_first_item) publish(0, [](QueuedItem&) {});
  }

  PAGEWARP_DEVICE void walk_range() {
    StreamKIterator& iterator = queue_.range.iterator;
    while (!iterator.done()) {
      // The lanes look at 32 sequences at once, to pass quickly over those of the tile queue.
      const Sequence sequence = read_sequence(
          problem_, lesser(iterator.sequence() + lane_index(), sequence_count(problem_) - 1));
      const unsigned in_stream_k =
          __ballot_sync(kWholeWarp, StreamKLoad::of(problem_, schedule_, sequence).blocks > 0);
      if (in_stream_k == 0) {
        if (lane_index() == 0) iterator.skip(kWarpThreads);
        __syncwarp();
        continue;
      }
      publish(__ffs(in_stream_k) - 1, [&](QueuedItem& item) {
        iterator.skip(lane_index());
        // From here on the sequence is read back as needed: this warp has no registers to hold it.
        item.sequence = sequence;
        ptx::forget_memory();
        queue_.next_of_range(problem_, schedule_, item.sequence, iterator, item);
      });
    }
  }

  /// The clusters that have no stream-K range get the first work ids without a fetch.
  PAGEWARP_DEVICE void walk_tile_queue(int stream_k_clusters) {
    const int preassigned = schedule_.clusters - stream_k_clusters;
    if (cluster_index() >= stream_k_clusters &&
        !take_preassigned(cluster_index() - stream_k_clusters)) {
      return;
    }
    for (int entry = 0;;) {
      const int64_t work_id = preassigned + fetcher_.fetch_next(plan_.counters->queue.fetched,
                                                                schedule_.tiling.cluster_size);
      if (work_id >= plan_.counters->queue.count) return;
      entry = seek_entry(plan_.entries, sequence_count(problem_), entry, work_id);
      publish(0, [&](QueuedItem& item) { make_item(plan_.entries[entry], work_id, item); });
    }
  }

  PAGEWARP_DEVICE void make_item(const PlanEntry& entry, int64_t work_id, QueuedItem& item) const {
    item = {item_for_work_id(problem_, schedule_, entry, work_id, cluster_rank(),
                             plan_.counters->beside_stream_k),
            Source::tile_queue};
    ptx::forget_memory();
    narrow_to_split(problem_, schedule_, entry, work_id, cluster_rank(), item, plan_.merges);
  }

  /// Copies the tile that the planner made. False if there is no such work id.
  PAGEWARP_DEVICE bool take_preassigned(int work_id) {
    const auto [stage, full] = writer_.acquire();
    QueuedItem& item = queue_.items[stage];
    copy_as_warp<WorkItem>(
        item, plan_.first_round[work_id * schedule_.tiling.cluster_size + cluster_rank()]);
    item.source = Source::tile_queue;
    blocks_.narrow(item);
    full.arrive_as_warp();
    fetcher_.expect_request();
    return item.is_work();
  }

  /// Has one lane write the next item, in place.
  template <class Write>
  PAGEWARP_DEVICE void publish(int lane, Write write) {
    const auto [stage, full] = writer_.acquire();
    if (lane_index() == lane) write(queue_.items[stage]);
    blocks_.narrow(queue_.items[stage]);
    full.arrive_as_warp();
    fetcher_.expect_request();
  }

  const Batch& problem_;
  const Schedule& schedule_;
  const DevicePlan& plan_;
  WorkQueue& queue_;
  const Blocks blocks_;
  PipelineWriter<WorkQueue::kStages> writer_;
  TileFetcher fetcher_;
};

}  // namespace pagewarp::gpu::fwd
