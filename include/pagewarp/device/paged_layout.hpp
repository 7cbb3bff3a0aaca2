// From a token of a sequence to its place in memory. Host and device.
#pragma once

#include <cstdint>

#include "pagewarp/device/divisor.hpp"
#include "pagewarp/device/portable.hpp"

namespace pagewarp {

/// A physical place: a page of the pool, and a token within it.
struct Slot {
  int page;
  int token;
};

/// Maps (sequence, token) to a slot. Without `ids`, a sequence is the one large page of the same
/// number, which is how dense and packed tensors take the same code path as a paged cache.
struct PageTable {
  const int32_t* ids = nullptr;
  int64_t row_stride = 0;
  Divisor page_size{};

  /// Only with `ids`.
  PAGEWARP_HOST_DEVICE const int32_t* entry(int sequence, int token) const {
    return ids + sequence * row_stride + static_cast<uint32_t>(page_size.quotient(token));
  }

  /// The id is returned as found. The loaders read a page outside the pool as zeros.
  PAGEWARP_HOST_DEVICE int page_of(int sequence, int token) const {
    return ids == nullptr ? sequence : *entry(sequence, token);
  }

  PAGEWARP_HOST_DEVICE int place_in_page(int token) const {
    return token - page_size.quotient(token) * (ids == nullptr ? 0 : page_size.value());
  }

  PAGEWARP_HOST_DEVICE Slot locate(int sequence, int token) const {
    return {page_of(sequence, token), place_in_page(token)};
  }
};

/// A [pages, page_size, heads, width] tensor whose last axis is contiguous. Strides count bytes.
struct PagedTensor {
  char* data = nullptr;
  int pages = 0;
  int page_size = 0;
  int heads = 0;
  int width = 0;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  PAGEWARP_HOST_DEVICE int64_t tokens() const { return int64_t{pages} * page_size; }
  PAGEWARP_HOST_DEVICE bool has_rows() const { return pages > 0 && page_size > 0; }
  PAGEWARP_HOST_DEVICE bool holds(int page) const { return Range{0, pages}.contains(page); }

  PAGEWARP_HOST_DEVICE int64_t offset(Slot slot, int head) const {
    // None is negative, and an unsigned index halves the instructions of a 64-bit product.
    const auto times = [](int index, int64_t stride) {
      return static_cast<uint32_t>(index) * static_cast<uint64_t>(stride);
    };
    return static_cast<int64_t>(times(head, head_stride) + times(slot.page, page_stride) +
                                times(slot.token, token_stride));
  }

  PAGEWARP_HOST_DEVICE char* row(Slot slot, int head) const { return data + offset(slot, head); }
};

/// The virtual coordinate of a tile's first element, and the sequence's tokens that may be read.
/// Rows of the tile outside `live` become zeros, and their table entries are never read.
struct TileOrigin {
  int sequence;
  int token;
  int head;
  int column;
  Range live;
};

}  // namespace pagewarp
