// The quick way to `out`: a warp leaves its 16 rows in shared memory, and TMA stores them while the
// warp goes on. Stores from registers hold it up, and with it the tensor cores.
#pragma once

#include <cuda/ptx>

#include "attention/sm90/common/params.cuh"
#include "attention/sm90/common/softmax.cuh"
#include "attention/sm90/general/row_boxes.cuh"
#include "pagewarp/device/fragment.cuh"

namespace pagewarp::gpu::fwd::general {

/// `Tile` has a stage for each consumer warp. The whole warp makes each call.
template <class Tile>
class RowStage {
  using View = typename Tile::View;

 public:
  PAGEWARP_DEVICE RowStage(const Params& params, Tile& tile) : params_(params), tile_(tile) {}

  /// Stores the warp's rows if it can. A row with a factor of 0 may be another sequence's, which
  /// TMA cannot leave out, or empty and with a NaN among its sums.
  PAGEWARP_DEVICE bool operator()(const WorkItem& item, const Accumulator<View::kColumns>& output,
                                  const PerRow<float>& factors) const {
    if (params_.row_path != LoadPath::tma ||
        __any_sync(kWholeWarp, factors.of[0] == 0 || factors.of[1] == 0)) [[unlikely]] {
      return false;
    }

    const int warp = uniform(fresh_thread_index() / kWarpThreads) - kWarpgroupWarps;
    const View rows = tile_[warp];
    const int lane = fresh_lane_index();
    const uint32_t own = rows.offset(lane % kWarpRows, lane / kWarpRows * 8);
    drain();
    PAGEWARP_UNROLL
    for (int column = 0; column < View::kColumns; column += 16) {
      uint32_t pairs[4];
      PAGEWARP_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int r = i % kRowsPerThread;
        const int c = column / kQuadThreads + i / kRowsPerThread * 2;
        pairs[i] = pack_as<typename View::Element>(
            params_.problem.dtype, output(r, c) * factors.of[r], output(r, c + 1) * factors.of[r]);
      }
      ptx::stmatrix_x4(rows.address + View::Layout::offset_after(own, column), pairs);
    }
    fence_tile_writes();
    __syncwarp();

    const QueryRow corner = item.locate(params_.problem, warp * kWarpRows);
    if (ptx::elect_one()) {
      for_each_row_box(rows, corner, 0, [&](uint32_t box, const int32_t (&at)[4]) {
        ptx::tma_store(&params_.out_map, at, box);
      });
      cuda::ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
    return true;
  }

  /// Waits until the last rows have left. The warp also calls it before it exits.
  PAGEWARP_DEVICE static void drain() {
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
    __syncwarp();
  }

 private:
  const Params& params_;
  Tile& tile_;
};

}  // namespace pagewarp::gpu::fwd::general
