// The workspace of a call, and the kernels that plan.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "attention/schedule/schedule.hpp"
#include "attention/schedule/tile_queue.hpp"

namespace pagewarp::gpu {

/// A workspace may hold anything: `arrivals` start themselves, and whatever else is read here was
/// written earlier in the same call.
struct DevicePlan {
  struct Counters {
    QueueCounters queue;
    bool beside_stream_k;        ///< For `item_for_work_id`.
    uint64_t arrivals[kMaxSms];  ///< For the tile that leaves each stream-K range.
  };

  Counters* counters;
  Merge* merges;
  /// The tiles of the first `clusters` work ids, in order. Those past the last id have no blocks.
  WorkItem* first_round;
  PlanEntry* entries;
  float* states;

  /// `state_bytes` is the most that a pass of the call needs.
  static size_t bytes(const Problem& problem, size_t state_bytes) {
    return states_offset(problem) + kStateAlignment + state_bytes + kOverreadBytes;
  }

  static DevicePlan in(void* workspace, const Problem& problem) {
    auto* counters = static_cast<Counters*>(workspace);
    auto* merges = reinterpret_cast<Merge*>(counters + 1);
    auto* first_round = reinterpret_cast<WorkItem*>(merges + Schedule::kMaxMerges);
    char* states = static_cast<char*>(workspace) + states_offset(problem);
    states += -reinterpret_cast<uintptr_t>(states) % kStateAlignment;
    return {counters, merges, first_round, reinterpret_cast<PlanEntry*>(first_round + kMaxSms),
            reinterpret_cast<float*>(states)};
  }

 private:
  static constexpr size_t kStateAlignment = 32;
  /// The kernel reads a state at its own padded width.
  static constexpr size_t kOverreadBytes = kMaxHeadDim * sizeof(float);
  static constexpr size_t kFixedBytes =
      sizeof(Counters) + sizeof(Merge) * Schedule::kMaxMerges + sizeof(WorkItem) * kMaxSms;
  static_assert(kFixedBytes % alignof(PlanEntry) == 0);

  static size_t states_offset(const Problem& problem) {
    return kFixedBytes + sizeof(PlanEntry) * sequence_count(problem);
  }
};

/// Writes all that the tile queue needs. Stream-K needs none of it.
void launch_queue_planner(const Problem& problem, const Schedule& schedule, const DevicePlan& plan,
                          cudaStream_t stream);

void launch_start_hints(const Problem& problem, int32_t* hints, cudaStream_t stream);

void launch_prefix_finder(const Problem& problem, PrefixTree* tree, cudaStream_t stream);

}  // namespace pagewarp::gpu
