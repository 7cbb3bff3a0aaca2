// A count in global memory by which one CTA tells another that its sums are in place.
#pragma once

#include <cuda/atomic>

#include "pagewarp/device/portable.hpp"

namespace pagewarp::gpu::bwd {

/// It only rises. So offsets that make two sequences overlap end a wait early, and never late.
class Progress {
 public:
  PAGEWARP_DEVICE explicit Progress(int* count) : count_(count) {
    __builtin_assume(__isGlobal(count));
  }

  PAGEWARP_DEVICE void wait_for(int least) const {
    while (Atomic(*count_).load(cuda::memory_order_acquire) < least) {
    }
  }

  PAGEWARP_DEVICE void advance() const { Atomic(*count_).fetch_add(1, cuda::memory_order_release); }

  /// In place of a count, the word may hold two flags for each CTA of a cluster, by `rank`. This
  /// tells whether `publish` has been called for one.
  PAGEWARP_DEVICE bool is_published(int rank) const {
    return (Atomic(*count_).load(cuda::memory_order_acquire) & kPublished << 2 * rank) != 0;
  }

  /// True for the first caller, who must then `publish` without waiting for another CTA. The others
  /// return once it has.
  PAGEWARP_DEVICE bool claim(int rank) const {
    const int flag = kClaimed << 2 * rank;
    if ((Atomic(*count_).fetch_or(flag, cuda::memory_order_relaxed) & flag) == 0) return true;
    while (!is_published(rank)) {
    }
    return false;
  }

  PAGEWARP_DEVICE void publish(int rank) const {
    Atomic(*count_).fetch_or(kPublished << 2 * rank, cuda::memory_order_release);
  }

 private:
  static constexpr int kClaimed = 1;
  static constexpr int kPublished = 2;
  using Atomic = cuda::atomic_ref<int, cuda::thread_scope_device>;
  int* count_;
};

}  // namespace pagewarp::gpu::bwd
