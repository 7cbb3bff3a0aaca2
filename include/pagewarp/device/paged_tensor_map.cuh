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
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "pagewarp/device/paged_layout.hpp"
#include "pagewarp/device/ptx.cuh"

namespace pagewarp {

/// Pass it to the kernel as a `__grid_constant__` parameter, or keep it in global memory.
struct PagedTensorMap {
  static constexpr int kLowStrideLog2 = 4;
  static constexpr int kHighStrideLog2 = 34;
  static constexpr uint32_t kOffsetExtent = 1 << 30;

  CUtensorMap plain;
  CUtensorMap clipping;
  PagedTensor tensor;  ///< For its shape and strides. The address that counts is the descriptors'.
  int box_rows;

  PAGEWARP_DEVICE void prefetch() const {
    ptx::prefetch_tensor_map(&plain);
    ptx::prefetch_tensor_map(&clipping);
  }
};

/// What a miss in L2 brings in. HBM is about 3% faster in runs of 256 bytes, if all are wanted.
enum class L2Fetch { bytes_128, bytes_256 };

namespace detail {

/// Found through the runtime, so that nothing links to the driver's library.
inline PFN_cuTensorMapEncodeTiled_v12000 tensor_map_encoder() {
  static const auto encoder = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    if (function == nullptr) throw std::runtime_error("the driver lacks cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  return encoder;
}

/// A descriptor of four axes whose box is one panel of `Layout` wide and `box_rows` tall.
template <class Layout>
CUtensorMap encode_descriptor(void* data, const int64_t (&extents)[4], const int64_t (&strides)[3],
                              int box_rows, L2Fetch fetch) {
  constexpr int kElementBytes = sizeof(typename Layout::Element);
  static_assert(kElementBytes == 1 || kElementBytes == 2 || kElementBytes == 4);
  constexpr auto kType = kElementBytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                         : kElementBytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                              : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  constexpr auto kSwizzle = Layout::kSpanBytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                            : Layout::kSpanBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_32B;
  const cuuint32_t box[]{Layout::kPanelWidth, cuuint32_t(box_rows), 1, 1};
  const cuuint32_t steps[]{1, 1, 1, 1};
  const auto promotion = fetch == L2Fetch::bytes_256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                     : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMap descriptor;
  const CUresult result = tensor_map_encoder()(
      &descriptor, kType, 4, data, reinterpret_cast<const cuuint64_t*>(extents),
      reinterpret_cast<const cuuint64_t*>(strides), box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      kSwizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
  }
  return descriptor;
}

}  // namespace detail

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
  return {.plain = detail::encode_descriptor<Layout>(
              tensor.data, {tensor.width, tensor.page_size, tensor.heads, tensor.pages},
              {tensor.token_stride, tensor.head_stride, tensor.page_stride}, box_rows, fetch),
          .clipping = detail::encode_descriptor<Layout>(
              tensor.data, {tensor.width, box_rows, Map::kOffsetExtent, Map::kOffsetExtent},
              {tensor.token_stride, int64_t{1} << Map::kLowStrideLog2,
               int64_t{1} << Map::kHighStrideLog2},
              box_rows, fetch),
          .tensor = tensor,
          .box_rows = box_rows};
}

}  // namespace pagewarp
