// The arithmetic of split-KV's merge: a warp for each row, and four columns to a lane.
#pragma once

#include "attention/schedule/work_item.hpp"
#include "attention/sm90/common/row_state.cuh"
#include "attention/sm90/common/split_merge_batch.hpp"
#include "pagewarp/device/warp.cuh"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gpu {

inline constexpr int kMergeLaneColumns = 4;
/// What a warp loads at a time: a *chunk* of a row.
inline constexpr int kMergeColumns = kWarpThreads * kMergeLaneColumns;

namespace detail {

/// A lane's part of one state.
struct Part {
  float4 sums;
  RowTotal total;
};

/// A small decode waits for this on one warp, so the chain from split to split is kept short. Lane
/// i works out the weights of split i, which depend only on the greatest reference before it, and
/// the loads of `kBatch` splits wait for memory together. Minus zero changes no sum, not even its
/// sign.
template <int kBatch, int kChunks>
PAGEWARP_DEVICE RowTotal fold_splits(const States& states, int state, int stride, int splits,
                                     int column, float4 (&results)[kChunks]) {
  constexpr float4 kNothing{-0.F, -0.F, -0.F, -0.F};
  const int64_t step = int64_t{stride} * states.stride;
  const float* sums = states.sums(state) + (column < states.width ? column : 0);
  RowTotal total = RowTotal::of_no_keys();
  PAGEWARP_UNROLL
  for (float4& result : results) result = kNothing;
#pragma unroll 1
  for (int first = 0; first < splits; first += kBatch) {
    const int count = lesser(splits - first, kBatch);
    float2 own{-INFINITY, 0};
    if (lane_index() < count) own = *states.total(state + (first + lane_index()) * stride);
    float4 loaded[kBatch][kChunks];
    PAGEWARP_UNROLL
    for (int i = 0; i < kBatch; ++i, sums += step) {
      PAGEWARP_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const bool exists =
            i < count && (chunk == 0 || column + chunk * kMergeColumns < states.width);
        loaded[i][chunk] = ptx::load_generic_if(
            exists, reinterpret_cast<const float4*>(sums + chunk * kMergeColumns), kNothing);
      }
    }

    float greatest = fmaxf(total.reference, own.x);
    PAGEWARP_UNROLL
    for (int distance = 1; distance < kBatch; distance *= 2) {
      greatest = fmaxf(greatest, __shfl_up_sync(kWholeWarp, greatest, distance));
    }
    const float before = __shfl_up_sync(kWholeWarp, greatest, 1);
    const Fold own_fold(lane_index() == 0 ? total.reference : before, own.x);
    total.reference = from_lane(greatest, kBatch - 1);

    PAGEWARP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const Fold fold = from_lane(own_fold, i);
      PAGEWARP_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk)
        results[chunk] = fold(results[chunk], loaded[i][chunk]);
      total.sum = fold(total.sum, from_lane(own.y, i));
    }
  }
  return total;
}

}  // namespace detail

/// Writes a lane's four columns of a row, and with the first of them its LSE.
template <class T>
PAGEWARP_DEVICE void finish_columns(const Problem& problem, QueryRow place, int column,
                                    const detail::Part& part) {
  const RowResult result = finish_row<T>(problem, part.total, place.head);
  if (column == 0 && problem.lse.data != nullptr)
    problem.lse.at(place.slot, place.head) = result.lse;
  const auto pair = [&](float low, float high) {
    return result.factor == 0
               ? 0
               : pack_as<T>(problem.dtype, low * result.factor, high * result.factor);
  };
  *reinterpret_cast<uint2*>(problem.out.row(place.slot, place.head) + column * sizeof(T)) = {
      pair(part.sums.x, part.sums.y), pair(part.sums.z, part.sums.w)};
}

/// The same for a row that stays a state.
PAGEWARP_DEVICE void store_columns(const States& states, int state, int column,
                                   const detail::Part& part) {
  *reinterpret_cast<float4*>(states.sums(state) + column) = part.sums;
  if (column == 0) *states.total(state) = {part.total.reference, part.total.sum};
}

/// A warp merges `kChunks` chunks of one row, from column `first` on.
template <class T, int kBatch, int kChunks = 1>
PAGEWARP_DEVICE void merge_columns(const Problem& problem, const States& states, const Merge& merge,
                                   int row, int first) {
  const WorkItem& item = merge.item;
  const int own = first + lane_index() * kMergeLaneColumns;
  const int splits = row < item.used_rows(problem) ? merge.splits : 0;
  float4 sums[kChunks];
  const RowTotal total =
      detail::fold_splits<kBatch>(states, merge.first_state + row, merge.stride, splits, own, sums);
  PAGEWARP_UNROLL
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int column = own + chunk * kMergeColumns;
    if (column >= states.width) return;
    if (item.result_state == kNoState) {
      finish_columns<T>(problem, item.locate(problem, row), column, {sums[chunk], total});
    } else {
      store_columns(states, item.result_state + row, column, {sums[chunk], total});
    }
  }
}

/// The part of `warp`, which is one of `warps`.
template <class T, int kBatch>
PAGEWARP_DEVICE void merge_rows(const Problem& problem, const States& states, const Merge& merge,
                                int warp, int warps) {
#pragma unroll 1
  for (int row = merge.rows.begin + warp; row < merge.rows.end; row += warps) {
#pragma unroll 1
    for (int first = 0; first < states.width; first += kMergeColumns) {
      merge_columns<T, kBatch>(problem, states, merge, row, first);
    }
  }
}

}  // namespace pagewarp::gpu
