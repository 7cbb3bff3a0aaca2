// What both passes over short sequences do alike. A CTA is one warpgroup, and has one tile of a
// pack (schedule/packs.hpp). There is no plan, no scheduler and no producer: an SM holds several
// CTAs, and while one waits for memory the others work.
#pragma once

#include <climits>
#include <cmath>
#include <type_traits>

#include "attention/sm90/common/earlier_segments.cuh"
#include "attention/sm90/common/scores.cuh"
#include "attention/sm90/flex/dead_keys.cuh"
#include "attention/sm90/short/shapes.hpp"
#include "pagewarp/device/paged_tensor_map.cuh"
#include "pagewarp/device/pipeline.cuh"
#include "runtime/long_runs.hpp"

namespace pagewarp::gpu::short_seq {

static_assert(kSide == kFragmentRows);

/// Of each row of the tile, in shared memory.
using Reaches = Reach[kSide];

/// Whether the thread is one of the first `kSide`. Were it not asked by warps, ptxas would take all
/// that follows for divergent, and keep nothing in uniform registers.
PAGEWARP_DEVICE bool looks_rows_up() { return warp_index() < kSide / kWarpThreads; }

/// The block-diagonal mask of a tile, and its blocks. These begin at the first token that it meets.
class TileMask {
 public:
  /// Every thread makes the call, once all the reaches are there.
  PAGEWARP_DEVICE explicit TileMask(const Reaches& reaches) : reaches_(reaches) {
    const Range low = hull(reaches[lane_index()].meets);
    const Range high = hull(reaches[kWarpThreads + lane_index()].meets);
    span = {lesser(low.begin, high.begin), greater(low.end, high.end)};
    if (span.empty()) span = {0, 0};

    const Range own = reaches[warp_first_row() + lane_index() % kWarpRows].meets;
    some_rows_ = hull(own);
    all_rows_ = {__reduce_max_sync(kWholeWarp, own.begin), __reduce_min_sync(kWholeWarp, own.end)};
  }

  PAGEWARP_DEVICE int blocks() const { return ceil_div(span.size(), kSide); }
  PAGEWARP_DEVICE int first_of(int block) const { return span.begin + block * kSide; }

  /// Whether no row of the warp meets the block from `first` on.
  PAGEWARP_DEVICE bool hides_all(int first) const {
    return first >= some_rows_.end || first + kSide <= some_rows_.begin;
  }

  PAGEWARP_DEVICE bool is_warps_first(int first) const { return first <= some_rows_.begin; }

  /// Sets what is hidden of the block from `first` on to `fill`, in each of `blocks`.
  template <class... Blocks>
  PAGEWARP_DEVICE void apply(int first, float fill, Blocks&... blocks) const {
    if (first >= all_rows_.begin && first + kSide <= all_rows_.end) return;
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      const Range meets = reaches_[fresh_fragment_row(r)].meets;
      (mask_row(blocks, r, {meets.begin - first, meets.end - first}, fill), ...);
    }
  }

  Range span;  ///< From the first token that a row meets to the last.

 private:
  /// Of the lanes' ranges.
  PAGEWARP_DEVICE static Range hull(Range own) {
    return {__reduce_min_sync(kWholeWarp, own.empty() ? INT_MAX : own.begin),
            __reduce_max_sync(kWholeWarp, own.empty() ? 0 : own.end)};
  }

  const Reaches& reaches_;
  Range some_rows_;  ///< Of the warp.
  Range all_rows_;
};

/// One warp calls it, for the first `kSide` of `tokens`. Rows past those become zeros.
template <class View>
PAGEWARP_DEVICE void load_block(View tile, const PagedTensorMap& map, int pack, int head,
                                Range tokens, Barrier& full) {
  using Layout = typename View::Layout;
  const int clip = kSide - tokens.size();
  int32_t at[]{0, tokens.begin, head, pack};
  const CUtensorMap* descriptor = clip > 0 ? map.clip(at, clip) : &map.plain;
  if (ptx::elect_one()) {
    full.arrive_expecting(Layout::kBytes);
    PAGEWARP_UNROLL
    for (int panel = 0; panel < Layout::kPanels; ++panel) {
      at[0] = panel * Layout::kPanelWidth;
      ptx::tma_load(tile.address + panel * Layout::kPanelBytes, descriptor, at,
                    ptx::shared_address(&full), ptx::L2Policy::normal());
    }
  }
  __syncwarp();
}

template <class T>
inline constexpr int kRunSteps = run_steps(std::is_same_v<T, __nv_bfloat16>, kSide);

/// Two-level accumulation, for a long sequence that hides among short ones. `add(run)` adds some of
/// the `steps` to the sums, and sets their totals.
template <class T, int kWidth, class Add>
PAGEWARP_DEVICE void sum_in_runs(int steps, Accumulator<kWidth>& sums, PerRow<RowTotal>& totals,
                                 Add add) {
  EarlierSegments<kWidth> earlier;
#pragma unroll 1
  for (int first = 0;; first += kRunSteps<T>) {
    sums = {};
    add(Range{first, lesser(first + kRunSteps<T>, steps)});
    if (first > 0) [[unlikely]]
      earlier.fold_into(sums, totals);
    if (first + kRunSteps<T> >= steps) [[likely]]
      return;
    earlier.set_aside(sums, totals);
  }
}

/// A weight of 0 times NaN is NaN, so a sequence could spoil the others in its tile. That shows in
/// the sums, and the tile is then made again for each sequence, with zeros for the others' tokens.
/// The blocks are the same, and so the bits are those that clean neighbours would have given.
///
/// A pass writes all the rows up to the end of its sequence, so they go from the last to the first.
class Isolation {
 public:
  PAGEWARP_DEVICE Isolation(const Reaches& reaches, int tile_rows)
      : rows(tile_rows), reaches_(reaches) {}

  /// Before a product with blocks from `first` on. Every thread makes the call.
  template <class... Views>
  PAGEWARP_DEVICE void clear_others(int first, Views... blocks) const {
    if (!is_on_) [[likely]]
      return;
    const int row = fresh_thread_index();
    const uint32_t others =
        __ballot_sync(kWholeWarp, row < kSide && !reaches_[rows - 1].live.contains(first + row));
    __syncthreads();  // Another warp's product may still be reading them.
    (flex::clear_rows(blocks, others), ...);
    __syncthreads();
  }

  /// After a pass. Every thread makes the call.
  PAGEWARP_DEVICE bool needs_another(bool is_spoilt) {
    if (!is_on_) return is_on_ = uniform(__syncthreads_or(is_spoilt)) != 0;
    const Range done = reaches_[rows - 1].live;
    const auto is_done = [&](Range live) {
      return live.begin == done.begin && live.end == done.end;
    };
    while (rows > 0 && uniform(is_done(reaches_[rows - 1].live))) --rows;
    return rows > 0;
  }

  int rows;  ///< That this pass writes.

 private:
  const Reaches& reaches_;
  bool is_on_ = false;
};

/// A NaN or an infinity in a block reaches every row, so one of a thread's rows tells.
template <int kWidth>
PAGEWARP_DEVICE bool is_spoilt(const Accumulator<kWidth>& sums) {
  float probe = 0;
  PAGEWARP_UNROLL
  for (int c = 0; c < sums.kColumnsPerThread; ++c) probe = fmaf(sums(0, c), 0, probe);
  return isnan(probe);
}

}  // namespace pagewarp::gpu::short_seq
