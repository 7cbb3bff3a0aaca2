// The workspace of a call, and the kernels that plan.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "attention/schedule/schedule.hpp"
#include "attention/schedule/tile_queue.hpp"

namespace pagewarp::gpu {

/// That a CTA has queued at most. They are enough never to hold the loaders back, even when each is
/// a single block.
inline constexpr int kQueuedItems = 8;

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
  int* lists;  ///< Of blocks, for each item that a CTA has queued (producer/block_lists.cuh).
  int list_capacity;

  /// `state_bytes` is the most that a pass of the call needs.
  static size_t bytes(const Problem& problem, size_t state_bytes, int list_capacity) {
    return states_offset(problem, list_capacity) + kStateAlignment + state_bytes + kOverreadBytes;
  }

  static DevicePlan in(void* workspace, const Problem& problem, int list_capacity) {
    auto* counters = static_cast<Counters*>(workspace);
    auto* merges = reinterpret_cast<Merge*>(counters + 1);
    auto* first_round = reinterpret_cast<WorkItem*>(merges + Schedule::kMaxMerges);
    char* states = static_cast<char*>(workspace) + states_offset(problem, list_capacity);
    states += -reinterpret_cast<uintptr_t>(states) % kStateAlignment;
    auto* entries = reinterpret_cast<PlanEntry*>(first_round + kMaxSms);
    return {counters,
            merges,
            first_round,
            entries,
            reinterpret_cast<float*>(states),
            reinterpret_cast<int*>(entries + sequence_count(problem)),
            list_capacity};
  }

 private:
  static constexpr size_t kStateAlignment = 32;
  /// The kernel reads a state at its own padded width.
  static constexpr size_t kOverreadBytes = kMaxHeadDim * sizeof(float);
  static constexpr size_t kFixedBytes =
      sizeof(Counters) + sizeof(Merge) * Schedule::kMaxMerges + sizeof(WorkItem) * kMaxSms;
  static_assert(kFixedBytes % alignof(PlanEntry) == 0);

  static size_t states_offset(const Problem& problem, int list_capacity) {
    return kFixedBytes + sizeof(PlanEntry) * sequence_count(problem) +
           sizeof(int) * kMaxSms * kQueuedItems * list_capacity;
  }
};

/// Writes all that the tile queue needs. Stream-K needs none of it.
void launch_queue_planner(const Problem& problem, const Schedule& schedule, const DevicePlan& plan,
                          cudaStream_t stream);

void launch_start_hints(const Problem& problem, int32_t* hints, cudaStream_t stream);

void launch_prefix_finder(const Problem& problem, PrefixTree* tree, cudaStream_t stream);

}  // namespace pagewarp::gpu
