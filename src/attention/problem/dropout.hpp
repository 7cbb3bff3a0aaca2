// Which weights dropout keeps. The pattern is a function of the seed and of each weight's sequence,
// head, query and key, so every pass and back end makes it again, whatever its tiles.
//
// One draw of Philox gives 128 bits for a *patch* of 16 neighbouring keys. They are read as eight
// bit planes, so that one logical operation takes all of a patch's comparisons a bit further.
#pragma once

#include <cstdint>

#include "pagewarp/device/portable.hpp"

namespace pagewarp {

struct PhiloxWords {
  uint32_t at[4];
};

/// Philox-4x32 (Salmon et al., 2011), with the seven rounds that they found to pass BigCrush.
PAGEWARP_HOST_DEVICE PhiloxWords philox(uint64_t seed, PhiloxWords counter) {
  auto low_key = static_cast<uint32_t>(seed);
  auto high_key = static_cast<uint32_t>(seed >> 32);
  for (int round = 0; round < 7; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.at[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * counter.at[2];
    counter = {{static_cast<uint32_t>(second >> 32) ^ counter.at[1] ^ low_key,
                static_cast<uint32_t>(second),
                static_cast<uint32_t>(first >> 32) ^ counter.at[3] ^ high_key,
                static_cast<uint32_t>(first)}};
    low_key += 0x9E3779B9;
    high_key += 0xBB67AE85;
  }
  return counter;
}

inline constexpr int kPatchKeys = 16;

struct Patch {
  int entry;
  int head;
  int query;
  int index;  ///< Its first key over `kPatchKeys`.
};

class Dropout {
 public:
  Dropout() = default;

  /// `rate` is rounded to a multiple of 2^-16.
  Dropout(float rate, const int64_t* seed) : seed_(seed), scale_(rate < 1 ? 1 / (1 - rate) : 0) {
    const int threshold =
        lesser(static_cast<int>(rate * (2 << kPlanes) + 1) / 2, (1 << kPlanes) - 1);
    for (int bit = 0; bit < kPlanes; ++bit) threshold_[bit] = (threshold >> bit & 1) != 0 ? ~0U : 0;
  }

  PAGEWARP_HOST_DEVICE explicit operator bool() const { return seed_ != nullptr; }
  /// It lies in the memory of the call's device.
  PAGEWARP_HOST_DEVICE uint64_t seed() const { return *seed_; }
  /// Of the weights that are kept.
  PAGEWARP_HOST_DEVICE float scale() const { return scale_; }

  /// A bit for each key of `low`, and then of `high`. A weight is kept if its 16-bit number is at
  /// least the threshold. The draw gives the upper 8 bits. The lower ones, which only settle a tie,
  /// are those of the key 8 places away, in reverse.
  PAGEWARP_HOST_DEVICE uint32_t kept(uint64_t seed, Patch low, Patch high) const {
    const PhiloxWords first = draw(seed, low);
    const PhiloxWords second = draw(seed, high);
    uint32_t at_least = ~0U;
    for (int bit = 0; bit < kPlanes; ++bit) {
      const bool settles_tie = bit < kPlanes / 2;
      const int plane = settles_tie ? kPlanes / 2 - 1 - bit : bit - kPlanes / 2;
      const uint32_t own =
          halves(first.at[plane / 2], second.at[plane / 2], plane % 2, settles_tie);
      at_least = (at_least & own) | (~threshold_[bit] & (at_least | own));
    }
    return at_least;
  }

 private:
  static constexpr int kPlanes = 16;

  PAGEWARP_HOST_DEVICE static PhiloxWords draw(uint64_t seed, Patch patch) {
    return philox(seed, {{static_cast<uint32_t>(patch.entry), static_cast<uint32_t>(patch.index),
                          static_cast<uint32_t>(patch.head), static_cast<uint32_t>(patch.query)}});
  }

  /// Half `half` of `low` and of `high`, side by side, perhaps with the two bytes of each swapped.
  PAGEWARP_HOST_DEVICE static uint32_t halves(uint32_t low, uint32_t high, int half, bool swapped) {
#ifdef __CUDA_ARCH__
    return __byte_perm(low, high, (swapped ? 0x4501 : 0x5410) + half * 0x2222);
#else
    const uint32_t both = (low >> 16 * half & 0xFFFF) | high >> 16 * half << 16;
    return swapped ? (both & 0x00FF00FF) << 8 | (both >> 8 & 0x00FF00FF) : both;
#endif
  }

  const int64_t* seed_ = nullptr;
  float scale_ = 1;
  uint32_t threshold_[kPlanes]{};  ///< Each bit of it, in all of a word's.
};

}  // namespace pagewarp
