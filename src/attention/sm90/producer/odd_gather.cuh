// The loader for a cache of odd width, whose rows start at any element. TMA and cp.async both need
// more alignment than that, so each lane carries a row through its registers, an element at a time.
#pragma once

#include <cstdint>

#include "pagewarp/device/paged_gather.cuh"
#include "runtime/widths.hpp"

namespace pagewarp::gpu::fwd {

/// It stands in for a PagedGather, with the same arrivals and the same zeros.
template <class View>
class OddGather {
  using Bits = uint16_t;
  static_assert(sizeof(typename View::Element) == sizeof(Bits));

  struct alignas(16) Chunk {
    Bits at[kWidthStep];
  };

 public:
  struct Lookup {
    TileOrigin origin;
  };

  /// The last `padding` columns of the tensor's width are not in memory.
  PAGEWARP_DEVICE OddGather(const PagedTensor& tensor, const PageTable& table, int padding)
      : tensor_(tensor), table_(table), width_(tensor.width - padding) {}

  PAGEWARP_DEVICE Lookup look_up(const TileOrigin& origin) const { return {origin}; }

  PAGEWARP_DEVICE void load(View tile, const Lookup& lookup, Barrier& full, ptx::L2Policy) const {
    const TileOrigin& origin = lookup.origin;
#pragma unroll 1
    for (int row = lane_index(); row < View::kRows; row += kWarpThreads) {
      const int token = origin.token + row;
      const Slot slot =
          origin.live.contains(token) ? table_.locate(origin.sequence, token) : Slot{-1, 0};
      const auto* source = reinterpret_cast<const Bits*>(tensor_.row(slot, origin.head));
      copy_row(tile, row, source + origin.column,
               tensor_.holds(slot.page) ? width_ - origin.column : 0);
    }
    ptx::mbarrier_arrive_if(true, ptx::shared_address(full.native()));
    __syncwarp();
  }

 private:
  PAGEWARP_DEVICE static void copy_row(View tile, int row, const Bits* source, int width) {
#pragma unroll 1
    for (int column = 0; column < View::kColumns; column += kWidthStep) {
      Chunk chunk;
      PAGEWARP_UNROLL
      for (int i = 0; i < kWidthStep; ++i) {
        chunk.at[i] = column + i < width ? source[column + i] : Bits{0};
      }
      *reinterpret_cast<Chunk*>(&tile(row, column)) = chunk;
    }
  }

  const PagedTensor& tensor_;
  const PageTable& table_;
  int width_;
};

}  // namespace pagewarp::gpu::fwd
