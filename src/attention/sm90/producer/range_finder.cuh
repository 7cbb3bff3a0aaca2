// Where a CTA's stream-K range begins depends on lengths that only the device knows. So before its
// warps take their roles, they find the range together.
//
// Every CTA reads all the lengths itself, a thread to a sequence. That is one trip to memory, as
// reading a finished plan would be, and it spares a batch of decoding rows the planner's launch.
#pragma once

#include <cstdint>

#include "attention/schedule/start_hints.hpp"
#include "attention/schedule/stream_k.hpp"
#include "attention/schedule/survey.hpp"
#include "attention/sm90/planner/ahead.cuh"
#include "attention/sm90/producer/work_queue.cuh"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gpu::fwd {

PAGEWARP_DEVICE bool waits_for_shared_tiles(const Problem&, const Sequence&) { return false; }

/// `Batch` is a `Problem`, or `OwnKeys`. Only MLA has the code for `WholeSequences`.
template <class Batch, bool kTriesWholeSequences = false>
class RangeFinder {
 public:
  PAGEWARP_DEVICE RangeFinder(const Batch& problem, const Schedule& schedule, WorkQueue& queue)
      : problem_(problem),
        schedule_(schedule),
        queue_(queue),
        sequences_(sequence_count(problem)) {}

  /// Sets `queue.range`, and waits for earlier grids. Every thread of the CTA calls it, and before
  /// the wait calls `meanwhile(item)` if the range looks like starting with that item.
  template <class Meanwhile>
  PAGEWARP_DEVICE void run(Meanwhile meanwhile) {
    plan_ahead(problem_, [&](bool settled) {
      const Sequence own = search();
      if (!settled && queue_.range.has_first_item) meanwhile(queue_.items[0]);
      return own;
    });
  }

 private:
  /// Goes through the batch a CTA's worth at a time, until a thread holds the range's first block.
  /// Returns the sequence that this thread looked at last.
  PAGEWARP_DEVICE Sequence search() {
    if (threadIdx.x == 0) queue_.range = {};
    Survey batch{};
    int first = 0;
    if (!batch_fits_cta(problem_)) {
      first = start_hint(problem_, schedule_, cluster_index());
      batch = queue_.sums.over(sequences_,
                               [&](int i) { return Survey::of(problem_, schedule_, i, first); });
    }

#pragma unroll 1
    for (int64_t start = batch.before_hint;;) {
      const int index = first + threadIdx.x;
      const Sequence sequence = read_if_any(problem_, index);
      const Survey own = Survey::of(problem_, schedule_, sequence);
      const Sums<Survey> sums = queue_.sums.of(own, lesser(sequences_ - first, blockDim.x));
      if (batch_fits_cta(problem_)) batch = sums.total;

      const int stream_k_clusters = batch.stream_k_clusters(schedule_);
      const StreamKRange range =
          StreamKRange::of(schedule_, batch.stream_k_blocks, stream_k_clusters, cluster_index());
      if (threadIdx.x == 0) queue_.range.stream_k_clusters = stream_k_clusters;
      if constexpr (kTriesWholeSequences) {
        if (keep_whole(sequence, own.stream_k_blocks, batch.stream_k_blocks)) return sequence;
      }
      const int64_t own_start = start + sums.before.stream_k_blocks;
      if (!range.empty() && own_start <= range.begin &&
          range.begin < own_start + own.stream_k_blocks) {
        open_range(range, index, sequence, own_start);
      }
      __syncthreads();

      const bool hint_is_late = start > range.begin;
      if (range.empty() || (!hint_is_late && range.begin < start + sums.total.stream_k_blocks))
        return sequence;
      first = hint_is_late ? 0 : first + blockDim.x;
      start = hint_is_late ? 0 : start + sums.total.stream_k_blocks;
    }
  }

  /// Opens the range of a whole sequence, if all threads find theirs short enough.
  PAGEWARP_DEVICE bool keep_whole(const Sequence& sequence, int64_t blocks, int64_t total) {
    if (!WholeSequences::fit(schedule_, sequences_)) return false;
    const int rows = sequence.used_rows(problem_);
    if (!__syncthreads_and(WholeSequences::is_in_time(schedule_, total, blocks, rows)))
      return false;
    const StreamKRange range = WholeSequences::range(schedule_, blocks, cluster_index());
    if (range.index == threadIdx.x && !range.empty()) open_range(range, range.index, sequence, 0);
    __syncthreads();
    return true;
  }

  PAGEWARP_DEVICE void open_range(const StreamKRange& range, int index, const Sequence& sequence,
                                  int64_t start) {
    StreamKIterator iterator =
        StreamKIterator::at(problem_, schedule_, range, index, sequence, start);
    if (!iterator.done() && iterator.sequence() == index &&
        !waits_for_shared_tiles(problem_, sequence)) {
      queue_.next_of_range(problem_, schedule_, sequence, iterator, queue_.items[0]);
      queue_.range.has_first_item = true;
    }
    queue_.range.iterator = iterator;
  }

  const Batch& problem_;
  const Schedule& schedule_;
  WorkQueue& queue_;
  const int sequences_;
};

}  // namespace pagewarp::gpu::fwd
