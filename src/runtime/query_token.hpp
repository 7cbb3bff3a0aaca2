// From the number of a token in a batch of queries, dense or packed, to its place and its sequence.
#pragma once

#include <cstdint>

#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/device/sequence_extents.hpp"

namespace pagewarp {

struct QueryToken {
  Slot slot;       ///< In the tensor of queries.
  int entry = 0;   ///< Its sequence, if it is in use.
  int index = 0;   ///< Within that sequence.
  int length = 0;  ///< That sequence's queries, or 0 if the token is padding.

  /// `number` counts all tokens of the tensor, whose offsets rise.
  PAGEWARP_HOST_DEVICE static QueryToken at(const SequenceExtents& queries, int batch,
                                            int64_t number) {
    const Slot slot{static_cast<int>(number / queries.capacity),
                    static_cast<int>(number % queries.capacity)};
    return at(queries, batch, slot);
  }

  PAGEWARP_HOST_DEVICE static QueryToken at(const SequenceExtents& queries, int batch, Slot slot) {
    if (batch == 0) return {.slot = slot};
    const bool packed = queries.packing == Packing::packed;
    const int entry = packed ? queries.entry_at(slot.token, batch) : slot.page;
    const Extent extent = queries[entry];
    const int index = slot.token - extent.offset;
    return {slot, entry, index, Range{0, extent.length}.contains(index) ? extent.length : 0};
  }

  PAGEWARP_HOST_DEVICE bool is_used() const { return length > 0; }
};

}  // namespace pagewarp
