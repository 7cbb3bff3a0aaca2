// The order of keys. No two of a row are equal in it, so the top-k is one set, however it is found.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "pagewarp/device/portable.hpp"

namespace pagewarp::indexer {

/// A score's bits, in the order of the scores. NaN is 0.
using Grade = uint32_t;

PAGEWARP_HOST_DEVICE Grade grade_of(float score) {
  constexpr uint32_t kSign = uint32_t{1} << 31;
  score += 0.F;  // Makes -0 equal to 0.
  uint32_t bits = 0;
  std::memcpy(&bits, &score, sizeof(bits));
  if (std::isnan(score)) return 0;
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}

/// Higher is better: the grade, above the position's complement.
using Rank = uint64_t;

PAGEWARP_HOST_DEVICE Rank rank_at(Grade grade, int position) {
  return Rank{grade} << 32 | ~static_cast<uint32_t>(position);
}

inline Rank rank_of(float score, int position) { return rank_at(grade_of(score), position); }

inline int position_of(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

}  // namespace pagewarp::indexer
