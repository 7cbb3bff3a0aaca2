// New keys and values that go into the cache before attention reads it.
#pragma once

#include <cstdint>

#include "pagewarp/device/paged_layout.hpp"

namespace pagewarp {

/// Packed tokens, with the type, heads and widths of the cache. The default has none.
struct CacheWrite {
  int tokens = 0;
  PagedTensor k{};
  PagedTensor v{};
  /// For each token, page * page_size + its place in the page. One outside the cache is skipped.
  const int64_t* slots = nullptr;
};

}  // namespace pagewarp
