// Which blocks of keys a tile sees under a custom mask. Both passes find that from the rows'
// intervals as they go, so a mask fits tiles of any size and needs no lists of its own.
#pragma once

#include <climits>
#include <cstdint>

#include "attention/problem/sequence.hpp"
#include "pagewarp/device/warp.cuh"

namespace pagewarp::gpu::flex {

/// The rows of a tile. Neither range is empty.
struct TileRows {
  Range queries;
  Range heads;
};

/// A bit for each of 32 neighbouring blocks.
struct BlockWindow {
  uint32_t touched;  ///< Some row may see some key of it.
  uint32_t full;     ///< Every row sees every key of it.
  int next_key;      ///< No row sees a key between the window's end and this.
};

namespace detail {

template <int kBlockKeys>
PAGEWARP_DEVICE void add_intervals(const MaskRow& row, int count, int first_key,
                                   BlockWindow& window) {
  constexpr int kKeys = kWordBits * kBlockKeys;
  uint32_t full = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const Range keys = row.interval(i);
    if (keys.empty()) continue;
    if (keys.end > first_key + kKeys) window.next_key = lesser(window.next_key, keys.begin);
    const unsigned begin = clamped(keys.begin - first_key, 0, kKeys);
    const unsigned end = clamped(keys.end - first_key, 0, kKeys);
    const auto down = [](unsigned key) { return static_cast<int>(key / kBlockKeys); };
    window.touched |= bits_of({down(begin), down(end + kBlockKeys - 1)});
    full |= bits_of({down(begin + kBlockKeys - 1), down(end)});
  }
  window.full &= full;
}

/// Each lane looks up its block in the mask's table, in every row of that which the tile meets.
template <int kBlockKeys>
PAGEWARP_DEVICE void apply_table(const Problem& problem, const Sequence& sequence,
                                 const TileRows& rows, int first_key, BlockWindow& window) {
  static_assert(kBlockKeys <= kMaskBlock);
  const unsigned key = first_key + lane_index() * kBlockKeys;
  bool touched = false;
  bool full = true;
#pragma unroll 1
  for (int head = rows.heads.begin; head < rows.heads.end; ++head) {
#pragma unroll 1
    for (int query = rows.queries.begin; query < rows.queries.end;
         query = (query | (kMaskBlock - 1)) + 1) {
      const MaskRow row(problem.custom, sequence.entry, sequence.queries, query, head, {0, 1});
      const int first = row.block(key / kMaskBlock);
      const int last = row.block((key + kBlockKeys - 1) / kMaskBlock);
      touched |= first != kMaskHidesBlock || last != kMaskHidesBlock;
      full &= first == kMaskShowsBlock && last == kMaskShowsBlock;
    }
  }
  window.touched &= __ballot_sync(kWholeWarp, touched);
  window.full &= __ballot_sync(kWholeWarp, full);
}

}  // namespace detail

/// The blocks from `first_key` on. A whole warp makes the call, with a lane to a row.
template <int kBlockKeys>
PAGEWARP_DEVICE BlockWindow survey_blocks(const Problem& problem, const Sequence& sequence,
                                          const TileRows& rows, int first_key) {
  BlockWindow window{0, ~0U, INT_MAX};
#pragma unroll 1
  for (int head = rows.heads.begin; head < rows.heads.end; ++head) {
#pragma unroll 1
    for (int query = rows.queries.begin + lane_index(); query < rows.queries.end;
         query += kWarpThreads) {
      detail::add_intervals<kBlockKeys>(sequence.mask_row(problem, query, head),
                                        problem.custom.count, first_key, window);
    }
  }
  window = {
      __reduce_or_sync(kWholeWarp, window.touched), __reduce_and_sync(kWholeWarp, window.full),
      greater(__reduce_min_sync(kWholeWarp, window.next_key), first_key + kWordBits * kBlockKeys)};
  if (problem.custom.blocks != nullptr) {
    detail::apply_table<kBlockKeys>(problem, sequence, rows, first_key, window);
  }
  return window;
}

}  // namespace pagewarp::gpu::flex
