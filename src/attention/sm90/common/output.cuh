// Where an item's sums go: to `out` and the LSE, or to states. These stores are from the registers,
// so they need no shared memory, and the rows may end anywhere.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/schedule/work_item.hpp"
#include "attention/sm90/common/runs.cuh"
#include "attention/sm90/common/softmax.cuh"
#include "pagewarp/device/fragment.cuh"

namespace pagewarp::gpu {

/// Holds back the loads of a fold, which ptxas would issue all at once and spill. The widest
/// outputs leave a thread registers for 32 of them.
template <int kWidth>
class FoldThrottle {
 public:
  /// Call it with each sum as it is folded.
  PAGEWARP_DEVICE void note(float sum) {
    if constexpr (kWidth <= 192) return;
    bits_ |= __float_as_int(sum);
    if (++count_ % 32 == 0) zero_ = bits_ & static_cast<int>(blockIdx.z);
  }

  /// Add it to each address. The compiler cannot have it before the sums of the batch before.
  PAGEWARP_DEVICE int zero() const { return zero_; }

 private:
  int count_ = 0;
  int bits_ = 0;
  int zero_ = 0;
};

// In all of these, `first_row` is the warpgroup's first row within the item's tile, and it holds
// the output's columns from `kFirstColumn` on. The one with column 0 also writes the totals and the
// LSE.

/// Rows not in use, and columns past the width, fold whatever is there: they are never stored.
PAGEWARP_DEVICE int prior_state_of(const Problem& problem, const WorkItem& item, int row) {
  return row < item.used_rows(problem) ? item.prior_state + row : 0;
}

/// Puts the states of the item's earlier keys in front of its own sums.
template <int kFirstColumn, int kWidth>
PAGEWARP_DEVICE void fold_prior_states(const Problem& problem, const States& states,
                                       const WorkItem& item, int first_row,
                                       Accumulator<kWidth>& output, PerRow<RowTotal>& totals) {
  FoldThrottle<kWidth> throttle;
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    const int state = prior_state_of(problem, item, first_row + fresh_fragment_row(r));
    const auto* own = reinterpret_cast<const float2*>(states.sums(state) + kFirstColumn) +
                      fresh_lane_index() % kQuadThreads;
    const Fold fold = totals.of[r].follow(states.read_total(state));
    PAGEWARP_UNROLL
    for (int c = 0; c < output.kColumnsPerThread; c += 2) {
      const float2 earlier = (own + throttle.zero())[2 * c];
      throttle.note(output(r, c) = fold(earlier.x, output(r, c)));
      throttle.note(output(r, c + 1) = fold(earlier.y, output(r, c + 1)));
    }
  }
}

/// Of the thread's row `r`.
template <int kFirstColumn, int kWidth>
PAGEWARP_DEVICE void write_row_state(const States& states, int state, bool used, int r,
                                     const Accumulator<kWidth>& output, RowTotal total) {
  auto* own = reinterpret_cast<float2*>(states.sums(state) + kFirstColumn +
                                        fresh_lane_index() % kQuadThreads * 2);
  ptx::store_if(used && kFirstColumn == 0, states.total(state), {total.reference, total.sum});
  PAGEWARP_UNROLL
  for (int c = 0; c < output.kColumnsPerThread; c += 2) {
    ptx::store_if(used && kFirstColumn + c * kQuadThreads < states.width, own + 2 * c,
                  {output(r, c), output(r, c + 1)});
  }
}

template <int kFirstColumn, int kWidth>
PAGEWARP_DEVICE void write_states(const Problem& problem, const States& states,
                                  const WorkItem& item, int first_row,
                                  const Accumulator<kWidth>& output,
                                  const PerRow<RowTotal>& totals) {
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    const int row = first_row + fresh_fragment_row(r);
    const bool used = row < item.used_rows(problem);
    write_row_state<kFirstColumn>(states, item.result_state + row, used, r, output, totals.of[r]);
  }
}

/// Writes the LSE, and returns what normalises each row: 0 for one that is empty or not in use.
template <class T, int kFirstColumn>
PAGEWARP_DEVICE PerRow<float> finish_rows(const Problem& problem, const WorkItem& item,
                                          int first_row, const PerRow<RowTotal>& totals) {
  PerRow<float> factors;
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    const int row = first_row + fresh_fragment_row(r);
    const QueryRow place = item.locate(problem, row);
    const RowTotal total = row < item.used_rows(problem) ? totals.of[r] : RowTotal::of_no_keys();
    const RowResult result = finish_row<T>(problem, total, place.head);
    if (kFirstColumn == 0 && problem.lse.data != nullptr) {
      ptx::store_if(row < item.reserved_rows(problem) && fresh_lane_index() % kQuadThreads == 0,
                    &problem.lse.at(place.slot, place.head), result.lse);
    }
    factors.of[r] = result.factor;
  }
  return factors;
}

template <class T, int kFirstColumn, int kWidth>
PAGEWARP_DEVICE void write_rows(const Problem& problem, const WorkItem& item, int first_row,
                                const Accumulator<kWidth>& output, const PerRow<float>& factors) {
  const int quad_lane = fresh_lane_index() % kQuadThreads;

  uint4* runs[kRowsPerThread];  // This lane writes every fourth run of its rows.
  int widths[kRowsPerThread];   // From its first run to the row's end.
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    const int row = first_row + fresh_fragment_row(r);
    const QueryRow place = item.locate(problem, row);
    runs[r] = reinterpret_cast<uint4*>(problem.out.row(place.slot, place.head)) +
              kFirstColumn / kRunWidth + quad_lane;
    widths[r] = row < item.reserved_rows(problem)
                    ? problem.out.width - kFirstColumn - quad_lane * kRunWidth
                    : 0;
  }

  PAGEWARP_UNROLL
  for (int run = 0; run < kWidth / kRunWidth; run += kQuadThreads) {
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      const uint4 rounded = rounded_run(output, r, run, [&](float low, float high) {
        return pack_as<T>(problem.dtype, low * factors.of[r], high * factors.of[r]);
      });
      // An empty row is stored as zeros, since a NaN among its sums would survive the factor.
      const bool inside = run * kRunWidth < widths[r];
      ptx::store_if(inside && factors.of[r] != 0, runs[r] + run, rounded);
      ptx::store_if(inside && factors.of[r] == 0, runs[r] + run, uint4{});
    }
  }
}

/// For a kernel with no room for a `RowStage`.
struct NoRowStage {
  PAGEWARP_DEVICE bool operator()(const auto&...) const { return false; }
  PAGEWARP_DEVICE static void drain() {}
};

template <class T, int kFirstColumn = 0, int kWidth, class Stage = NoRowStage>
PAGEWARP_DEVICE void write_output(const Problem& problem, const States& states,
                                  const WorkItem& item, int first_row,
                                  const Accumulator<kWidth>& output, const PerRow<RowTotal>& totals,
                                  Stage stage = {}) {
  if (item.result_state != kNoState) [[unlikely]] {
    return write_states<kFirstColumn>(problem, states, item, first_row, output, totals);
  }
  const PerRow<float> factors = finish_rows<T, kFirstColumn>(problem, item, first_row, totals);
  if (!stage(item, output, factors))
    write_rows<T, kFirstColumn>(problem, item, first_row, output, factors);
}

}  // namespace pagewarp::gpu
