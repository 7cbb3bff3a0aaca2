// The order of keys. No two of a row are equal in it, so the top-k is one set, however it is found.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace pagewarp::indexer {

/// Higher is better: the score's bits, in the order of the scores, above the position's complement.
using Rank = uint64_t;

inline Rank rank_of(float score, int position) {
  constexpr uint32_t kSign = uint32_t{1} << 31;
  const auto bits = std::bit_cast<uint32_t>(score + 0.F);  // The sum makes -0 equal to 0.
  const uint32_t ordered = (bits & kSign) != 0 ? ~bits : bits | kSign;
  return Rank{std::isnan(score) ? 0 : ordered} << 32 | ~static_cast<uint32_t>(position);
}

inline int position_of(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

}  // namespace pagewarp::indexer
