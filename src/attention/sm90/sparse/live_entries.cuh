// Short sequences fill only the start of their lists. This finds where the rest begins.
#pragma once

#include "attention/problem/key_lists.hpp"
#include "pagewarp/device/warp.cuh"

namespace pagewarp::gpu::fwd::sparse {

/// The entries of `list` up to the last that is not negative. The whole warp makes the call.
PAGEWARP_DEVICE int live_entries(KeyList list) {
  constexpr int kLoadsInFlight = 4;
#pragma unroll 1
  for (int end = list.size; end > 0; end -= kLoadsInFlight * kWarpThreads) {
    int live = 0;
    PAGEWARP_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int index = greater(end - 1 - i * kWarpThreads - fresh_lane_index(), 0);
      live = greater(live, list.entries[index] >= 0 ? index + 1 : 0);
    }
    live = __reduce_max_sync(kWholeWarp, live);
    if (live > 0) return live;
  }
  return 0;
}

}  // namespace pagewarp::gpu::fwd::sparse
