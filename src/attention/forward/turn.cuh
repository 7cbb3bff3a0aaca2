// Makes the consumers issue their products in rotation. Left alone, they can fall into step: all
// multiply at once, and then all take exponentials while the tensor cores idle.
#pragma once

#include "attention/forward/shapes.hpp"
#include "pagewarp/device/ptx.cuh"
#include "pagewarp/device/warp.cuh"

namespace pagewarp::gpu::fwd {

template <Turns kTurns, int kConsumers>
class Turn {
 public:
  PAGEWARP_DEVICE explicit Turn(int consumer) : consumer_(consumer) {}

  /// Gives the first consumer its first turn.
  PAGEWARP_DEVICE void open() const {
    if (consumer_ == kConsumers - 1) pass();
  }

  /// Takes the turn that is left over, so that no barrier is half full at the exit.
  PAGEWARP_DEVICE void close() const {
    if (consumer_ == 0) take();
  }

  PAGEWARP_DEVICE void take() const {
    if constexpr (kTurns == Turns::rotating) ptx::named_barrier_sync(barrier(consumer_), kThreads);
  }

  PAGEWARP_DEVICE void pass() const {
    const int next = consumer_ == kConsumers - 1 ? 0 : consumer_ + 1;
    if constexpr (kTurns == Turns::rotating) ptx::named_barrier_arrive(barrier(next), kThreads);
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupThreads;  ///< One passes, and one takes.

  PAGEWARP_DEVICE static int barrier(int consumer) { return 1 + consumer; }

  int consumer_;
};

}  // namespace pagewarp::gpu::fwd
