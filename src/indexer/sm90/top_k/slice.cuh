// A CTA's part of a row's grades. It reads them several times, all but the first mostly from L1.
#pragma once

#include "indexer/sm90/launch.hpp"
#include "pagewarp/device/warp.cuh"

namespace pagewarp::gpu::index {

inline constexpr int kTopKThreads = 1024;

/// A warp reads a strip of four blocks at a time, and each lane four neighbours in every block.
inline constexpr int kStripBlocks = 4;
inline constexpr int kStripKeys = kStripBlocks * kBlockKeys;
inline constexpr int kLaneRun = kBlockKeys / kWarpThreads;
inline constexpr int kLaneKeys = kStripBlocks * kLaneRun;

/// A lane's keys in a strip. Those past the row's end have grade 0, so they lose to all of its own.
struct Strip {
  int first;
  alignas(16) Grade grades[kLaneKeys];

  PAGEWARP_DEVICE static int offset(uint32_t i) {
    return i / kLaneRun * (kBlockKeys - kLaneRun) + i;
  }
  PAGEWARP_DEVICE int position(int i) const { return first + offset(i); }

  /// A bit for each key of that rank or more.
  PAGEWARP_DEVICE uint32_t at_least(indexer::Rank rank) const {
    const auto bits_where = [](auto holds) {
      uint32_t bits = 0;
      PAGEWARP_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) {
        if (holds(i)) bits |= 1 << i;
      }
      return bits;
    };
    const Grade grade = rank >> 32;
    if (rank == indexer::Rank{grade} << 32) [[likely]] {
      return bits_where([&](int i) { return grades[i] >= grade; });
    }
    return bits_where([&](int i) { return indexer::rank_at(grades[i], position(i)) >= rank; });
  }
};

class Slice {
 public:
  /// Part `rank` of `parts`.
  PAGEWARP_DEVICE Slice(const Grade* grades, int keys, int rank, Divisor parts) : grades_(grades) {
    const int strips = ceil_div(keys, kStripKeys);
    keys_ = {parts.quotient(strips * rank) * kStripKeys,
             lesser(parts.quotient(strips * (rank + 1)) * kStripKeys,
                    ceil_div(keys, kBlockKeys) * kBlockKeys)};
  }

  /// The CTA's warps take a strip each in every round.
  PAGEWARP_DEVICE int rounds() const { return ceil_div(keys_.size(), kRoundKeys); }
  PAGEWARP_DEVICE bool has_strip(int round) const { return start(round) < keys_.end; }
  PAGEWARP_DEVICE int first_of_lane(int round) const {
    return start(round) + lane_index() * kLaneRun;
  }

  PAGEWARP_DEVICE Strip strip(int round) const {
    Strip strip{.first = first_of_lane(round), .grades = {}};
    PAGEWARP_UNROLL
    for (int i = 0; i < kLaneKeys; i += kLaneRun) {
      if (strip.position(i) >= keys_.end) continue;
      reinterpret_cast<uint4&>(strip.grades[i]) =
          *reinterpret_cast<const uint4*>(grades_ + strip.position(i));
    }
    return strip;
  }

 private:
  static constexpr int kRoundKeys = kTopKThreads / kWarpThreads * kStripKeys;

  PAGEWARP_DEVICE int start(int round) const {
    return keys_.begin + round * kRoundKeys + warp_ * kStripKeys;
  }

  const Grade* grades_;
  int warp_ = warp_index();
  Range keys_;
};

}  // namespace pagewarp::gpu::index
