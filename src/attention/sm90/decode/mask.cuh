// The masks of dense attention, on transposed scores.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/schedule/work_item.hpp"
#include "attention/sm90/decode/softmax.cuh"

namespace pagewarp::gpu::fwd::decode {

/// For rows that see all the item's keys.
template <int kSlabs>
PAGEWARP_DEVICE void mask_past_keys(Slab (&scores)[kSlabs], const WorkItem& item, int block) {
  const int live = item.sequence.keys - block * kSlabs * kFragmentRows;
  for_each_value<kSlabs>([&](int slab, int r, int c) {
    if (slab * kFragmentRows + fresh_fragment_row(r) >= live) scores[slab](r, c) = -INFINITY;
  });
}

template <int kSlabs>
PAGEWARP_DEVICE void mask_range(Slab (&scores)[kSlabs], const Problem& problem,
                                const WorkItem& item, int block) {
  const auto key_of = [block](int slab, int r) {
    return block * kSlabs * kFragmentRows + slab * kFragmentRows + fragment_row(r);
  };
  PerQuery<Range> visible;
  PAGEWARP_UNROLL
  for (int c = 0; c < kOwnQueries; ++c) visible.of[c] = item.visible(problem, fragment_column(c));
  for_each_value<kSlabs>([&](int slab, int r, int c) {
    if (!visible.of[c].contains(key_of(slab, r))) scores[slab](r, c) = -INFINITY;
  });
  if (problem.tree.words == nullptr) [[likely]]
    return;

  const int first_key = problem.tree.first_key(item.sequence.queries.length, item.sequence.keys);
  PerQuery<uint64_t> hidden;
  PAGEWARP_UNROLL
  for (int c = 0; c < kOwnQueries; ++c) {
    hidden.of[c] = item.hidden_by_tree(problem, fragment_column(c));
  }
  for_each_value<kSlabs>([&](int slab, int r, int c) {
    const int bit = key_of(slab, r) - first_key;
    if (Range{0, kMaxTreeKeys}.contains(bit) && (hidden.of[c] >> bit & 1) != 0) {
      scores[slab](r, c) = -INFINITY;
    }
  });
}

}  // namespace pagewarp::gpu::fwd::decode
