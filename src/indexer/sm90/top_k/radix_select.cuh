// An exact radix select by a cluster: the least rank that a row keeps.
//
// Each pass counts the keys of the range that is still open, by their next 12 bits, and narrows the
// range to the bin where the count reaches `top`. It stops as soon as that bin is kept whole, which
// for scores that are not crowded takes two passes. Equal grades go on into their positions.
#pragma once

#include <cstdint>

#include "indexer/sm90/top_k/all_reduce.cuh"
#include "indexer/sm90/top_k/slice.cuh"
#include "runtime/sm90/scan.cuh"

namespace pagewarp::gpu::index {

inline constexpr int kDigitBits = 12;
inline constexpr int kBins = 1 << kDigitBits;

/// Where a histogram's running count reaches the keys that are wanted. Bin 0 has the best keys.
struct Cut {
  int bin;
  int before;  ///< The keys in better bins.
  int inside;
};

/// A CTA's counts. Each thread sums four bins, and each warp a group of them. One warp then finds
/// the cut, first among the groups and then among one group's bins.
struct Histogram {
  static constexpr int kLaneBins = sizeof(int4) / sizeof(int);
  static constexpr int kGroupBins = kWarpThreads * kLaneBins;
  static_assert(kBins == kTopKThreads * kLaneBins && kBins == kWarpThreads * kGroupBins);

  /// The last is for keys outside the range, which costs less than a branch around them.
  alignas(16) int bins[kBins + 1];

  PAGEWARP_DEVICE int4& bins_of(int thread) { return reinterpret_cast<int4*>(bins)[thread]; }
};

struct SelectMemory {
  Histogram histograms[2];  ///< One is cleared while the other is searched.
  int groups[kWarpThreads];
  Cut cut;
};

/// Every thread of the cluster makes each call.
class RadixSelect {
 public:
  PAGEWARP_DEVICE RadixSelect(SelectMemory& shared, AllReduce& over_cluster)
      : shared_(shared), over_cluster_(over_cluster) {
    shared.histograms[0].bins_of(threadIdx.x) = {};
    __syncthreads();
  }

  PAGEWARP_DEVICE indexer::Rank least_kept(const Slice& slice, int top) {
    wanted_ = top;
    const Grade grade = narrow(slice, [](Grade own, int) { return own; });
    if (wanted_ == 0) return indexer::Rank{grade} << 32;
    const uint32_t complement = narrow(slice, [grade](Grade own, int position) {
      return own == grade ? ~static_cast<uint32_t>(position) : 0;
    });
    return indexer::Rank{grade} << 32 | complement;
  }

 private:
  /// Returns the least word to keep. `wanted_` is then how many keys to keep of those that equal
  /// it, or 0 for all.
  template <class WordOf>
  PAGEWARP_DEVICE uint32_t narrow(const Slice& slice, WordOf word_of) {
    uint32_t highest = ~0U;
#pragma unroll 1
    for (int shift = 32 - kDigitBits;; shift = greater(shift - kDigitBits, 0)) {
      int* const bins = shared_.histograms[turn_].bins;
#pragma unroll 1
      for (int round = 0; slice.has_strip(round); ++round) {
        const Strip strip = slice.strip(round);
        PAGEWARP_UNROLL
        for (int i = 0; i < kLaneKeys; ++i) {
          // A word above the range wraps around, and so lands past the cut too.
          const uint32_t below = highest - word_of(strip.grades[i], strip.position(i));
          atomicAdd(&bins[min(below >> shift, kBins)], 1);
        }
      }
      const auto [bin, before, inside] = find_cut();
      highest -= static_cast<uint32_t>(bin) << shift;
      wanted_ -= before;
      if (wanted_ == inside) wanted_ = 0;
      if (wanted_ == 0 || shift == 0) return highest - ((1U << shift) - 1);
    }
  }

  /// Ends a pass, and clears the next one's histogram.
  PAGEWARP_DEVICE Cut find_cut() {
    Histogram& histogram = shared_.histograms[turn_];
    __syncthreads();
    shared_.groups[threadIdx.x / kWarpThreads] =
        __reduce_add_sync(kWholeWarp, sum_of(histogram.bins_of(threadIdx.x)));
    __syncthreads();

    if (warp_index() == 0) {
      const Crossing group = first_to_reach(over_cluster_(shared_.groups[lane_index()]), 0);
      const int4 bins = over_cluster_(histogram.bins_of(group.lane * kWarpThreads + lane_index()));
      const Crossing four = first_to_reach(sum_of(bins), group.before);
      Cut cut{group.lane * Histogram::kGroupBins + four.lane * Histogram::kLaneBins, four.before,
              bins.x};
      PAGEWARP_UNROLL
      for (const int next : {bins.y, bins.z, bins.w}) {
        if (cut.before + cut.inside < wanted_) cut = {cut.bin + 1, cut.before + cut.inside, next};
      }
      if (lane_index() == four.lane) shared_.cut = cut;
    }
    shared_.histograms[turn_ ^= 1].bins_of(threadIdx.x) = {};
    __syncthreads();
    return from_lane(shared_.cut, 0);
  }

  PAGEWARP_DEVICE static int sum_of(int4 bins) { return bins.x + bins.y + bins.z + bins.w; }

  struct Crossing {
    int lane;
    int before;
  };

  /// Among the lanes' counts, which follow `before` keys.
  PAGEWARP_DEVICE Crossing first_to_reach(int count, int before) const {
    const bool falls_short = before + warp_prefix(count) + count < wanted_;
    return {__popc(__ballot_sync(kWholeWarp, falls_short)),
            before + __reduce_add_sync(kWholeWarp, falls_short ? count : 0)};
  }

  SelectMemory& shared_;
  AllReduce& over_cluster_;
  int wanted_ = 0;
  int turn_ = 0;
};

}  // namespace pagewarp::gpu::index
