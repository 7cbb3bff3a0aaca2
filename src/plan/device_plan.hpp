// The plan as it lies in the workspace, and the kernel that makes it.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "plan/schedule.hpp"

namespace pagewarp::gpu {

struct DevicePlan {
  struct Counters {
    /// Tickets drawn so far, apart from the one that each team starts with.
    unsigned long long drawn;
    int64_t tickets;
  };

  Counters* counters;
  PlanEntry* entries;
  int size;

  static size_t bytes(const Problem& problem) {
    return sizeof(Counters) + sequence_count(problem) * sizeof(PlanEntry);
  }

  static DevicePlan in(void* workspace, const Problem& problem) {
    auto* counters = static_cast<Counters*>(workspace);
    return {counters, reinterpret_cast<PlanEntry*>(counters + 1), sequence_count(problem)};
  }
};

/// Writes all of `plan`, so the workspace may hold anything before.
void launch_planner(const Problem& problem, const Tiling& tiling, const DevicePlan& plan,
                    cudaStream_t stream);

}  // namespace pagewarp::gpu
