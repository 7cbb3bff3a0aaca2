// The scheduler warp: makes the CTA's work items, first from its share of the line and then from
// the tickets that it draws, and queues them for the other warps.
#pragma once

#include <cstdint>

#include "attention/forward/last_share.cuh"
#include "attention/forward/params.cuh"
#include "attention/forward/survey.cuh"
#include "attention/forward/work_queue.cuh"
#include "plan/line.hpp"
#include "plan/ticket_sort.cuh"
#include "plan/tickets.hpp"
#include "runtime/collectives.cuh"

namespace pagewarp::gpu::fwd {

class Scheduler {
 public:
  PAGEWARP_DEVICE Scheduler(const Params& params, WorkQueue& queue)
      : params_(params), queue_(queue), writer_(queue.pipeline), drawer_(queue.desk) {}

  PAGEWARP_DEVICE void run() {
    const Route route = params_.schedule.route;
    if (route != Route::tickets) stream_share();
    if (params_.merger == Merger::last_share) {
      prepare_arrivals(params_.plan, queue_.share.edges);
    } else if (cluster_rank() == 0) {
      store_merge();
    }
    if (route != Route::line) redeem_tickets(queue_.share.streamers);
    publish(0, [](QueuedItem& item) { item = {}; });
  }

 private:
  PAGEWARP_DEVICE void stream_share() {
    const Problem& problem = params_.problem;
    const Schedule& schedule = params_.schedule;
    LineCutter& cutter = queue_.share.cutter;
    if (queue_.share.has_first_item) publish(0, [](QueuedItem&) {});
    while (!cutter.done()) {
      // The lanes look at 32 sequences at once, to pass quickly over those that are not on the
      // line.
      const Sequence sequence = read_sequence(
          problem, lesser(cutter.sequence() + lane_index(), sequence_count(problem) - 1));
      const unsigned on_line =
          __ballot_sync(kWholeWarp, Stretch::of(problem, schedule, sequence).blocks > 0);
      if (on_line == 0) {
        if (lane_index() == 0) cutter.skip(kWarpThreads);
        __syncwarp();
        continue;
      }
      publish(__ffs(on_line) - 1, [&](QueuedItem& item) {
        cutter.skip(lane_index());
        // From here on the sequence is read back as needed: this warp has no registers to hold it.
        item.sequence = sequence;
        ptx::forget_memory();
        queue_.cut(problem, schedule, item.sequence, cutter, item);
      });
    }
  }

  /// Hands the merge kernel what the share has left open, if anything. A word to a lane.
  PAGEWARP_DEVICE void store_merge() const {
    static_assert(sizeof(Merge) <= kWarpThreads * sizeof(int));
    if (lane_index() < sizeof(Merge) / sizeof(int)) {
      reinterpret_cast<int*>(&params_.plan.merges[team_index()])[lane_index()] =
          reinterpret_cast<const int*>(&queue_.share.edges.leaving.merge)[lane_index()];
    }
    __syncwarp();
  }

  /// The teams that do not stream have the first tickets without drawing.
  PAGEWARP_DEVICE void redeem_tickets(int streamers) {
    const DevicePlan& plan = params_.plan;
    const int dealt = params_.schedule.teams - streamers;
    int entry = 0;
    int64_t ticket = team_index() - streamers;
    for (bool draws = ticket < 0;; draws = true) {
      if (draws)
        ticket = dealt + drawer_.draw(plan.counters->tickets.drawn, params_.schedule.tiling.team);
      if (ticket >= plan.counters->tickets.count) return;
      entry = seek_entry(plan.entries, sequence_count(params_.problem), entry, ticket);
      publish(0, [&](QueuedItem& item) {
        const Problem& problem = params_.problem;
        const Schedule& schedule = params_.schedule;
        item = {redeem_ticket(problem, schedule, plan.entries[entry], ticket, cluster_rank(),
                              2 * streamers > schedule.teams),
                Source::ticket};
        ptx::forget_memory();
        narrow_to_piece(problem, schedule, plan.entries[entry], ticket, cluster_rank(), item,
                        plan.merges);
      });
    }
  }

  /// Has one lane write the next item, in place.
  template <class Write>
  PAGEWARP_DEVICE void publish(int lane, Write write) {
    const auto [stage, full] = writer_.acquire();
    if (lane_index() == lane) write(queue_.items[stage]);
    full.arrive_as_warp();
    drawer_.expect_notice();
  }

  const Params& params_;
  WorkQueue& queue_;
  PipelineWriter<WorkQueue::kStages> writer_;
  TicketDrawer drawer_;
};

}  // namespace pagewarp::gpu::fwd
