// Building block: fills a tile from a virtual coordinate by TMA, one box for each page or part of
// one.
#pragma once

#include <cstdint>

#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/device/paged_tensor_map.cuh"
#include "pagewarp/device/pipeline.cuh"
#include "pagewarp/device/tile.cuh"
#include "pagewarp/device/warp.cuh"

namespace pagewarp {

/// The CTAs of the cluster that receive a tile, a bit for each rank. All of them make the same
/// calls, each reads its share, and each gets the whole. With one bit or none the load is plain.
struct Multicast {
  uint16_t ranks = 0;  ///< Bit i is for the CTA of rank i.
};

/// A whole warp makes each call, and lane i handles box i.
///
/// With a page table, a tile's first token must be a multiple of `box_rows`. The live tokens must
/// lie within the sequence's storage, and one box cannot have dead rows at both of its ends.
/// Columns past the tensor's width, and pages outside the pool, become zeros.
template <class View>
class PagedTmaLoader {
  using Layout = typename View::Layout;
  static_assert(View::kMajor == Major::row);

 public:
  /// What a load contributes to its barrier's count.
  static constexpr int kArrivals = 1;

  /// What `look_up` passes to `load`.
  struct Lookup {
    TileOrigin origin;  ///< As given to `look_up`.
    int page;           ///< Of this lane's box; -1 if all its rows are dead.
  };

  /// For a map in global memory, the caller has made the acquire fence on both descriptors.
  PAGEWARP_DEVICE PagedTmaLoader(const PagedTensorMap& map, const PageTable& table,
                                 Multicast multicast = {})
      : map_(map), table_(table), first_row_(lane_index() * map.box_rows) {
    const int members = greater(__popc(multicast.ranks), 1);
    const int member = __popc(multicast.ranks & ((1U << cluster_rank()) - 1));
    int issuer = lane_index() % members;
    ranks_ = members > 1 ? multicast.ranks : 0;
    PAGEWARP_UNROLL
    for (int panel = 0; panel < Layout::kPanels; ++panel) {
      const bool mine = first_row_ < View::kRows && issuer == member;
      issuer = issuer + 1 == members ? 0 : issuer + 1;
      panels_ |= uint32_t{mine} << panel;
    }
  }

  /// It keeps references, so that kernel parameters stay in constant memory.
  PagedTmaLoader(PagedTensorMap&&, const PageTable&, Multicast = {}) = delete;
  /// Nor may the table be a temporary.
  PagedTmaLoader(const PagedTensorMap&, PageTable&&, Multicast = {}) = delete;

  /// Starts reading the page table. Call it early: only `load` waits for the answer.
  PAGEWARP_DEVICE Lookup look_up(const TileOrigin& origin) const {
    const int token = origin.token + first_row_;
    const Range live{greater(token, origin.live.begin),
                     lesser(token + map_.box_rows, origin.live.end)};
    return {origin, panels_ == 0 || live.empty() ? -1 : table_.page_of(origin.sequence, token)};
  }

  /// Starts the copies. `full` completes when the whole tile has landed.
  PAGEWARP_DEVICE void load(View tile, const Lookup& lookup, Barrier& full,
                            ptx::L2Policy policy = ptx::L2Policy::normal()) const {
    const TileOrigin& origin = lookup.origin;
    const int token = origin.token + first_row_;
    const int dead_after = token + map_.box_rows - origin.live.end;
    const int clip = dead_after > 0 ? dead_after : lesser(token - origin.live.begin, 0);

    // A page outside the tensor, as for a dead box, makes the plain descriptor deliver zeros.
    const CUtensorMap* descriptor = &map_.plain;
    int32_t at[]{0, table_.place_in_page(token), origin.head, lookup.page};
    if (clip != 0 && map_.tensor.holds(lookup.page)) descriptor = map_.clip(at, clip);

    if (lane_index() == 0) full.arrive_expecting(View::kRows * Layout::kLineBytes);
    PAGEWARP_UNROLL
    for (int panel = 0; panel < Layout::kPanels; ++panel) {
      if ((panels_ >> panel & 1) == 0) continue;
      const uint32_t destination =
          tile.address + panel * Layout::kPanelBytes + first_row_ * Layout::kSpanBytes;
      at[0] = origin.column + panel * Layout::kPanelWidth;
      if (ranks_ != 0) {
        ptx::tma_multicast(destination, descriptor, at, ptx::shared_address(&full), ranks_, policy);
      } else {
        ptx::tma_load(destination, descriptor, at, ptx::shared_address(&full), policy);
      }
    }
    __syncwarp();
  }

 private:
  const PagedTensorMap& map_;
  const PageTable& table_;
  int first_row_;
  uint32_t panels_ = 0;  ///< A bit for each panel in which this lane issues its box.
  uint16_t ranks_;
};

}  // namespace pagewarp
