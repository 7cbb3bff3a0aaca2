// Normalises finished rows and writes them, with their LSE, straight from the registers.
//
// No shared memory is used, so the next tile's loads never wait for this tile's stores, and the
// rows may end anywhere: TMA could clip a store to the tensor but not to the sequence.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "attention/softmax.cuh"
#include "pagewarp/device/fragment.cuh"
#include "plan/work_item.hpp"

namespace pagewarp::gpu {

struct RowResult {
  float factor;  ///< What normalises the row's sums; 0 for a row that comes out as zeros.
  float lse;
};

PAGEWARP_DEVICE float natural_exp(float x) { return ptx::exp2(x * std::numbers::log2e_v<float>); }
PAGEWARP_DEVICE float natural_log(float x) { return ptx::log2(x) * std::numbers::ln2_v<float>; }

template <class T>
PAGEWARP_DEVICE RowResult finish_row(const Problem& problem, RowTotal total, int head) {
  const bool empty = total.sum == 0;
  float lse = total.reference + natural_log(total.sum);
  if (problem.sinks != nullptr) {
    const float sink = problem.sinks_dtype == DType::float32
                           ? static_cast<const float*>(problem.sinks)[head]
                           : static_cast<float>(static_cast<const T*>(problem.sinks)[head]);
    total.sum += natural_exp(sink - total.reference);
    const float both = fmaxf(lse, sink) + natural_log(1 + natural_exp(-fabsf(lse - sink)));
    lse = empty ? sink : both;
  }
  return {empty ? 0 : ptx::reciprocal(total.sum), lse};
}

/// `first_row` is the warpgroup's first row within the item's tile.
template <class T, int kWidth>
PAGEWARP_DEVICE void write_rows(const Problem& problem, const WorkItem& item, int first_row,
                                const Accumulator<kWidth>& output, const PerRow<RowTotal>& totals) {
  constexpr int kRunWidth = sizeof(uint4) / sizeof(T);
  static_assert(kWidth % (kQuadThreads * kRunWidth) == 0);
  const int quad_lane = lane_index() % kQuadThreads;

  float factors[kRowsPerThread];
  uint4* runs[kRowsPerThread];  // This lane writes every fourth run of its rows.
  int widths[kRowsPerThread];   // From its first run to the row's end.
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    const int row = first_row + fragment_row(r);
    const QueryRow place = item.locate(problem, row);
    const RowTotal total = row < item.used_rows(problem) ? totals.of[r] : RowTotal{-INFINITY, 0};
    const RowResult result = finish_row<T>(problem, total, place.head);
    const bool reserved = row < item.reserved_rows(problem);
    if (problem.lse.data != nullptr) {
      ptx::store_if(reserved && quad_lane == 0, &problem.lse.at(place.slot, place.head),
                    result.lse);
    }
    factors[r] = result.factor;
    runs[r] = reinterpret_cast<uint4*>(problem.out.row(place.slot, place.head)) + quad_lane;
    widths[r] = reserved ? problem.out.width - quad_lane * kRunWidth : 0;
  }

  PAGEWARP_UNROLL
  for (int run = 0; run < kWidth / kRunWidth; run += kQuadThreads) {
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      uint32_t words[kQuadThreads];
      PAGEWARP_UNROLL
      for (int i = 0; i < kQuadThreads; ++i) {
        const int c = 2 * (run + i);
        words[i] = ptx::pack<T>(output(r, c) * factors[r], output(r, c + 1) * factors[r]);
      }
      quad_transpose(words);
      // An empty row is stored as zeros, since a NaN among its sums would survive the factor.
      const bool inside = run * kRunWidth < widths[r];
      ptx::store_if(inside && factors[r] != 0, runs[r] + run,
                    uint4{words[0], words[1], words[2], words[3]});
      ptx::store_if(inside && factors[r] == 0, runs[r] + run, uint4{});
    }
  }
}

}  // namespace pagewarp::gpu
