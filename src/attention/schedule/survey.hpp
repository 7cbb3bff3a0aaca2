// The sums over a batch that divide the clusters between stream-K and the tile queue, and from
// which each works out its own stream-K range.
#pragma once

#include <concepts>
#include <cstdint>

#include "attention/schedule/stream_k.hpp"
#include "attention/schedule/tile_queue.hpp"

namespace pagewarp {

struct Survey {
  int64_t stream_k_blocks;  ///< Of the whole batch, with a head group counted once.
  int64_t before_hint;      ///< Those that lie before the hinted sequence.
  int64_t queue_cost;

  PAGEWARP_HOST_DEVICE static Survey of(const Problem& problem, const Schedule& schedule,
                                        const Sequence& sequence) {
    return {stream_k_length(problem, schedule, sequence), 0,
            QueueLoad::of(problem, schedule, sequence).cost()};
  }

  template <std::derived_from<Problem> Batch>
  PAGEWARP_HOST_DEVICE static Survey of(const Batch& problem, const Schedule& schedule, int index,
                                        int hint) {
    Survey survey = of(problem, schedule, read_sequence(problem, index));
    if (index < hint) survey.before_hint = survey.stream_k_blocks;
    return survey;
  }

  PAGEWARP_HOST_DEVICE Survey operator+(const Survey& other) const {
    return {stream_k_blocks + other.stream_k_blocks, before_hint + other.before_hint,
            queue_cost + other.queue_cost};
  }

  PAGEWARP_HOST_DEVICE int64_t cost(const Schedule& schedule) const {
    return stream_k_blocks * schedule.tiling.head_group + queue_cost;
  }

  /// The clusters, counted from the first, that begin with stream-K: whole head groups.
  PAGEWARP_HOST_DEVICE int stream_k_clusters(const Schedule& schedule) const {
    // A stream-K block weighs more than it costs: a cluster that finishes its range early joins the
    // queue, but nobody helps one that finishes late.
    constexpr float kStreamKWeight = 1.5F;
    if (stream_k_blocks == 0) return 0;
    const int head_group = schedule.tiling.head_group;
    int clusters = schedule.clusters;
    if (queue_cost > 0) {
      const float weight = kStreamKWeight * static_cast<float>(stream_k_blocks * head_group);
      const float part = weight / (weight + static_cast<float>(queue_cost));
      clusters = static_cast<int>(part * static_cast<float>(clusters));
    }
    return greater(schedule.in_head_groups(clusters), 1) * head_group;
  }
};

}  // namespace pagewarp
