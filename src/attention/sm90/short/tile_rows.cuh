// A forward tile's rows in `q`, `out` and the LSE. The kernel is bound by its instructions, so they
// are located once, for the first KV head, and each other head is one stride further.
#pragma once

#include <cstdint>

#include "attention/schedule/work_item.hpp"
#include "attention/sm90/common/runs.cuh"
#include "attention/sm90/common/softmax.cuh"
#include "attention/sm90/short/shapes.hpp"

namespace pagewarp::gpu::short_seq {

/// In shared memory.
class TileRows {
 public:
  PAGEWARP_DEVICE void locate(const Problem& problem, int row, QueryRow place) {
    queries_[row] = problem.q.row(place.slot, place.head);
    results_[row] = problem.out.row(place.slot, place.head);
    places_[row] = place;
  }

  /// By `cp.async`. Every thread makes the call.
  template <class View>
  PAGEWARP_DEVICE void load_queries(const Problem& problem, int kv_head, View tile) const {
    constexpr int kRowLanes = View::kColumns / kRunWidth;
    const int thread = fresh_thread_index();
    const int column = thread % kRowLanes * kRunWidth;
    const int64_t offset = problem.q.offset({}, kv_head * problem.group.value()) +
                           column * sizeof(typename View::Element);
    const uint32_t target = tile.address + View::offset(thread / kRowLanes, column);
    PAGEWARP_UNROLL
    for (int row = 0; row < kSide; row += kWarpgroupThreads / kRowLanes) {
      ptx::cp_async_16(target + View::offset(row, 0), queries_[row + thread / kRowLanes] + offset,
                       column >= problem.q.width);
    }
  }

  /// Writes the first `rows` of the tile.
  template <class T, int kWidth>
  PAGEWARP_DEVICE void write(const Problem& problem, int kv_head, int rows,
                             const Accumulator<kWidth>& output,
                             const PerRow<RowTotal>& totals) const {
    const int first_head = kv_head * problem.group.value();
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      const int row = fresh_fragment_row(r);
      const int head = first_head + places_[row].head;
      const RowResult result = finish_row<T>(problem, totals.of[r], head);
      if (problem.lse.data != nullptr) {
        ptx::store_if(row < rows && fresh_lane_index() % kQuadThreads == 0,
                      &problem.lse.at(places_[row].slot, head), result.lse);
      }
      store_runs<T>(results_[row] + problem.out.offset({}, first_head),
                    row < rows ? problem.out.width : 0, output, r, result.factor);
    }
  }

 private:
  const char* queries_[kSide];
  char* results_[kSide];
  QueryRow places_[kSide];
};

}  // namespace pagewarp::gpu::short_seq
