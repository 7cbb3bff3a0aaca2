// The TMA descriptors that the paged load reads through, and their encoding on the host.
//
// Whole boxes use the plain descriptor, whose axes are (column, token, head, page).
//
// TMA clips a box to the tensor, but a box at a sequence's edge must be clipped to the *sequence*:
// what lies beyond may be NaN, and 0 * NaN would reach the result. Such boxes use a second
// descriptor. Its tensor is just one box tall, and two more axes move it to any byte offset:
//
//   axis      0        1              2           3
//   is        column   box row        low bits    high bits of the offset
//   extent    width    box_rows       2^30        2^30
//   stride             token_stride   16          2^34
//
// Starting a box at row s > 0 pushes its last s rows out of bounds, and s < 0 its first -s rows;
// TMA writes zeros for them and reads nothing. Taking s tokens off the offset leaves the addresses
// as they were. That offset can be negative, which works because the last two axes span exactly
// 2^64 bytes and addresses wrap. Moving the base back instead would not: TMA faults on an unmapped
// base. Triton's ragged TMA descriptors clip by the same means. Sending whole boxes this way too
// would cost attention 2% of its speed on an H100.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/device/ptx.cuh"
#include "pagewarp/device/tensor_map.cuh"

namespace pagewarp {

/// Pass it to the kernel as a `__grid_constant__` parameter, or keep it in global memory.
struct PagedTensorMap {
  static constexpr int kLowStrideLog2 = 4;    ///< Of the clipping descriptor's axis 2, in bytes.
  static constexpr int kHighStrideLog2 = 34;  ///< Of its axis 3.
  static constexpr uint32_t kOffsetExtent = 1 << 30;  ///< Of both those axes.

  CUtensorMap plain;     ///< For whole boxes.
  CUtensorMap clipping;  ///< For boxes at a sequence's edge.
  PagedTensor tensor;  ///< For its shape and strides. The address that counts is the descriptors'.
  int box_rows;        ///< Tokens in a box.

  /// Turns a box's coordinates for `plain` into those for `clipping`, and returns that descriptor.
  /// The box's last `rows` become zeros, or its first `-rows`.
  PAGEWARP_DEVICE const CUtensorMap* clip(int32_t (&at)[4], int rows) const {
    const uint64_t offset = tensor.offset({at[3], at[1]}, at[2]) - rows * tensor.token_stride;
    at[1] = rows;
    at[2] = (offset >> kLowStrideLog2) % kOffsetExtent;
    at[3] = offset >> kHighStrideLog2;
    return &clipping;
  }

  /// Brings both descriptors into TMA's cache.
  PAGEWARP_DEVICE void prefetch() const {
    ptx::prefetch_tensor_map(&plain);
    ptx::prefetch_tensor_map(&clipping);
  }
};

/// For loading row-major tiles of type `View` from `tensor`, which must not be empty. A tile is cut
/// into at most 32 boxes of `box_rows` rows. With a page table, `box_rows` must divide the page
/// size.
template <class View>
PagedTensorMap encode_paged_tensor_map(const PagedTensor& tensor, int box_rows,
                                       L2Fetch fetch = L2Fetch::bytes_128) {
  using Layout = typename View::Layout;
  if (box_rows <= 0 || View::kRows % box_rows != 0 || View::kRows / box_rows > 32 ||
      box_rows * Layout::kSpanBytes % 128 != 0) {
    throw std::invalid_argument("box_rows is " + std::to_string(box_rows) + "; it must cut " +
                                std::to_string(View::kRows) +
                                " rows into at most 32 equal boxes, each a multiple of 128 bytes");
  }

  using Map = PagedTensorMap;
  return {.plain = encode_tensor_map<Layout>(
              tensor.data, {tensor.width, tensor.page_size, tensor.heads, tensor.pages},
              {tensor.token_stride, tensor.head_stride, tensor.page_stride}, box_rows, fetch),
          .clipping = encode_tensor_map<Layout>(
              tensor.data, {tensor.width, box_rows, Map::kOffsetExtent, Map::kOffsetExtent},
              {tensor.token_stride, int64_t{1} << Map::kLowStrideLog2,
               int64_t{1} << Map::kHighStrideLog2},
              box_rows, fetch),
          .tensor = tensor,
          .box_rows = box_rows};
}

}  // namespace pagewarp
