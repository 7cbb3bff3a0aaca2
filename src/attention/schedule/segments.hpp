// The places at which every row's sum over keys is cut, whatever tile, item or batch it is in. Each
// segment has a softmax of its own, and their states are folded from left to right.
//
// Ordinarily segments are long, and only bound what the tensor cores add up (long_runs.hpp). Under
// batch invariance they are also the only places where split-KV may cut, so a token has the same
// bits in prefill, where one CTA folds as it goes, and in decoding, where many share its keys.
// Short ones spread a decode over more SMs, but each costs prefill a fold. So their length grows as
// the square root of their position, which keeps both costs a falling part of the whole:
//
//   first block   0 1 2 3 4   6   8   10  12  14  16      20      24      28 ...   (shortest = 1)
//   segment       |0|1|2|3| 4 | 5 | 6 | 7 | 8 | 9 |  10   |  11   |  12   |
#pragma once

#include "pagewarp/device/portable.hpp"
#include "runtime/bits.hpp"

namespace pagewarp {

class Segments {
 public:
  Segments() = default;

  /// Both count blocks, and are rounded down to powers of two.
  Segments(int shortest, int longest)
      : shortest_log2_(floor_log2(shortest)), doublings_(floor_log2(longest) - shortest_log2_) {}

  PAGEWARP_HOST_DEVICE int index_of(int block) const {
    const int doublings = doublings_at(block);
    return (2 << doublings) - 2 + (block >> shortest_log2_ >> doublings);
  }

  PAGEWARP_HOST_DEVICE int first_block(int index) const {
    const int doublings = lesser(floor_log2((index + 2) / 3 | 1), doublings_);
    return (index + 2 - (2 << doublings)) << doublings << shortest_log2_;
  }

  /// Those of `blocks` that lie in the segment of the first.
  PAGEWARP_HOST_DEVICE Range front_of(Range blocks) const {
    const int length = 1 << shortest_log2_ << doublings_at(blocks.begin);
    return {blocks.begin, lesser((blocks.begin | (length - 1)) + 1, blocks.end)};
  }

  /// Whether `blocks` lie within the shortest length of a segment, and so in one. It is quicker to
  /// tell than `front_of`.
  PAGEWARP_HOST_DEVICE bool are_in_one(Range blocks) const {
    return (blocks.begin ^ (blocks.end - 1)) >> shortest_log2_ == 0;
  }

  /// The first segment that is longer than `blocks`, or `otherwise` if that comes sooner.
  PAGEWARP_HOST_DEVICE int first_longer_than(int blocks, int otherwise) const {
    const int doublings = floor_log2(blocks) + 1 - shortest_log2_;
    if (doublings <= 0) return 0;
    return doublings > doublings_ ? otherwise : lesser((3 << doublings) - 2, otherwise);
  }

 private:
  PAGEWARP_HOST_DEVICE int doublings_at(int block) const {
    return lesser(floor_log2(block >> shortest_log2_ | 1) / 2, doublings_);
  }

  int shortest_log2_;
  int doublings_;
};

}  // namespace pagewarp
