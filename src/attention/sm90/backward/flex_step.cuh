// What a custom mask, ALiBi and dropout do to one step's transposed scores.
//
// The mask and dropout both give a query's bits for neighbouring keys. So each lane makes those of
// two queries for its warp's 16 keys, and the lanes then exchange them.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/schedule/backward_queue.hpp"
#include "attention/sm90/flex/alibi.cuh"
#include "pagewarp/device/fragment.cuh"

namespace pagewarp::gpu::bwd {

/// Where a warp's scores lie.
struct WarpScores {
  const Sequence& sequence;
  int head;
  int first_query;
  int first_key;
};

/// A bit for each of a thread's scores.
template <int kQueries>
class ScoreBits {
 public:
  /// All are set.
  PAGEWARP_DEVICE ScoreBits() {
    PAGEWARP_UNROLL
    for (uint32_t& word : words_) word = ~0U;
  }

  /// `of_pair(query)` has 16 bits for that query of the sequence, and then 16 for the next.
  template <class OfPair>
  PAGEWARP_DEVICE ScoreBits(int first_query, OfPair of_pair) {
    const int lane = fresh_lane_index();
    PAGEWARP_UNROLL
    for (int word = 0; word < kWords; ++word) {
      const uint32_t made = of_pair(first_query + word * kWordQueries + 2 * lane);
      words_[word] = 0;
      PAGEWARP_UNROLL
      for (int pair = 0; pair < lesser(kQueries, kWordQueries) / 8; ++pair) {
        const uint32_t got =
            __shfl_sync(kWholeWarp, made, pair * kQuadThreads + lane % kQuadThreads);
        words_[word] |= (got >> lane / kQuadThreads & 0x01010101) << pair;
      }
    }
  }

  /// Sets the elements whose bit is clear to `otherwise`.
  PAGEWARP_DEVICE void select(Accumulator<kQueries>& block, float otherwise) const {
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      PAGEWARP_UNROLL
      for (int c = 0; c < block.kColumnsPerThread; ++c) {
        const uint32_t bit = 1U << (c / 2 % 8 + 8 * r + 16 * (c % 2));
        if ((words_[c / 16] & bit) == 0) block(r, c) = otherwise;
      }
    }
  }

  /// The same for rounded elements, two at a time, with 0.
  template <class T>
  PAGEWARP_DEVICE void select(RegisterTile<T, kQueries>& block) const {
    constexpr uint32_t kSignsOfEvenBytes = 0xAA88;
    PAGEWARP_UNROLL
    for (int c = 0; c < Accumulator<kQueries>::kColumnsPerThread; c += 2) {
      const uint32_t on_top = words_[c / 16] << (7 - c / 2 % 8);
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        block.pairs[c + r] &= ptx::permute_bytes(on_top, kSignsOfEvenBytes + 0x1111 * r);
      }
    }
  }

 private:
  static constexpr int kWordQueries = 2 * kWarpThreads;
  static constexpr int kWords = ceil_div(kQueries, kWordQueries);

  uint32_t words_[kWords];
};

template <int kQueries>
PAGEWARP_DEVICE ScoreBits<kQueries> visible_scores(const Problem& problem, WarpScores place) {
  return {place.first_query, [&](int query) {
            const auto row = [&](int i) {
              return place.sequence.mask_row(problem, query + i, place.head);
            };
            const auto [low, high] =
                MaskRow::visible_to_both(row(0), place.first_key, row(1), place.first_key);
            return __byte_perm(low, high, 0x5410);
          }};
}

/// Under a window a block may begin inside a patch, and the warp's keys then lie in two.
template <int kQueries>
PAGEWARP_DEVICE ScoreBits<kQueries> kept_weights(const Problem& problem, WarpScores place) {
  const uint64_t seed = problem.dropout.seed();
  return {place.first_query, [&](int query) {
            const int shift = place.first_key % kPatchKeys;
            const uint32_t of_first = (0xFFFFU >> shift) * 0x10001;
            const auto draw = [&](int later) {
              const auto patch = [&](int i) {
                return Patch{place.sequence.entry, place.head, query + i,
                             place.first_key / kPatchKeys + later};
              };
              return problem.dropout.kept(seed, patch(0), patch(1));
            };
            const uint32_t first = draw(0);
            if (shift == 0) [[likely]]
              return first;
            return (first >> shift & of_first) | (draw(1) << (kPatchKeys - shift) & ~of_first);
          }};
}

template <int kQueries>
PAGEWARP_DEVICE void add_alibi(Accumulator<kQueries>& scores, const Problem& problem,
                               const LogitMap& map, WarpScores place) {
  const flex::AlibiBias bias(problem, map, place.sequence.entry, place.head);
  const auto distance =
      static_cast<float>(place.sequence.position_of(place.first_query + fragment_column(0)) -
                         place.first_key - fresh_lane_index() / kQuadThreads);
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    PAGEWARP_UNROLL
    for (int c = 0; c < scores.kColumnsPerThread; ++c) {
      scores(r, c) =
          bias.added_to(scores(r, c), distance + static_cast<float>(c / 2 * 8 + c % 2 - 8 * r));
    }
  }
}

}  // namespace pagewarp::gpu::bwd
