// Tells the last of several CTAs that it is the last, with no launch beforehand to zero a counter.
//
// The count is the low byte of a word of the workspace, which may hold anything. The other 56 bits
// say whether counting has begun: they then hold a mark, which the first CTA to come puts there and
// the last one wipes. So no call leaves a mark behind, and other data has one only by a chance of
// 2^-56, since the mark is a hash of the word's address.
#pragma once

#include <cstdint>

#include "pagewarp/device/portable.hpp"

namespace pagewarp::gpu {

/// One thread of each CTA calls `prepare`, and later one calls `arrive`. It uses nvcc's built-in
/// atomics, since <cuda/atomic> adds seconds to the build of every file that includes it.
class ArrivalCounter {
 public:
  static constexpr int kMaxArrivals = 255;

  PAGEWARP_DEVICE explicit ArrivalCounter(uint64_t& word) : word_(word) {
    __builtin_assume(__isGlobal(&word));
  }

  /// If the exchange fails, another CTA has put the mark there. The old contents cannot come back
  /// in between, because the wipe waits for this CTA's arrival.
  PAGEWARP_DEVICE void prepare() const {
    uint64_t found = __nv_atomic_load_n(&word_, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_DEVICE);
    if ((found & ~kCountBits) != mark()) {
      __nv_atomic_compare_exchange_n(&word_, &found, mark(), /*weak=*/false, __NV_ATOMIC_RELAXED,
                                     __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_DEVICE);
    }
  }

  /// True for the last of `arrivals`, which then sees what all wrote before they arrived.
  PAGEWARP_DEVICE bool arrive(int arrivals) const {
    const uint64_t before =
        __nv_atomic_fetch_add(&word_, 1, __NV_ATOMIC_ACQ_REL, __NV_THREAD_SCOPE_DEVICE);
    const bool last = (before & kCountBits) == arrivals - 1;
    if (last) __nv_atomic_store_n(&word_, 0, __NV_ATOMIC_RELAXED, __NV_THREAD_SCOPE_DEVICE);
    return last;
  }

 private:
  static constexpr uint64_t kCountBits = kMaxArrivals;

  /// Fibonacci hashing. One bit is set and one clear, so it is never all zeros or all ones.
  PAGEWARP_DEVICE uint64_t mark() const {
    return (reinterpret_cast<uintptr_t>(&word_) * 0x9E3779B97F4A7C15 & ~uint64_t{0x3FF}) | 0x100;
  }

  uint64_t& word_;
};

}  // namespace pagewarp::gpu
