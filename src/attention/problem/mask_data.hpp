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

  /// A word of the sequence's `seen`. Its bits past the mask's keys may be anything.
  PAGEWARP_HOST_DEVICE uint32_t seen_word(int entry, unsigned index) const {
    const uint32_t* word = seen + entry * seen_stride + index;
    const auto first_key = static_cast<int>(index * kWordBits);
    return seen != nullptr && first_key < keys ? *word : ~0U;
  }

  /// Whether no query of the sequence sees `key`, as far as the mask tells.
  PAGEWARP_HOST_DEVICE bool is_dead(int entry, int key) const {
    return key >= keys || (seen_word(entry, key / kWordBits) >> key % kWordBits & 1) == 0;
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
    if (!mask) allowed_ = allowed;
    intervals_ = mask.intervals + mask.interval_strides.offset(entry, head, row);
    blocks_ = mask.blocks + mask.block_strides.offset(entry, head, row / kMaskBlock);
    in_block_ = row % kMaskBlock;
  }

  /// For `index` below the mask's `count`. It lies among the sequence's keys, or is empty.
  PAGEWARP_HOST_DEVICE Range interval(int index) const {
    const auto [begin, end] = given(index);
    return {clamped(begin, allowed_.begin, allowed_.end),
            clamped(end, allowed_.begin, allowed_.end)};
  }

  /// The entry of the mask's `blocks` for the keys from `index * kMaskBlock` on. It is one of the
  /// two constants, or names a bitmap.
  PAGEWARP_HOST_DEVICE int block(unsigned index) const {
    const unsigned columns = ceil_div(mask_.keys, kMaskBlock);
    if (index >= columns) return kMaskHidesBlock;
    const int entry = blocks_[index];
    return entry >= kMaskShowsBlock && entry < mask_.bitmap_count ? entry : kMaskHidesBlock;
  }

  struct TwoWords {
    uint32_t first;
    uint32_t second;
  };

  /// Which of the 32 keys from `first` on it sees. Without a custom mask, all that it is allowed.
  PAGEWARP_HOST_DEVICE uint32_t visible(int first) const {
    return visible_to_both(*this, first, *this, first).first;
  }

  /// `visible` twice, so that the trips to memory overlap.
  PAGEWARP_HOST_DEVICE static TwoWords visible_to_both(const MaskRow& a, int first_of_a,
                                                       const MaskRow& b, int first_of_b) {
    TwoWords shown{~0U, ~0U};
    if (a.mask_.blocks != nullptr) shown = {a.shown(first_of_a), b.shown(first_of_b)};
    return cut_to_intervals(shown, a, first_of_a, b, first_of_b);
  }

  /// The first half of `visible`: what the blocks leave of word `index` of the keys, and of word
  /// `index | 1`. The result may still be on its way from memory.
  PAGEWARP_HOST_DEVICE TwoWords shown_words(unsigned index) const {
    const int entry = mask_.blocks == nullptr ? kMaskShowsBlock : block(index / kBlockWords);
    const uint32_t* bits = mask_.bitmaps + (int64_t{entry} * kMaskBlock + in_block_) * kBlockWords;
    const uint32_t all = entry == kMaskShowsBlock ? ~0U : 0;
    return {entry < 0 ? all : bits[index % kBlockWords],
            entry < 0 ? all : bits[index % kBlockWords | 1]};
  }

  /// The second half.
  PAGEWARP_HOST_DEVICE static TwoWords cut_to_intervals(TwoWords shown, const MaskRow& a,
                                                        int first_of_a, const MaskRow& b,
                                                        int first_of_b) {
    const auto bits = [](auto keys, int first) {
      return bits_of({greater(keys.begin, first) - first, greater(keys.end, first) - first});
    };
    const uint32_t unmasked = a.mask_ ? 0 : ~0U;
    TwoWords covered{unmasked, unmasked};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = 0; i < a.mask_.count; ++i) {
      covered.first |= bits(a.given(i), first_of_a);
      covered.second |= bits(b.given(i), first_of_b);
    }
    return {bits(a.allowed_, first_of_a) & covered.first & shown.first,
            bits(b.allowed_, first_of_b) & covered.second & shown.second};
  }

 private:
  static constexpr int kBlockWords = kMaskBlock / kWordBits;

  PAGEWARP_HOST_DEVICE MaskInterval given(int index) const {
    return reinterpret_cast<const MaskInterval*>(intervals_)[index];
  }

  /// What the blocks leave of the 32 keys from `first` on.
  PAGEWARP_HOST_DEVICE uint32_t shown(unsigned first) const {
    const unsigned shift = first % kWordBits;
    const auto word = [&](unsigned later) { return shown_words(first / kWordBits + later).first; };
    return shift == 0 ? word(0) : word(0) >> shift | word(1) << (kWordBits - shift);
  }

  const MaskData& mask_;
  const int32_t* intervals_;
  const int32_t* blocks_;
  Range allowed_;
  int in_block_;
};

}  // namespace pagewarp
