// Planning takes microseconds, so under programmatic dependent launch (PDL) a CTA does it while the
// kernel before is finishing. The lengths that it reads then may be stale. That is harmless: they
// are clamped like any others, and nothing outside the CTA is written. After the wait each thread
// reads its sequence again, and if one has changed, the CTA starts over.
#pragma once

#include "attention/problem/sequence.hpp"
#include "pagewarp/device/ptx.cuh"

namespace pagewarp::gpu {

/// Whether a thread to a sequence covers the batch. A larger one is planned after the wait.
PAGEWARP_DEVICE bool batch_fits_cta(const auto& problem) {
  return sequence_count(problem) <= blockDim.x;
}

/// One without queries past the batch's end.
PAGEWARP_DEVICE Sequence read_if_any(const auto& problem, int index) {
  return index < sequence_count(problem) ? read_sequence(problem, index) : Sequence{};
}

/// Calls `plan(settled)` once or twice, and waits for earlier grids. Every thread of the CTA calls
/// it. If the batch fits, `plan` reads each thread's sequence just once, and returns it.
template <class Batch, class Plan>
PAGEWARP_DEVICE void plan_ahead(const Batch& problem, Plan plan) {
  bool settled = !batch_fits_cta(problem);
  if (settled) ptx::wait_for_earlier_grids();
#pragma unroll 1
  for (;; settled = true) {
    const Sequence own = plan(settled);
    if (settled) return;
    ptx::wait_for_earlier_grids();
    // L1 may hold what was read too early.
    ptx::fence_acquire_gpu();
    if (__syncthreads_and(read_if_any(problem, threadIdx.x) == own)) return;
  }
}

}  // namespace pagewarp::gpu
