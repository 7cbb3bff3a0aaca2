// A view of memory that the caller owns.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "pagewarp/export.h"

namespace pagewarp {

/// The type of a tensor's elements.
enum class DType : int32_t {
  float32 = 1,      ///< IEEE binary32.
  float16 = 2,      ///< IEEE binary16.
  bfloat16 = 3,     ///< The upper half of a float32.
  int32 = 4,        ///< For lengths, offsets and page ids.
  int64 = 5,        ///< For slots, positions, addresses and tree masks.
  float8_e4m3 = 6,  ///< FP8 with no infinity, as PyTorch's `float8_e4m3fn`.
  uint8 = 7         ///< For MXFP4's codes and scales, and for caches of records.
};

/// The size of one element.
constexpr int element_bytes(DType dtype) {
  if (dtype == DType::int64) return 8;
  if (dtype == DType::float8_e4m3 || dtype == DType::uint8) return 1;
  return dtype == DType::float16 || dtype == DType::bfloat16 ? 2 : 4;
}

/// Where a tensor lives: `kCpu`, or the ordinal of a CUDA device.
using Device = int32_t;
/// Host memory, and the CPU back end.
inline constexpr Device kCpu = -1;

/// A strided view. The default, of rank 0, stands for an absent argument.
struct PAGEWARP_EXPORT Tensor {
  static constexpr int kMaxRank = 4;  ///< The most axes.

  void* data = nullptr;                     ///< The first element.
  DType dtype = DType::float32;             ///< Of the elements.
  Device device = kCpu;                     ///< Where `data` lies.
  int32_t rank = 0;                         ///< The axes in use.
  std::array<int64_t, kMaxRank> shape{};    ///< The size of each axis.
  std::array<int64_t, kMaxRank> strides{};  ///< In elements.

  /// A view of row-major memory with no gaps.
  static Tensor contiguous(const void* data, DType dtype, Device device,
                           std::initializer_list<int64_t> shape);

  /// Whether the argument is given.
  explicit operator bool() const { return rank != 0; }
};

}  // namespace pagewarp
