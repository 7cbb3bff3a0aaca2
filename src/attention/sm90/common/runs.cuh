// Rows go to and from global memory in runs of 16 bytes.
#pragma once

#include <cstdint>

#include "pagewarp/device/fragment.cuh"

namespace pagewarp::gpu {

inline constexpr int kRunWidth = 8;  ///< Elements in a run.

/// Rounds the four runs from `first` on of this thread's row `r`, by `pack(low, high)`, and gives
/// one to each lane of the quad.
template <int kWidth, class Pack>
PAGEWARP_DEVICE uint4 rounded_run(const Accumulator<kWidth>& sums, int r, int first, Pack pack) {
  static_assert(kWidth % (kQuadThreads * kRunWidth) == 0);
  uint32_t words[kQuadThreads];
  PAGEWARP_UNROLL
  for (int i = 0; i < kQuadThreads; ++i) {
    const int c = 2 * (first + i);
    words[i] = pack(sums(r, c), sums(r, c + 1));
  }
  quad_transpose(words);
  return {words[0], words[1], words[2], words[3]};
}

/// Stores this thread's row `r` in the first `width` columns from `row` on. The quad makes the
/// call.
template <class T, int kWidth>
PAGEWARP_DEVICE void store_runs(char* row, int width, const Accumulator<kWidth>& sums, int r,
                                float factor) {
  const int own = fresh_lane_index() % kQuadThreads;
  const auto pack = [&](float low, float high) {
    return ptx::pack<T>(low * factor, high * factor);
  };
  PAGEWARP_UNROLL
  for (int run = 0; run < kWidth / kRunWidth; run += kQuadThreads) {
    ptx::store_if(run * kRunWidth < width - own * kRunWidth,
                  reinterpret_cast<uint4*>(row) + own + run, rounded_run(sums, r, run, pack));
  }
}

}  // namespace pagewarp::gpu
