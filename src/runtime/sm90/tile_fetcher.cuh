// The core of a dynamic tile scheduler. Tiles differ in cost, so a fixed assignment would leave SMs
// idle at the end. Instead each cluster, of one CTA or two, fetches the id of its next unit of
// work from an atomic counter in global memory.
//
// It fetches as late as the cluster's loaders allow, since work that is taken early cannot go to a
// cluster that runs dry first.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "pagewarp/device/pipeline.cuh"

namespace pagewarp::gpu {

PAGEWARP_DEVICE int cluster_index() { return cuda::ptx::get_sreg_clusterid_x(); }

/// What the loaders and the fetchers of a cluster exchange, in shared memory.
struct FetchMailbox {
  Barrier requested;  ///< In the cluster's first CTA: every loader nears the end of its item.
  Barrier sent;       ///< In its second CTA: `work_id` has come.
  int64_t work_id;

  PAGEWARP_DEVICE void init(int requesters) {
    requested.init(requesters);
    sent.init(1);
  }

  /// Each of the cluster's requesting warps calls it, once for each item after which a work id is
  /// fetched.
  PAGEWARP_DEVICE void request_next() { requested.arrive_as_warp_in_cluster(1); }
};

/// One warp of each CTA has one, and makes each call as a whole.
class TileFetcher {
 public:
  PAGEWARP_DEVICE explicit TileFetcher(FetchMailbox& mailbox) : mailbox_(mailbox) {}

  /// Says that the loaders have an item, so that the next fetch waits for their request.
  PAGEWARP_DEVICE void expect_request() { request_due_ = true; }

  /// Both CTAs get the same work id.
  PAGEWARP_DEVICE int64_t fetch_next(unsigned long long& counter, int cluster_size) {
    return __shfl_sync(kWholeWarp, cluster_rank() == 0 ? fetch(counter, cluster_size) : receive(),
                       0);
  }

 private:
  PAGEWARP_DEVICE int64_t fetch(unsigned long long& counter, int cluster_size) {
    if (request_due_) wait(mailbox_.requested);
    int64_t work_id = 0;
    if (lane_index() == 0) {
      work_id = atomicAdd(&counter, 1);
      // The partner has read the last one, or its loader would not have made its request.
      if (cluster_size > 1)
        cuda::ptx::st_async(in_partner(&mailbox_.work_id), work_id,
                            in_partner(mailbox_.sent.native()));
    }
    return work_id;
  }

  PAGEWARP_DEVICE int64_t receive() {
    if (lane_index() == 0) mailbox_.sent.arrive_expecting(sizeof(mailbox_.work_id));
    wait(mailbox_.sent);
    return mailbox_.work_id;
  }

  PAGEWARP_DEVICE void wait(Barrier& barrier) {
    barrier.wait(parity_);
    parity_ ^= 1;
  }

  template <class T>
  PAGEWARP_DEVICE static T* in_partner(T* own) {
    return static_cast<T*>(__cluster_map_shared_rank(own, 1));
  }

  FetchMailbox& mailbox_;
  bool request_due_ = false;
  uint32_t parity_ = 0;  ///< Of the one barrier that this CTA waits on.
};

}  // namespace pagewarp::gpu
