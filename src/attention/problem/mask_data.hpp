// A `CustomMask` that has passed the host's checks. Whatever its tensors hold, nothing here reads
// outside them. Both back ends and both passes see it through `MaskRow`.
#pragma once

#include <cstdint>

#include "pagewarp/custom_mask.hpp"
#include "pagewarp/device/sequence_extents.hpp"

namespace pagewarp {

/// A bit for each of 32 neighbouring keys or blocks, from the lowest on.
inline constexpr int kWordBits = 32;

/// Those of the first 32 that `range` holds.
PAGEWARP_HOST_DEVICE uint32_t bits_of(Range range) {
  const auto below = [](int n) {
#ifdef __CUDA_ARCH__
    return __funnelshift_lc(~0U, 0, greater(n, 0));
#else
    return static_cast<uint32_t>((uint64_t{1} << clamped(n, 0, kWordBits)) - 1);
#endif
  };
  return below(range.end) & ~below(range.begin);
}

/// The 32 bits from `first` on of a string whose words `word(index)` gives.
template <class Word>
PAGEWARP_HOST_DEVICE uint32_t bits_from(int first, Word word) {
  const unsigned index = static_cast<unsigned>(first) / kWordBits;
  const unsigned shift = static_cast<unsigned>(first) % kWordBits;
  const uint32_t low = word(index);
  return shift == 0 ? low : low >> shift | word(index + 1) << (kWordBits - shift);
}

/// Strides count elements, and are 0 along an axis that is shared.
struct MaskStrides {
  int64_t entry = 0;
  int64_t head = 0;
  int64_t row = 0;

  PAGEWARP_HOST_DEVICE int64_t offset(int in_batch, int of_head, int in_rows) const {
    return in_batch * entry + of_head * head + in_rows * row;
  }
};

struct alignas(8) MaskInterval {
  int32_t begin;
  int32_t end;
};

struct MaskData {
  const int32_t* intervals = nullptr;  ///< Null for no custom mask.
  MaskStrides interval_strides{};
  int count = 0;          ///< Of a row's intervals.
  bool by_token = false;  ///< A row is a token of the packed queries, and not of its sequence.
  int queries = 0;
  int keys = 0;

  const int32_t* blocks = nullptr;
  MaskStrides block_strides{};
  const uint32_t* bitmaps = nullptr;
  int bitmap_count = 0;

  const uint32_t* seen = nullptr;
  int64_t seen_stride = 0;

  PAGEWARP_HOST_DEVICE explicit operator bool() const { return intervals != nullptr; }

  PAGEWARP_HOST_DEVICE bool differs_by_head() const {
    return interval_strides.head != 0 || block_strides.head != 0;
  }

  /// Whether no query of the sequence sees `key`, as far as the mask tells.
  PAGEWARP_HOST_DEVICE bool is_dead(int entry, int key) const {
    if (key >= keys) return true;
    return seen != nullptr &&
           (seen[entry * seen_stride + key / kWordBits] >> key % kWordBits & 1) == 0;
  }
};

/// The keys that one query sees in one head.
class MaskRow {
 public:
  /// `allowed` is what the call's lengths, window and chunks leave it. It may be empty.
  PAGEWARP_HOST_DEVICE MaskRow(const MaskData& mask, int entry, Extent queries, int query, int head,
                               Range allowed)
      : mask_(mask) {
    int row = mask.by_token ? queries.offset + query : query;
    const bool exists = row < mask.queries && !allowed.empty();
    if (!exists) row = 0;
    allowed_ = exists ? Range{allowed.begin, lesser(allowed.end, mask.keys)} : Range{0, 0};
    intervals_ = mask.intervals + mask.interval_strides.offset(entry, head, row);
    blocks_ = mask.blocks + mask.block_strides.offset(entry, head, row / kMaskBlock);
    in_block_ = row % kMaskBlock;
  }

  /// For `index` below the mask's `count`. It lies among the sequence's keys, or is empty.
  PAGEWARP_HOST_DEVICE Range interval(int index) const {
    const MaskInterval given = reinterpret_cast<const MaskInterval*>(intervals_)[index];
    return {clamped(given.begin, allowed_.begin, allowed_.end),
            clamped(given.end, allowed_.begin, allowed_.end)};
  }

  /// The entry of the mask's `blocks` for the keys from `index * kMaskBlock` on. It is one of the
  /// two constants, or names a bitmap.
  PAGEWARP_HOST_DEVICE int block(unsigned index) const {
    if (index >= static_cast<unsigned>(ceil_div(mask_.keys, kMaskBlock))) return kMaskHidesBlock;
    const int entry = blocks_[index];
    return entry >= kMaskShowsBlock && entry < mask_.bitmap_count ? entry : kMaskHidesBlock;
  }

  /// Which of the 32 keys from `first` on it sees.
  PAGEWARP_HOST_DEVICE uint32_t visible(int first) const {
    const uint32_t shown =
        mask_.blocks == nullptr ? ~0U : bits_from(first, [&](unsigned i) { return word(i); });
    uint32_t covered = 0;
    for (int i = 0; i < mask_.count; ++i) {
      const Range keys = interval(i);
      covered |= bits_of({keys.begin - first, keys.end - first});
    }
    return covered & shown;
  }

 private:
  static constexpr int kBlockWords = kMaskBlock / kWordBits;

  PAGEWARP_HOST_DEVICE uint32_t word(unsigned index) const {
    const int entry = block(index / kBlockWords);
    if (entry < 0) return entry == kMaskShowsBlock ? ~0U : 0;
    return mask_
        .bitmaps[(int64_t{entry} * kMaskBlock + in_block_) * kBlockWords + index % kBlockWords];
  }

  const MaskData& mask_;
  const int32_t* intervals_;
  const int32_t* blocks_;
  Range allowed_;
  int in_block_;
};

}  // namespace pagewarp
