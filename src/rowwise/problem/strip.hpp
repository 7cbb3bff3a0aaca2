// The unit of work of appending and merging: eight columns of one row. Host and device.
//
// The arithmetic is written once, over a `Memory` type that each back end supplies:
//   Memory::read<N>(address, dtype) -> Floats<N>
//   Memory::write(address, dtype, strip)
//   Memory::write_first(address, dtype, strip, columns)   at any element's address
//   Memory::write_fp8(address, strip)        to nearest even, saturating, and keeping NaN
//   Memory::copy(target, source, dtype)      one strip, bit for bit
#pragma once

#include <cstdint>

#include "pagewarp/device/divisor.hpp"
#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/tensor.hpp"

namespace pagewarp {

inline constexpr int kStripColumns = 8;  ///< 16 bytes of a 16-bit element.

template <int N>
struct Floats {
  float at[N];
};
using Strip = Floats<kStripColumns>;

PAGEWARP_HOST_DEVICE constexpr int column_offset(int column, DType dtype) {
  if (dtype == DType::float8_e4m3) return column;
  return column * (dtype == DType::float32 ? 4 : 2);
}

/// Numbers the tokens of a dense or packed tensor, and the strips of each token, in memory order.
class StripGrid {
 public:
  StripGrid() = default;

  explicit StripGrid(const PagedTensor& tensor)
      : tokens_(tensor.pages * tensor.page_size),
        token_strips_(tensor.heads * tensor.width / kStripColumns),
        page_tokens_(greater(tensor.page_size, 1)),
        row_strips_(tensor.width / kStripColumns) {}

  PAGEWARP_HOST_DEVICE int tokens() const { return tokens_; }
  PAGEWARP_HOST_DEVICE int token_strips() const { return token_strips_; }
  PAGEWARP_HOST_DEVICE int64_t strips() const { return int64_t{tokens_} * token_strips_; }

  PAGEWARP_HOST_DEVICE Slot slot(int token) const {
    return {page_tokens_.quotient(token), page_tokens_.remainder(token)};
  }
  PAGEWARP_HOST_DEVICE int head(int strip) const { return row_strips_.quotient(strip); }
  PAGEWARP_HOST_DEVICE int column(int strip) const {
    return row_strips_.remainder(strip) * kStripColumns;
  }

 private:
  int tokens_ = 0;
  int token_strips_ = 0;
  Divisor page_tokens_{};
  Divisor row_strips_{};
};

}  // namespace pagewarp
