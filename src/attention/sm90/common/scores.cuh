// What happens to a block of scores before the softmax, on the blocks that need it.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/schedule/work_item.hpp"
#include "attention/sm90/common/logits.hpp"
#include "attention/sm90/common/softmax.cuh"
#include "pagewarp/device/fragment.cuh"

namespace pagewarp::gpu {

/// `divisors` are what the rows' queries were divided by.
template <int kKeys>
PAGEWARP_DEVICE void shape_scores(Accumulator<kKeys>& scores, const LogitMap& map,
                                  PerRow<float> divisors = {1, 1}) {
  PAGEWARP_UNROLL
  for (int i = 0; i < scores.kValues; ++i) scores.values[i] *= map.inner * divisors.of[i / 2 % 2];
  if (map.shape != LogitMap::Shape::tanh) return;
  PAGEWARP_UNROLL
  for (int i = 0; i < scores.kValues; ++i) scores.values[i] = ptx::tanh(scores.values[i]);
}

/// How many of this thread's columns lie before `column` of the block.
PAGEWARP_DEVICE int own_columns_before(int column) {
  const int from_first = greater(column - fragment_column(0), 0);
  return (from_first >> 3) * 2 + lesser(from_first & 7, 2);
}

/// Sets this thread's row `r` to `fill` outside `visible`, which counts from the block's first key.
///
/// The visible columns of a thread are a run of bits. Testing those, which ptxas moves into
/// predicates seven at a time, costs about one instruction a score; two comparisons cost three.
template <int kKeys>
PAGEWARP_DEVICE void mask_row(Accumulator<kKeys>& scores, int r, Range visible,
                              float fill = -INFINITY) {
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
      if ((seen & 1U << (c - first)) == 0) scores(r, c) = fill;
    }
  }
}

/// Sets this thread's row `r` to -inf at the bits of `hidden`. The block's first key has bit
/// `first_bit`, which may lie outside the word.
template <int kKeys>
PAGEWARP_DEVICE void hide_keys(Accumulator<kKeys>& scores, int r, uint64_t hidden, int first_bit) {
  constexpr int kColumns = Accumulator<kKeys>::kColumnsPerThread;
  constexpr int kColumnsPerWord = 32 / kQuadThreads;
  PAGEWARP_UNROLL
  for (int first = 0; first < kColumns; first += kColumnsPerWord) {
    const int bit = first_bit + fragment_column(first);
    const auto shifted =
        static_cast<uint32_t>(bit >= 0 ? hidden >> (bit & 63) : hidden << (-bit & 63));
    const uint32_t bits = bit > -64 && bit < 64 ? shifted : 0;
    PAGEWARP_UNROLL
    for (int c = 0; c < lesser(kColumnsPerWord, kColumns - first); ++c) {
      if ((bits & 1U << (c / 2 * 8 + c % 2)) != 0) scores(r, first + c) = -INFINITY;
    }
  }
}

/// Applies every mask to a block of the item's scores. `first_row` is the warpgroup's in the tile.
template <int kKeys>
PAGEWARP_DEVICE void mask_block(Accumulator<kKeys>& scores, const Problem& problem,
                                const WorkItem& item, int first_row, int block) {
  const int first_key = block * kKeys;
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    const Range keys = item.visible(problem, first_row + fresh_fragment_row(r));
    mask_row(scores, r, {keys.begin - first_key, keys.end - first_key});
  }
  if (problem.tree.words == nullptr) [[likely]]
    return;

  const int first_bit =
      first_key - problem.tree.first_key(item.sequence.queries.length, item.sequence.keys);
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    hide_keys(scores, r, item.hidden_by_tree(problem, first_row + fresh_fragment_row(r)),
              first_bit);
  }
}

}  // namespace pagewarp::gpu
