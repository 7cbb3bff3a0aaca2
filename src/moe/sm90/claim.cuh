// What stable sorts do with a warp's 32 routes. The whole warp makes each call.
#pragma once

#include "moe/problem/problem.hpp"
#include "pagewarp/device/warp.cuh"

namespace pagewarp::experts {

/// Masks of a warp's lanes, as one of them sees them.
struct Comparison {
  unsigned peers;  ///< With the same expert, itself included.
  unsigned lower;  ///< With an earlier one. An expert of -1 comes last.
};

/// A vote for each bit, since match.any takes a step for each distinct value.
PAGEWARP_DEVICE Comparison compare_experts(int expert) {
  Comparison lanes{.peers = kWholeWarp, .lower = 0};
  PAGEWARP_UNROLL
  for (int bit = kMaxExperts; bit > 0; bit /= 2) {
    const bool is_set = (expert & bit) != 0;
    const unsigned set = __ballot_sync(kWholeWarp, is_set);
    if (is_set) lanes.lower |= lanes.peers & ~set;
    lanes.peers &= is_set ? set : ~set;
  }
  return lanes;
}

/// Takes the next of `cursors[expert]`, lower lanes first, or gives -1 for an expert of -1. The
/// cursors are the warp's own.
PAGEWARP_DEVICE int claim_next(int* cursors, int expert) {
  const unsigned peers = compare_experts(expert).peers;
  const int lane = lane_index();
  const int claimed = expert >= 0 ? cursors[expert] + __popc(peers & ((1U << lane) - 1)) : -1;
  __syncwarp();
  if (expert >= 0 && peers >> lane == 1) cursors[expert] = claimed + 1;
  __syncwarp();
  return claimed;
}

}  // namespace pagewarp::experts
