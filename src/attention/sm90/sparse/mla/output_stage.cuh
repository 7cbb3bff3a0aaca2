// The way to `out`. Stores from registers would hold up the consumers, and the loaders behind them.
// So the rows go into the stage that the next tile's queries have just left, and TMA stores them.
#pragma once

#include <cuda/ptx>

#include "attention/sm90/common/softmax.cuh"
#include "attention/sm90/sparse/mla/config.cuh"

namespace pagewarp::gpu::fwd::sparse::mla {

/// A whole warp makes each call, for its own 16 rows.
class OutputStage {
  static constexpr uint32_t kRowBytes = kLatentDim * sizeof(Element);
  static constexpr uint32_t kRowStride = kRowBytes + 16;  ///< So that stmatrix meets no conflict.

 public:
  PAGEWARP_DEVICE explicit OutputStage(Stage stage) {
    const uint32_t thread = fresh_thread_index();
    row_ = warp_first_row(thread) + thread % kWarpRows;
    address_ = stage.address + row_ * kRowStride;
  }

  /// A row with a factor of 0 is empty, and becomes zeros whatever its sums are.
  template <int kFirstColumn, int kColumns>
  PAGEWARP_DEVICE void put(const Accumulator<kColumns>& sums, const PerRow<float>& factors) const {
    const uint32_t own = address_ + fresh_lane_index() / kWarpRows * 16;
    PAGEWARP_UNROLL
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t pairs[4];
      PAGEWARP_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int r = i % kRowsPerThread;
        const int c = column / kQuadThreads + i / kRowsPerThread * 2;
        const float factor = factors.of[r];
        const uint32_t pair = ptx::pack<Element>(sums(r, c) * factor, sums(r, c + 1) * factor);
        pairs[i] = factor == 0 ? 0 : pair;
      }
      ptx::stmatrix_x4(own + (kFirstColumn + column) * sizeof(Element), pairs);
    }
    fence_tile_writes();
    __syncwarp();
  }

  /// Once all columns are there. It returns when the stage has been read.
  PAGEWARP_DEVICE void store(const Problem& problem, const WorkItem& item) const {
    if (fresh_lane_index() < kWarpRows && row_ < item.used_rows(problem)) {
      const QueryRow place = item.locate(problem, row_);
      cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared,
                               problem.out.row(place.slot, place.head),
                               __cvta_shared_to_generic(address_), uint32_t{kRowBytes});
    }
    cuda::ptx::cp_async_bulk_commit_group();
    cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{});
    __syncwarp();
  }

 private:
  int row_;  ///< That this lane gives to stmatrix, and that the lower half of the lanes store.
  uint32_t address_;
};

}  // namespace pagewarp::gpu::fwd::sparse::mla
