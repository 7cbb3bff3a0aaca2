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
  static_assert(View::kRows % kRowsPerCopy == 0);

 public:
  /// What a load contributes to its barrier's count.
  static constexpr int kArrivals = kWarpThreads;

  /// Each lane looks up one row in 32.
  struct Lookup {
    TileOrigin origin;
    int pages[kRowsPerLane];  ///< -1 for a dead row.
  };

  PAGEWARP_DEVICE PagedGather(const PagedTensor& tensor, const PageTable& table)
      : tensor_(tensor), table_(table) {}

  /// Starts reading the page table. Call it early: only `load` waits for the answer.
  PAGEWARP_DEVICE Lookup look_up(const TileOrigin& origin) const {
    Lookup lookup{.origin = origin, .pages = {}};
    PAGEWARP_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int token = origin.token + own_row(i);
      const bool live = own_row(i) < View::kRows && origin.live.contains(token);
      lookup.pages[i] = live ? table_.page_of(origin.sequence, token) : -1;
    }
    return lookup;
  }

  /// Starts the copies. `full` completes when the whole tile has landed.
  PAGEWARP_DEVICE void load(View tile, const Lookup& lookup, Barrier& full) const {
    const TileOrigin& origin = lookup.origin;
    PAGEWARP_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const Slot slot{lookup.pages[i], table_.place_in_page(origin.token + own_row(i))};
      const char* row = tensor_.row(slot, origin.head) + origin.column * sizeof(Element);
      copy_rows(tile, i, tensor_.holds(slot.page) ? row : nullptr, tensor_.width - origin.column);
    }
    full.arrive_after_copies();
  }

  /// The same for rows that no page table describes: `address_of(row)` gives each, or null.
  template <class AddressOf>
  PAGEWARP_DEVICE static void load_rows(View tile, int width, AddressOf address_of, Barrier& full) {
    PAGEWARP_UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      copy_rows(tile, i, own_row(i) < View::kRows ? address_of(own_row(i)) : nullptr, width);
    }
    full.arrive_after_copies();
  }

 private:
  /// The lanes that copy a row together also look it up, so each shuffle names a constant lane.
  PAGEWARP_DEVICE static int own_row(int i) {
    return i * kWarpThreads + lane_index() % kLanesPerRow * kRowsPerCopy +
           lane_index() / kLanesPerRow;
  }

  /// Copies the i-th run of 32 rows. `own` is the address of `own_row(i)`, or null if it is dead.
  PAGEWARP_DEVICE static void copy_rows(View tile, int i, const char* own, int width) {
    const int lane_row = lane_index() / kLanesPerRow;
    const int chunk = lane_index() % kLanesPerRow;
    PAGEWARP_UNROLL
    for (int step = 0; step < kLanesPerRow; ++step) {
      const int row = i * kWarpThreads + step * kRowsPerCopy;
      if (row >= View::kRows) break;
      const uintptr_t source =
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own), step, kLanesPerRow);
      // Split so that all but a few distinct offsets are immediates.
      const uint32_t destination = tile.address +
                                   View::offset(row % 8 + lane_row, chunk * kChunkWidth) +
                                   row / 8 * Layout::kPeriodBytes;
      PAGEWARP_UNROLL
      for (int panel = 0; panel < Layout::kPanels; ++panel) {
        const bool past_width = panel * Layout::kPanelWidth + chunk * kChunkWidth >= width;
        ptx::cp_async_16(destination + panel * Layout::kPanelBytes,
                         reinterpret_cast<const char*>(source) + chunk * kChunkBytes +
                             panel * Layout::kSpanBytes,
                         source == 0 || past_width);
      }
    }
  }

  const PagedTensor& tensor_;
  const PageTable& table_;
};

}  // namespace pagewarp
