// What a custom mask, ALiBi and dropout do to one query row, in either pass.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/problem/sequence.hpp"

namespace pagewarp::cpu {

/// A row's logits, weights or their gradients: one number for each of `keys`.
struct RowSlice {
  Range keys;
  float* data;
  ptrdiff_t stride = 1;

  float& at(int key) const { return data[(key - keys.begin) * stride]; }
};

/// Each step does nothing if the problem lacks its option.
class FlexRow {
 public:
  FlexRow(const Problem& problem, const Sequence& sequence, int query, int head)
      : problem_(problem), sequence_(sequence), query_(query), head_(head) {}

  /// Row `row` of a KV head, under GQA packing.
  static FlexRow packed(const Problem& problem, const Sequence& sequence, int kv_head, int row) {
    return {problem, sequence, problem.group.quotient(row),
            kv_head * problem.group.value() + problem.group.remainder(row)};
  }

  /// Which of the 32 keys from `first` on the custom mask shows.
  uint32_t shown(int first) const;
  /// Puts `filler` at the keys that it does not show.
  void hide(RowSlice slice, float filler) const;
  /// ALiBi. Every caller rounds alike, so both passes get the same logits.
  void add_bias(RowSlice logits) const;
  /// Zeroes what dropout drops, and scales the rest.
  void drop(RowSlice slice) const;

 private:
  const Problem& problem_;
  const Sequence& sequence_;
  int query_;
  int head_;
};

/// Whether a custom mask hides all of `keys` from these rows of a KV head.
bool hides_tile(const Problem& problem, const Sequence& sequence, int kv_head, Range rows,
                Range keys);

/// Whether a key may hold anything, and so must be read as zeros: a weight of 0 does not stop NaN.
inline bool is_dead_key(const Problem& problem, const Sequence& sequence, int key) {
  return problem.custom && problem.custom.is_dead(sequence.entry, key);
}

}  // namespace pagewarp::cpu
