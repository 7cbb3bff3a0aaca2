// A gather's stand-in for multicast. Copies of 16 bytes take more of shared memory's time than a
// bulk copy does, and the products wait for them. So each CTA of a team gathers half of a tile's
// rows, and passes them on to the other in bulk.
#pragma once

#include <cstdint>

#include "pagewarp/device/paged_gather.cuh"

namespace pagewarp::gpu::fwd {

/// A whole warp of each of the two CTAs makes each call. Readers need no `fence_tile_writes`.
template <class View>
class TeamGather {
  using Layout = typename View::Layout;
  static constexpr int kRows = View::kRows / 2;
  using Gather = PagedGather<TileView<Layout, kRows, View::kColumns, Major::row>>;

 public:
  static constexpr int kArrivals = 1;

  PAGEWARP_DEVICE TeamGather(const PagedTensor& tensor, const PageTable& table)
      : gather_(tensor, table) {}

  PAGEWARP_DEVICE auto look_up(TileOrigin origin) const {
    origin.token += cluster_rank() * kRows;
    return gather_.look_up(origin);
  }

  /// The stage is free in both CTAs. `full` completes once both have called `pass_on`.
  PAGEWARP_DEVICE void load(View tile, const typename Gather::Lookup& lookup, Barrier& full) {
    const auto half = tile.template rows<kRows>(cluster_rank() * kRows);
    gather_.start(half, lookup);
    half_ = half.address;
    full_ = &full;
  }

  /// Waits for the last load's half, if it is still on its way, and sends it to the partner.
  PAGEWARP_DEVICE void pass_on() {
    if (full_ == nullptr) return;
    ptx::cp_async_wait_all();
    fence_tile_writes();
    __syncwarp();
    if (ptx::elect_one()) {
      const int partner = cluster_rank() ^ 1;
      full_->arrive_expecting(Layout::kBytes / 2);
      PAGEWARP_UNROLL
      for (int panel = 0; panel < Layout::kPanels; ++panel) {
        const uint32_t rows = half_ + panel * Layout::kPanelBytes;
        ptx::copy_in_cluster(ptx::map_to_rank(rows, partner), rows, Layout::kPanelBytes / 2,
                             ptx::map_to_rank(ptx::shared_address(full_), partner));
      }
    }
    __syncwarp();
    full_ = nullptr;
  }

 private:
  Gather gather_;
  uint32_t half_ = 0;
  Barrier* full_ = nullptr;
};

}  // namespace pagewarp::gpu::fwd
