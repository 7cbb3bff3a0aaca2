// The second half of split-KV (Flash-Decoding). A tile whose keys were split among several CTAs has
// a partial result from each, and a merge rescales and adds them. FlashAttention calls it the
// combine kernel. split_merge_last_cta.cuh does the same without a launch.
#pragma once

#include "attention/sm90/common/call.hpp"

namespace pagewarp::gpu {

/// Runs the schedule's merges, after the call's attention kernel. There are at most three an SM.
void launch_merges(const fwd::Call& call);

}  // namespace pagewarp::gpu
