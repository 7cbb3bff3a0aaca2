// Building block: fills a tile by 16-byte cp.async, for any page size and any first token.
#pragma once

#include <cstdint>

#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/device/pipeline.cuh"
#include "pagewarp/device/ptx.cuh"
#include "pagewarp/device/tile.cuh"
#include "pagewarp/device/warp.cuh"

namespace pagewarp {

/// A whole warp makes each call. To spread a tile over warps, give each its own `rows` of it.
///
/// Dead rows, pages outside the pool and columns past the tensor's width become zeros. The copies
/// are ordinary writes: whoever waits on the barrier calls `fence_tile_writes` before a product.
template <class View>
class PagedGather {
  using Layout = typename View::Layout;
  using Element = typename View::Element;
  static_assert(View::kMajor == Major::row);

  static constexpr int kChunkBytes = 16;
  static constexpr int kChunkWidth = kChunkBytes / sizeof(Element);
  static constexpr int kRowsPerLane = ceil_div(View::kRows, kWarpThreads);
  // One instruction copies whole lines of a panel, so it touches the fewest cache lines.
  static constexpr int kLanesPerRow = Layout::kSpanBytes / kChunkBytes;
  static constexpr int kRowsPerCopy = kWarpThreads / kLanesPerRow;
  static_assert(View::kRows % kRowsPerCopy == 0,
                "a tile with a 32-byte swizzle needs 16 rows at a time");

 public:
  /// What a load contributes to its barrier's count.
  static constexpr int kArrivals = kWarpThreads;

  /// Each lane looks up one row in 32.
  struct Lookup {
    /// As given to `look_up`.
    TileOrigin origin;
    int pages[kRowsPerLane];  ///< -1 for a dead row.
  };

  /// The addresses of a lane's rows, from `rows_at`.
  struct Rows {
    const char* addresses[kRowsPerLane];  ///< Null for a dead row.
    int width;                            ///< Elements to read of each row.
  };

  /// Both must outlive the loader.
  PAGEWARP_DEVICE PagedGather(const PagedTensor& tensor, const PageTable& table)
      : tensor_(tensor), table_(table) {}

  /// It keeps references, so that kernel parameters stay in constant memory.
  PagedGather(PagedTensor&&, const PageTable&) = delete;
  /// Nor may the table be a temporary.
  PagedGather(const PagedTensor&, PageTable&&) = delete;

  /// Starts reading the page table. Call it early: only `load` waits for the answer.
  PAGEWARP_DEVICE Lookup look_up(const TileOrigin& origin) const {
    Lookup lookup{.origin = origin, .pages = {}};
    PAGEWARP_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int token = origin.token + own_row(i);
      const bool live = has_row(i) && origin.live.contains(token);
      lookup.pages[i] = live ? table_.page_of(origin.sequence, token) : -1;
    }
    return lookup;
  }

  /// Starts the copies. `full` completes when the whole tile has landed.
  PAGEWARP_DEVICE void load(View tile, const Lookup& lookup, Barrier& full) const {
    start(tile, lookup);
    full.arrive_after_copies();
  }

  /// The same, with a policy for L2.
  PAGEWARP_DEVICE void load(View tile, const Lookup& lookup, Barrier& full,
                            ptx::L2Policy policy) const {
    start(tile, rows_of(lookup), policy);
    full.arrive_after_copies();
  }

  /// As `load`, with no barrier: each lane follows it with `ptx::cp_async_wait_all`.
  PAGEWARP_DEVICE void start(View tile, const Lookup& lookup) const {
    start(tile, rows_of(lookup));
  }

  /// For rows that no page table describes: `address_of(row)` gives each, or null for a dead one.
  template <class AddressOf>
  PAGEWARP_DEVICE static Rows rows_at(int width, AddressOf address_of) {
    Rows rows{.addresses = {}, .width = width};
    PAGEWARP_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      if (has_row(i)) rows.addresses[i] = address_of(own_row(i));
    }
    return rows;
  }

  /// Starts the copies of such rows. `full` completes when the whole tile has landed.
  PAGEWARP_DEVICE static void load(View tile, const Rows& rows, Barrier& full) {
    start(tile, rows);
    full.arrive_after_copies();
  }

 private:
  PAGEWARP_DEVICE Rows rows_of(const Lookup& lookup) const {
    const TileOrigin& origin = lookup.origin;
    Rows rows{.addresses = {}, .width = tensor_.width - origin.column};
    PAGEWARP_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const Slot slot{lookup.pages[i], table_.place_in_page(origin.token + own_row(i))};
      const char* row = tensor_.row(slot, origin.head) + origin.column * sizeof(Element);
      rows.addresses[i] = tensor_.holds(slot.page) ? row : nullptr;
    }
    return rows;
  }

  /// With one policy or none.
  template <class... Policy>
  PAGEWARP_DEVICE static void start(View tile, const Rows& rows, Policy... policy) {
    bool whole = rows.width >= View::kColumns;
    PAGEWARP_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      whole &= rows.addresses[i] != nullptr || !has_row(i);
    }
    // One warp's instruction rate limits a gather, so a tile without zeros goes without tests.
    if (__all_sync(kWholeWarp, whole)) {
      copy(tile, rows, [](const char*, int) { return false; }, policy...);
    } else {
      copy(
          tile, rows,
          [&](const char* row, int column) { return row == nullptr || column >= rows.width; },
          policy...);
    }
  }

  /// The lanes that copy a row together also look it up, so each shuffle names a constant lane.
  PAGEWARP_DEVICE static int own_row(int i) {
    const int lane = fresh_lane_index();
    return i * kWarpThreads + (lane % kLanesPerRow * kRowsPerCopy + lane / kLanesPerRow);
  }

  PAGEWARP_DEVICE static bool has_row(int i) {
    return (i + 1) * kWarpThreads <= View::kRows || own_row(i) < View::kRows;
  }

  template <class IsZeros, class... Policy>
  PAGEWARP_DEVICE static void copy(View tile, const Rows& rows, IsZeros is_zeros,
                                   Policy... policy) {
    const int lane = fresh_lane_index();
    const int column = lane % kLanesPerRow * kChunkWidth;
    PAGEWARP_UNROLL
    for (int row = 0; row < View::kRows; row += kRowsPerCopy) {
      const auto own = reinterpret_cast<uintptr_t>(rows.addresses[row / kWarpThreads]);
      const auto* source = reinterpret_cast<const char*>(
          __shfl_sync(kWholeWarp, own, row % kWarpThreads / kRowsPerCopy, kLanesPerRow));
      // Split so that all but a few distinct offsets are immediates.
      const uint32_t destination = tile.address + row / 8 * Layout::kPeriodBytes +
                                   View::offset(row % 8 + lane / kLanesPerRow, column);
      PAGEWARP_UNROLL
      for (int panel = 0; panel < Layout::kPanels; ++panel) {
        const int at = panel * Layout::kPanelWidth + column;
        ptx::cp_async_16(destination + panel * Layout::kPanelBytes, source + at * sizeof(Element),
                         is_zeros(source, at), policy...);
      }
    }
  }

  const PagedTensor& tensor_;
  const PageTable& table_;
};

}  // namespace pagewarp
