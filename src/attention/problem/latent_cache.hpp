// Where the parts of a key lie in a latent (MLA) cache, in each of its formats.
#pragma once

#include <cstdint>

#include "pagewarp/device/divisor.hpp"
#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/sparse_attention.hpp"

namespace pagewarp {

inline constexpr int kLatentDim = 512;  ///< A key's first columns, which are also its value.
inline constexpr int kRotaryDim = 64;
inline constexpr int kRotaryBytes = 2 * kRotaryDim;  ///< Records keep these columns in bfloat16.

/// DeepSeek-V3.2's record: codes, float32 scales, and rotary columns that follow the value.
struct V32Record {
  static constexpr int kCodes = kLatentDim;
  static constexpr int kGroup = 128;  ///< Codes for each scale.
  static constexpr int kScaleBytes = 4 * kCodes / kGroup;
  static constexpr int kBytes = kCodes + kScaleBytes + kRotaryBytes;
};

/// DeepSeek-V4's: the rotary columns are the end of the value. The scales are bytes, e for
/// 2^(e - 127), and lie apart, after the last key of the page.
struct V4Record {
  static constexpr int kCodes = kLatentDim - kRotaryDim;
  static constexpr int kGroup = 64;
  static constexpr int kScaleBytes = 8;  ///< The last is unused.
  static constexpr int kRowBytes = kCodes + kRotaryBytes;
  static constexpr int kBytes = kRowBytes + kScaleBytes;
  static constexpr int kExponentBias = 127;
};

static_assert(V32Record::kBytes == 656 && V4Record::kBytes == 584);

struct LatentKey {
  const char* latent;  ///< Values in the type of the queries, or e4m3 codes.
  const char* scales;  ///< Null in a plain cache.
  const char* rotary;
};

struct LatentCache {
  CacheFormat format = CacheFormat::plain;
  PagedTensor rows{};  ///< Of one head, and `kLatentDim` wide.
  Divisor page_size{};
  int rotary_offset = 0;  ///< In bytes, from the start of a row.

  PAGEWARP_HOST_DEVICE bool holds(int slot) const { return slot >= 0 && slot < rows.tokens(); }

  /// For a slot that it holds.
  PAGEWARP_HOST_DEVICE LatentKey operator[](int slot) const {
    const Slot place{page_size.quotient(slot), page_size.remainder(slot)};
    const char* row = rows.row(place, 0);
    const char* scales = nullptr;
    if (format == CacheFormat::ds_v3_2) scales = row + V32Record::kCodes;
    if (format == CacheFormat::ds_v4) {
      const char* after_rows = rows.row({place.page, rows.page_size}, 0);
      scales = after_rows + int64_t{place.token} * V4Record::kScaleBytes;
    }
    return {row, scales, row + rotary_offset};
  }
};

}  // namespace pagewarp
