// Walks the keys of the rows whose LSE is too coarse (problem/far_rows.hpp). A warp has eight rows
// of one head, a quad for each, and multiplies them by eight keys at a time.
#pragma once

#include <cmath>

#include "attention/sm90/backward/launch.hpp"
#include "attention/sm90/backward/rows.cuh"
#include "attention/sm90/flex/alibi.cuh"
#include "pagewarp/device/fragment.cuh"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gpu::bwd {

/// Products of the warp's eight rows `a` by its eight rows `b`, of which each quad gives one. The
/// tensor cores sum them in the same steps as the main kernel's, so that both round alike. Lane i
/// of a quad gets those of the quad's `a` with rows 2i and 2i + 1 of `b`.
template <class T>
PAGEWARP_DEVICE float2 row_products(const char* a, const char* b, int width) {
  constexpr int kStep = 16;
  constexpr int kLaneColumns = kStep / kQuadThreads;
  float2 sums{};
  for (int first = 0; first < width; first += kSlab) {
    PAGEWARP_UNROLL
    for (int step = 0; step < kSlab; step += kStep) {
      const int i = (first + step) / kLaneColumns + lane_index() % kQuadThreads;
      const auto columns = [&](const char* row) {
        return i * kLaneColumns < width ? reinterpret_cast<const uint2*>(row)[i] : uint2{};
      };
      ptx::mma_8x8x16<T>(sums, columns(a), columns(b));
    }
  }
  return sums;
}

/// A row's greatest score, and its sum of weights relative to that.
struct Peak {
  float score = -INFINITY;
  float sum = 0;

  PAGEWARP_DEVICE void join(Peak other, const LogitMap& map) {
    const float top = fmaxf(score, other.score);
    const auto weigh = [&](Peak part) {
      return part.score == top ? part.sum
                               : part.sum * ptx::exp2(__fsub_rn(part.score, top) * map.outer_log2);
    };
    *this = {top, weigh(*this) + weigh(other)};
  }
};

/// The whole warp makes the call. The result is of no use unless `wanted`.
template <class T, bool kFlex>
PAGEWARP_DEVICE Peak find_peak(const Call& call, const RowPlace& place, bool wanted) {
  constexpr int kKeys = kWarpThreads / kQuadThreads;
  const BackwardProblem& problem = call.problem;
  const Sequence own = sequence_at(problem, problem.queries, place.slot);
  const int index = place.slot.token - own.queries.offset;
  const Range seen = problem.mask.visible(index, own.queries.length, own.keys);
  const char* query = problem.q.row(place.slot, place.head);

  Peak peak;
  // A round for each sequence that the rows belong to.
  while (const unsigned waiting = __ballot_sync(kWholeWarp, wanted)) {
    const int leader = __ffs(waiting) - 1;
    const bool joins = from_lane(own.entry, leader) == own.entry && wanted;
    const Slot origin = from_lane(Slot{own.cache_row, own.key_offset}, leader);
    const int end = __reduce_max_sync(kWholeWarp, joins ? seen.end : 0);
#pragma unroll 1
    for (int first = from_lane(seen.begin, leader); first < end; first += kKeys) {
      const Slot slot{origin.page,
                      origin.token + lesser(first + lane_index() / kQuadThreads, end - 1)};
      const float2 scores = row_products<T>(
          query, problem.k.row(slot, problem.group.quotient(place.head)), problem.k.width);
      const auto add = [&](float score, int key) {
        if (!joins || !seen.contains(key)) return;
        if (kFlex && problem.custom &&
            (own.mask_row(problem, index, place.head).visible(key) & 1) == 0) {
          return;
        }
        score = __fmul_rn(score, call.logits.inner);
        if (kFlex && problem.alibi) {
          score = flex::AlibiBias(problem, call.logits, own.entry, place.head)
                      .added_to(score, static_cast<float>(own.position_of(index) - key));
        }
        peak.join({score, 1}, call.logits);
      };
      add(scores.x, first + 2 * place.lane);
      add(scores.y, first + 2 * place.lane + 1);
    }
    wanted &= !joins;
  }

  for (int distance = 1; distance < kQuadThreads; distance *= 2) {
    peak.join(from_lane(peak, lane_index() ^ distance), call.logits);
  }
  return peak;
}

}  // namespace pagewarp::gpu::bwd
