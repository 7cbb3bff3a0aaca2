// The widths of heads that kernels work on.
#pragma once

#include <cstdint>

namespace pagewarp {

/// A row is whole vectors of 16 bytes, and float32 keeps to the widths that a GPU has in 16 bits.
/// Any other width is odd, and only a paged cache may have one.
inline constexpr int kWidthStep = 8;

/// Of the queries, new tokens and results that go with a cache of this width.
constexpr int64_t padded_width(int64_t width) {
  return (width + kWidthStep - 1) / kWidthStep * kWidthStep;
}

}  // namespace pagewarp
