// Encodes TMA descriptors on the host, for tiles of a swizzled layout.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace pagewarp {

/// What a miss in L2 brings in. HBM is about 3% faster in runs of 256 bytes, if all are wanted.
enum class L2Fetch {
  bytes_128,  ///< One cache line.
  bytes_256,  ///< Two.
};

/// How far a box reaches on axes 1 and 2. A tile gets its lines layer after layer.
struct Box {
  int lines;   ///< On axis 1.
  int layers;  ///< On axis 2.
};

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

/// Copies go by size alone. Only a reduction needs to know that its elements are floats.
template <class T>
constexpr CUtensorMapDataType tensor_map_type() {
  static_assert(sizeof(T) == 1 || sizeof(T) == 2 || sizeof(T) == 4 || sizeof(T) == 8);
  if (sizeof(T) == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (sizeof(T) == 2) return CU_TENSOR_MAP_DATA_TYPE_UINT16;
  if (sizeof(T) == 8) return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  return std::is_same_v<T, float> ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                  : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

}  // namespace detail

/// A descriptor whose box is one panel of `Layout` wide on axis 0, and 1 on axes that
/// `Box` does not name. Axis 0 is contiguous, and `strides` are the bytes of the axes after it.
template <class Layout, size_t kRank>
CUtensorMap encode_tensor_map(void* data, const int64_t (&extents)[kRank],
                              const int64_t (&strides)[kRank - 1], Box reach,
                              L2Fetch fetch = L2Fetch::bytes_128) {
  constexpr auto kSwizzle = Layout::kSpanBytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                            : Layout::kSpanBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                            : Layout::kSpanBytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                       : CU_TENSOR_MAP_SWIZZLE_NONE;
  const cuuint32_t box[]{Layout::kPanelWidth, cuuint32_t(reach.lines), cuuint32_t(reach.layers), 1,
                         1};
  const cuuint32_t steps[]{1, 1, 1, 1, 1};
  const auto promotion = fetch == L2Fetch::bytes_256 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                     : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMap descriptor;
  const CUresult result = detail::tensor_map_encoder()(
      &descriptor, detail::tensor_map_type<typename Layout::Element>(), kRank, data,
      reinterpret_cast<const cuuint64_t*>(extents), reinterpret_cast<const cuuint64_t*>(strides),
      box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, kSwizzle, promotion,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
  }
  return descriptor;
}

/// The same with boxes of one layer.
template <class Layout, size_t kRank>
CUtensorMap encode_tensor_map(void* data, const int64_t (&extents)[kRank],
                              const int64_t (&strides)[kRank - 1], int box_lines,
                              L2Fetch fetch = L2Fetch::bytes_128) {
  return encode_tensor_map<Layout>(data, extents, strides, Box{box_lines, 1}, fetch);
}

}  // namespace pagewarp
