// The kernel that joins the pieces of tiles that were cut by key range.
#pragma once

#include <cuda_runtime.h>

#include "plan/device_plan.hpp"
#include "plan/schedule.hpp"

namespace pagewarp::gpu {

/// Runs the schedule's merges, after the attention kernel on the same stream.
void launch_merges(const Problem& problem, const Schedule& schedule, const DevicePlan& plan,
                   cudaStream_t stream);

}  // namespace pagewarp::gpu
