// Asks L2 for rows of the cache before a loader reads them.
#pragma once

#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/device/ptx.cuh"
#include "pagewarp/device/warp.cuh"

namespace pagewarp::gpu::fwd {

/// `kWidth` is at least the tensor's.
template <class Stored, int kWidth>
PAGEWARP_DEVICE void prefetch_row(const PagedTensor& tensor, Slot slot, int head) {
  constexpr int kLineWidth = 128 / sizeof(Stored);
  const char* row = tensor.row(slot, head);
  PAGEWARP_UNROLL
  for (int column = 0; column < kWidth; column += kLineWidth) {
    if (column < tensor.width) ptx::prefetch_to_l2(row + column * sizeof(Stored));
  }
}

/// The `kKeys` rows from the origin's on, which must all be live. A whole warp makes the call.
template <class Stored, int kWidth, int kKeys>
PAGEWARP_DEVICE void prefetch_block(const PagedTensor& tensor, const PageTable& table,
                                    const TileOrigin& origin) {
  Slot slots[kKeys / kWarpThreads];
  int token = origin.token + lane_index();
  PAGEWARP_UNROLL
  for (Slot& slot : slots) {
    slot = table.locate(origin.sequence, token);
    token += kWarpThreads;
  }
  PAGEWARP_UNROLL
  for (const Slot& slot : slots) {
    if (tensor.holds(slot.page)) prefetch_row<Stored, kWidth>(tensor, slot, origin.head);
  }
  __syncwarp();
}

}  // namespace pagewarp::gpu::fwd
