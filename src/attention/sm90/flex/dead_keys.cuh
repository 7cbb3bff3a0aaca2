// A key that a custom mask hides from every query may hold anything, and a weight of 0 times NaN is
// NaN. TMA cannot leave such a row out of a box, so a consumer clears it once it has landed. Each
// warp of the warpgroup has 32 of a tile's rows.
#pragma once

#include <cstdint>

#include "attention/problem/sequence.hpp"
#include "pagewarp/device/tile.cuh"
#include "pagewarp/device/warp.cuh"

namespace pagewarp::gpu::flex {

PAGEWARP_DEVICE int first_own_row() {
  return fresh_thread_index() % kWarpgroupThreads / kWordBits * kWordBits;
}

/// A bit for each of this warp's rows that is dead, among `count` from `first_key` on.
PAGEWARP_DEVICE uint32_t dead_rows(const Problem& problem, const Sequence& sequence, int first_key,
                                   int count) {
  const int row = fresh_thread_index() % kWarpgroupThreads;
  return __ballot_sync(kWholeWarp, row < count && first_key + row < sequence.keys &&
                                       problem.custom.is_dead(sequence.entry, first_key + row));
}

/// All lanes pass the same `dead`. The warpgroup must synchronise before a product reads the tile.
template <class View>
PAGEWARP_DEVICE void clear_rows(View tile, uint32_t dead) {
  using Layout = typename View::Layout;
  if (dead == 0) return;
  // A row's span of a panel is the same bytes under any swizzle.
  constexpr int kSpanLanes = Layout::kSpanBytes / sizeof(uint4);
  constexpr int kRowLanes = Layout::kPanels * kSpanLanes;
  static_assert(kRowLanes <= kWarpThreads || kRowLanes % kWarpThreads == 0);
  const unsigned lane = fresh_thread_index() % lesser(kRowLanes, kWarpThreads);
  const uint32_t first = tile.address + first_own_row() * Layout::kSpanBytes +
                         lane / kSpanLanes * Layout::kPanelBytes +
                         lane % kSpanLanes * sizeof(uint4);
#pragma unroll 1
  for (; dead != 0; dead &= dead - 1) {
    const uint32_t own = first + (__ffs(dead) - 1) * Layout::kSpanBytes;
    PAGEWARP_UNROLL
    for (int panel = 0; panel < Layout::kPanels; panel += kWarpThreads / kSpanLanes) {
      ptx::shared_at<uint4>(own + panel * Layout::kPanelBytes) = {};
    }
  }
  fence_tile_writes();
}

}  // namespace pagewarp::gpu::flex
