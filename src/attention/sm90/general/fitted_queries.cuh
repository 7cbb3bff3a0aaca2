// Over an FP8 cache a consumer turns its bfloat16 queries into float16, where they lie.
#pragma once

#include <cstdint>

#include "attention/sm90/common/fit_to_float16.cuh"
#include "attention/sm90/common/runs.cuh"
#include "attention/sm90/common/softmax.cuh"
#include "pagewarp/device/fragment.cuh"

namespace pagewarp::gpu::fwd::general {

/// A divisor costs a multiplication for each score, so a row goes without one where it can: if it
/// is all zeros, or if float16 holds its largest element and errs by at most 2^-21 of that.
PAGEWARP_DEVICE bool fits_as_it_is(float largest) {
  return largest == 0 || (largest >= 0x1p-4F && largest < 0x1p16F);
}

/// Each quad takes the two rows whose scores it will hold. Returns their divisors.
template <class View>
PAGEWARP_DEVICE PerRow<float> fit_queries(View tile) {
  constexpr int kRuns = View::kColumns / kRunWidth / kQuadThreads;
  PerRow<float> divisors;
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    // Two neighbouring runs of each panel, so that neighbouring rows share no bank.
    const uint32_t first =
        tile.address +
        tile.offset(fresh_fragment_row(r), fresh_lane_index() % kQuadThreads * 2 * kRunWidth);
    const auto run = [&](int i) -> uint4& {
      const int column = i / 2 * View::Layout::kPanelWidth + i % 2 * kRunWidth;
      return ptx::shared_at<uint4>(View::Layout::offset_after(first, column));
    };

    alignas(uint4) uint32_t pairs[kRuns * kRunWidth / 2];
    PAGEWARP_UNROLL
    for (int i = 0; i < kRuns; ++i) reinterpret_cast<uint4*>(pairs)[i] = run(i);
    const float largest = largest_magnitude<kQuadThreads>(pairs);
    divisors.of[r] = fits_as_it_is(largest) ? 1 : fitting_divisor(largest);
    divide_into_float16(pairs, divisors.of[r]);
    PAGEWARP_UNROLL
    for (int i = 0; i < kRuns; ++i) run(i) = reinterpret_cast<uint4*>(pairs)[i];
  }
  return divisors;
}

}  // namespace pagewarp::gpu::fwd::general
