// Before a CTA's warps take their roles, they find its share of the line together.
//
// Every CTA reads all the lengths itself, a thread to a sequence. That is one trip to memory, as
// reading a finished plan would be, and it spares a batch of decoding rows the planner's launch.
//
// It still takes about 3 us, so under dependent launch the CTA does it while the kernel before is
// finishing. Those reads may be stale, which is harmless: they are clamped like any other, nothing
// outside the CTA is written, and after the wait each thread reads its sequence again. If one has
// changed, the CTA starts over.
#pragma once

#include <cstdint>

#include "attention/forward/work_queue.cuh"
#include "plan/line.hpp"
#include "plan/start_hints.hpp"
#include "plan/survey.hpp"
#include "runtime/collectives.cuh"

namespace pagewarp::gpu::fwd {

class ShareFinder {
 public:
  PAGEWARP_DEVICE ShareFinder(const Problem& problem, const Schedule& schedule, WorkQueue& queue)
      : problem_(problem),
        schedule_(schedule),
        queue_(queue),
        sequences_(sequence_count(problem)) {}

  /// Sets `queue.share`, and waits for earlier grids. Every thread of the CTA calls it.
  PAGEWARP_DEVICE void run() {
    bool settled = !fits_cta();
    if (settled) ptx::wait_for_earlier_grids();
#pragma unroll 1
    for (;; settled = true) {
      const Sequence own = search();
      if (settled) return;
      ptx::wait_for_earlier_grids();
      // L1 may hold what was read too early.
      cuda::ptx::fence(cuda::ptx::sem_acquire, cuda::ptx::scope_gpu);
      if (__syncthreads_and(read(threadIdx.x) == own)) return;
    }
  }

 private:
  PAGEWARP_DEVICE bool fits_cta() const { return sequences_ <= blockDim.x; }

  PAGEWARP_DEVICE Sequence read(int index) const {
    return index < sequences_ ? read_sequence(problem_, index) : Sequence{};
  }

  /// Goes through the batch a CTA's worth at a time, until a thread holds the share's first block.
  /// Returns the sequence that this thread looked at last.
  PAGEWARP_DEVICE Sequence search() {
    if (threadIdx.x == 0) queue_.share = {};
    Survey batch{};
    int first = 0;
    if (!fits_cta()) {
      first = start_hint(problem_, schedule_, team_index());
      batch = queue_.sums.over(sequences_,
                               [&](int i) { return Survey::of(problem_, schedule_, i, first); });
    }

#pragma unroll 1
    for (int64_t start = batch.before_hint;;) {
      const int index = first + threadIdx.x;
      const Sequence sequence = read(index);
      const Survey own = Survey::of(problem_, schedule_, sequence);
      const Sums<Survey> sums = queue_.sums.of(own, lesser(sequences_ - first, blockDim.x));
      if (fits_cta()) batch = sums.total;

      const int streamers = batch.streamers(schedule_);
      const Share share = Share::of(schedule_, batch.line, streamers, team_index());
      if (threadIdx.x == 0) queue_.share.streamers = streamers;
      const int64_t own_start = start + sums.before.line;
      if (!share.empty() && own_start <= share.begin && share.begin < own_start + own.line) {
        open_share(share, index, sequence, own_start);
      }
      __syncthreads();

      const bool hint_is_late = start > share.begin;
      if (share.empty() || (!hint_is_late && share.begin < start + sums.total.line))
        return sequence;
      first = hint_is_late ? 0 : first + blockDim.x;
      start = hint_is_late ? 0 : start + sums.total.line;
    }
  }

  PAGEWARP_DEVICE void open_share(const Share& share, int index, const Sequence& sequence,
                                  int64_t start) {
    LineCutter cutter = LineCutter::at(problem_, schedule_, share, index, sequence, start);
    if (!cutter.done() && cutter.sequence() == index) {
      queue_.cut(problem_, schedule_, sequence, cutter, queue_.items[0]);
      queue_.share.has_first_item = true;
    }
    queue_.share.cutter = cutter;
  }

  const Problem& problem_;
  const Schedule& schedule_;
  WorkQueue& queue_;
  const int sequences_;
};

}  // namespace pagewarp::gpu::fwd
