// Sparse attention's selections: each query token has a list of keys, or of blocks of keys.
#pragma once

#include <cstdint>

#include "pagewarp/device/paged_layout.hpp"

namespace pagewarp {

/// The entries of one list that count. Any of them may name no key.
struct KeyList {
  const int32_t* entries;
  int size;
};

/// A list for each query token and KV head. Strides count entries, and are 0 along an axis that
/// shares its lists.
struct KeyLists {
  const int32_t* entries = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int top = 0;                      ///< The entries of a list.
  const int32_t* counts = nullptr;  ///< Optional, with packed queries: how many of them count.

  PAGEWARP_HOST_DEVICE KeyList of(Slot query, int kv_head) const {
    return {entries + query.page * page_stride + query.token * token_stride + kv_head * head_stride,
            counts == nullptr ? top : clamped(counts[query.token], 0, top)};
  }
};

/// Block-sparse GQA. Entry b names `block_size` slots of the sequence, from b * `block_size` on.
struct BlockLists {
  KeyLists lists{};
  int block_size = 0;  ///< 0 if attention is dense.

  explicit operator bool() const { return block_size > 0; }

  /// The keys of a block that are also `visible`. It is empty for an entry that names none.
  PAGEWARP_HOST_DEVICE Range keys_of(int entry, Range visible) const {
    const int64_t first = int64_t{entry} * block_size;
    if (entry < 0 || first >= visible.end) return {0, 0};
    const auto begin = static_cast<int>(first);
    return {greater(begin, visible.begin), lesser(begin + block_size, visible.end)};
  }
};

}  // namespace pagewarp
