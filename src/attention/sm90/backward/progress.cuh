// A count in global memory by which one CTA tells another that its sums are in place.
#pragma once

#include "pagewarp/device/portable.hpp"

namespace pagewarp::gpu::bwd {

/// It only rises. So offsets that make two sequences overlap end a wait early, and never late.
class Progress {
 public:
  PAGEWARP_DEVICE explicit Progress(int* count) : count_(count) {
    __builtin_assume(__isGlobal(count));
  }

  PAGEWARP_DEVICE void wait_for(int least) const {
    while (acquire() < least) {
    }
  }

  PAGEWARP_DEVICE void advance() const {
    __nv_atomic_add(count_, 1, __NV_ATOMIC_RELEASE, __NV_THREAD_SCOPE_DEVICE);
  }

  /// In place of a count, the word may hold two flags for each CTA of a cluster, by `rank`. This
  /// tells whether `publish` has been called for one.
  PAGEWARP_DEVICE bool is_published(int rank) const {
    return (acquire() & kPublished << 2 * rank) != 0;
  }

  /// True for the first caller, who must then `publish` without waiting for another CTA. The others
  /// return once it has.
  PAGEWARP_DEVICE bool claim(int rank) const {
    const int flag = kClaimed << 2 * rank;
    const int before =
        __nv_atomic_fetch_or(count_, flag, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_DEVICE);
    if ((before & flag) == 0) return true;
    while (!is_published(rank)) {
    }
    return false;
  }

  PAGEWARP_DEVICE void publish(int rank) const {
    __nv_atomic_or(count_, kPublished << 2 * rank, __NV_ATOMIC_RELEASE, __NV_THREAD_SCOPE_DEVICE);
  }

 private:
  static constexpr int kClaimed = 1;
  static constexpr int kPublished = 2;

  PAGEWARP_DEVICE int acquire() const {
    return __nv_atomic_load_n(count_, __NV_ATOMIC_ACQUIRE, __NV_THREAD_SCOPE_DEVICE);
  }

  int* count_;
};

}  // namespace pagewarp::gpu::bwd
