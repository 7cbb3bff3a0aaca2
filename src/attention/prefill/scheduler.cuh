// The scheduler warp: draws tickets and turns them into work items for the rest of the CTA.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "attention/prefill/params.cuh"
#include "plan/schedule.hpp"

namespace pagewarp::gpu::prefill {

/// An item with no blocks ends the queue.
PAGEWARP_DEVICE bool is_work(const WorkItem& item) { return !item.blocks.empty(); }

/// False for the item that ends the queue, too.
PAGEWARP_DEVICE bool has_rows_for(const Problem& problem, const WorkItem& item, int consumer) {
  return item.reserved_rows(problem) > consumer * kFragmentRows;
}

/// Calls `work(item)` for every item of the CTA. A whole warp makes the call.
template <class Work>
PAGEWARP_DEVICE void for_each_item(WorkQueue& queue, Work work) {
  PipelineReader reader(queue.pipeline);
  for (int stage = reader.wait(); is_work(queue.items[stage]); stage = reader.wait()) {
    work(queue.items[stage]);
    reader.release(stage);
  }
}

class Scheduler {
 public:
  PAGEWARP_DEVICE Scheduler(const Params& params, WorkQueue& queue)
      : params_(params), queue_(queue) {}

  PAGEWARP_DEVICE void run() {
    PipelineWriter writer(queue_.pipeline);
    int64_t ticket = cuda::ptx::get_sreg_clusterid_x();
    for (uint32_t parity = 0;; parity ^= 1) {
      const bool done = ticket >= params_.plan.counters->tickets;
      if (!done) seek(ticket);
      const auto [stage, full] = writer.acquire();
      if (lane_index() == 0) {
        queue_.items[stage] =
            done ? WorkItem{}
                 : redeem_ticket(params_.problem, params_.tiling, params_.plan.entries[entry_],
                                 ticket, cluster_rank());
      }
      full.arrive_as_warp();
      if (done) return;
      ticket = cluster_rank() == 0 ? draw(parity) : receive(parity);
    }
  }

 private:
  /// Moves to the entry that holds `ticket`. Tickets only rise, so it is usually close.
  PAGEWARP_DEVICE void seek(int64_t ticket) {
    const DevicePlan& plan = params_.plan;
    for (;; entry_ += kWarpThreads) {
      const PlanEntry& entry = plan.entries[lesser(entry_ + lane_index(), plan.size - 1)];
      const unsigned past = __ballot_sync(kWholeWarp, entry.end_ticket > ticket);
      if (past != 0) {
        entry_ += __ffs(past) - 1;
        return;
      }
    }
  }

  /// Draws as late as the loaders allow: work taken early cannot go to a team that runs dry first.
  PAGEWARP_DEVICE int64_t draw(uint32_t parity) {
    queue_.wanted.wait(parity);
    int64_t ticket = 0;
    if (lane_index() == 0) {
      ticket = cuda::ptx::get_sreg_nclusterid_x() + atomicAdd(&params_.plan.counters->drawn, 1);
      // The partner has read its last ticket, or its key loader would not have asked.
      if (params_.tiling.team > 1) {
        cuda::ptx::st_async(in_partner(&queue_.ticket), ticket,
                            in_partner(queue_.ticket_sent.native()));
      }
    }
    return __shfl_sync(kWholeWarp, ticket, 0);
  }

  PAGEWARP_DEVICE int64_t receive(uint32_t parity) {
    if (lane_index() == 0) queue_.ticket_sent.arrive_expecting(sizeof(queue_.ticket));
    queue_.ticket_sent.wait(parity);
    return __shfl_sync(kWholeWarp, queue_.ticket, 0);
  }

  template <class T>
  PAGEWARP_DEVICE static T* in_partner(T* own) {
    return static_cast<T*>(__cluster_map_shared_rank(own, 1));
  }

  const Params& params_;
  WorkQueue& queue_;
  int entry_ = 0;
};

}  // namespace pagewarp::gpu::prefill
