// Sums over a cluster, by one warp of each CTA. Each sends its terms to all with st.async. A
// cluster barrier would take longer, for its fences, and would drop the row's grades from L1.
#pragma once

#include <cuda/ptx>

#include "pagewarp/device/pipeline.cuh"

namespace pagewarp::gpu::index {

inline constexpr int kMaxClusterSize = 8;

class AllReduce {
 public:
  /// Calls take turns at two inboxes, since another CTA may be one call ahead.
  struct Storage {
    int4 inboxes[2][kMaxClusterSize][kWarpThreads];
    Barrier filled[2];
  };

  /// Every thread of the cluster constructs one.
  PAGEWARP_DEVICE AllReduce(Storage& storage, int cluster_size) : storage_(storage) {
    if (cluster_size == 1) return;
    if (threadIdx.x == 0) {
      for (Barrier& barrier : storage.filled) barrier.init(1);
      fence_barrier_init();
    }
    __syncwarp();
    cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    cuda::ptx::barrier_cluster_wait();
  }

  /// For the calls that follow: all the cluster's CTAs, or 1.
  PAGEWARP_DEVICE void take_part(int ctas) { ctas_ = ctas; }

  /// The sum of what the same lane gives in every CTA.
  PAGEWARP_DEVICE int4 operator()(int4 own) {
    if (ctas_ == 1) return own;
    auto& inbox = storage_.inboxes[turn_.stage];
    Barrier& filled = storage_.filled[turn_.stage];
    if (lane_index() == 0) filled.arrive_expecting(ctas_ * sizeof(inbox[0]));
    __syncwarp();
#pragma unroll 1
    for (int rank = 0; rank < ctas_; ++rank) {
      cuda::ptx::st_async(in_cta(rank, &inbox[cluster_rank()][lane_index()].x),
                          {own.x, own.y, own.z, own.w}, in_cta(rank, filled.native()));
    }
    filled.wait(turn_.parity);
    turn_.advance();

    int4 sums{};
    PAGEWARP_UNROLL
    for (int rank = 0; rank < kMaxClusterSize; ++rank) {
      const auto [x, y, z, w] = rank < ctas_ ? inbox[rank][lane_index()] : int4{};
      sums = {sums.x + x, sums.y + y, sums.z + z, sums.w + w};
    }
    return sums;
  }

  PAGEWARP_DEVICE int operator()(int own) { return (*this)(int4{own, 0, 0, 0}).x; }

 private:
  template <class T>
  PAGEWARP_DEVICE static T* in_cta(int rank, T* own) {
    return static_cast<T*>(__cluster_map_shared_rank(own, rank));
  }

  Storage& storage_;
  int ctas_ = 1;
  RingPosition<2> turn_;
};

}  // namespace pagewarp::gpu::index
