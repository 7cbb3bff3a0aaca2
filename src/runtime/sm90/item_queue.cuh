// A ring in shared memory that takes a persistent CTA's work items from its tile scheduler warp to
// its other warps.
#pragma once

#include "pagewarp/device/pipeline.cuh"
#include "runtime/sm90/tile_fetcher.cuh"

namespace pagewarp::gpu {

/// An item whose `is_work()` is false ends the queue.
template <class Item, int kStages_>
struct ItemQueue {
  static constexpr int kStages = kStages_;

  Item items[kStages];
  Pipeline<kStages> pipeline;
  FetchMailbox mailbox;

  PAGEWARP_DEVICE void init(int reader_warps, int requesters) {
    pipeline.init(1, reader_warps);
    mailbox.init(requesters);
  }

  /// Calls `work(item)` for every item of the CTA. A whole warp makes the call.
  template <class Work>
  PAGEWARP_DEVICE void for_each(Work work) {
    PipelineReader reader(pipeline);
    for (int stage = reader.wait(); items[stage].is_work(); stage = reader.wait()) {
      work(items[stage]);
      reader.release(stage);
    }
  }
};

}  // namespace pagewarp::gpu
