// Any attention mask, as data. docs/masks.md has the format, and Python's `make_mask` makes it.
#pragma once

#include <cstdint>

#include "pagewarp/tensor.hpp"

namespace pagewarp {

inline constexpr int kMaxMaskIntervals = 16;    ///< Of a row.
inline constexpr int kMaskBlock = 128;          ///< The queries, and the keys, of a bitmap.
inline constexpr int32_t kMaskHidesBlock = -1;  ///< In `CustomMask::blocks`, for no bitmap.
inline constexpr int32_t kMaskShowsBlock = -2;  ///< The same, where the intervals alone decide.

/// A query sees a key that lies in one of its intervals, unless a bitmap hides it. Queries and keys
/// count from their sequence's first, after any left pad. All tensors are int32 and are read on the
/// device, and a first or second axis of size 1 serves every sequence or head.
struct CustomMask {
  /// [batch, heads, queries, 2 * count]: the begin and end of each of a row's intervals, which may
  /// be empty, overlap and come in any order. With packed queries it may instead be
  /// [heads, tokens, 2 * count], with a row for each of their tokens and no `blocks`.
  Tensor intervals{};
  int64_t keys = 0;  ///< That it was made for. No query sees a later one.

  /// Optional [batch, heads, queries / kMaskBlock, keys / kMaskBlock], rounded up: for each block
  /// the index of a bitmap, `kMaskShowsBlock`, or anything else to hide it.
  Tensor blocks{};
  /// With `blocks`: contiguous [any, kMaskBlock, kMaskBlock / 32]. Key k of a block is visible if
  /// bit k % 32 of its query's word k / 32 is set.
  Tensor bitmaps{};

  /// Optional [batch, keys / 32], rounded up, in the same order of bits: the keys that some query
  /// of some head sees. Whatever the others hold, NaN included, then reaches no result.
  Tensor seen{};

  /// Whether the mask is given.
  explicit operator bool() const { return static_cast<bool>(intervals); }
};

}  // namespace pagewarp
