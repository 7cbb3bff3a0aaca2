// What happens to a block of scores before the softmax, on the blocks that need it.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/logits.hpp"
#include "pagewarp/device/fragment.cuh"

namespace pagewarp::gpu {

template <int kKeys>
PAGEWARP_DEVICE void shape_scores(Accumulator<kKeys>& scores, const LogitMap& map) {
  PAGEWARP_UNROLL
  for (int i = 0; i < scores.kValues; ++i) scores.values[i] *= map.inner;
  if (map.shape != LogitMap::Shape::tanh) return;
  PAGEWARP_UNROLL
  for (int i = 0; i < scores.kValues; ++i) scores.values[i] = ptx::tanh(scores.values[i]);
}

/// How many of this thread's columns lie before `column` of the block.
PAGEWARP_DEVICE int own_columns_before(int column) {
  const int from_first = greater(column - fragment_column(0), 0);
  return (from_first >> 3) * 2 + lesser(from_first & 7, 2);
}

/// Sets this thread's row `r` to -inf outside `visible`, which counts from the block's first key.
///
/// The visible columns of a thread are a run of bits. Testing those, which ptxas moves into
/// predicates seven at a time, costs about one instruction a score; two comparisons cost three.
template <int kKeys>
PAGEWARP_DEVICE void mask_row(Accumulator<kKeys>& scores, int r, Range visible) {
  constexpr int kColumns = Accumulator<kKeys>::kColumnsPerThread;
  const int begin = own_columns_before(visible.begin);
  const int end = own_columns_before(visible.end);
  // The funnel shift takes counts of 32 and more, which << does not.
  const auto bits_below = [](int n) { return __funnelshift_lc(~0U, 0, greater(n, 0)); };
  PAGEWARP_UNROLL
  for (int first = 0; first < kColumns; first += 32) {
    const uint32_t seen = bits_below(end - first) & ~bits_below(begin - first);
    PAGEWARP_UNROLL
    for (int c = first; c < lesser(first + 32, kColumns); ++c) {
      if ((seen & 1U << (c - first)) == 0) scores(r, c) = -INFINITY;
    }
  }
}

}  // namespace pagewarp::gpu
