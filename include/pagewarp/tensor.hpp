// A view of memory that the caller owns.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "pagewarp/export.h"

namespace pagewarp {

enum class DType : int32_t {
  float32 = 1,
  float16 = 2,
  bfloat16 = 3,
  int32 = 4,
  int64 = 5,
  float8_e4m3 = 6
};

constexpr int element_bytes(DType dtype) {
  if (dtype == DType::int64) return 8;
  if (dtype == DType::float8_e4m3) return 1;
  return dtype == DType::float16 || dtype == DType::bfloat16 ? 2 : 4;
}

/// Where a tensor lives: `kCpu`, or the ordinal of a CUDA device.
using Device = int32_t;
inline constexpr Device kCpu = -1;

/// A strided view. The default, of rank 0, stands for an absent argument.
struct PAGEWARP_EXPORT Tensor {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device = kCpu;
  int32_t rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};  ///< In elements.

  /// A view of row-major memory with no gaps.
  static Tensor contiguous(const void* data, DType dtype, Device device,
                           std::initializer_list<int64_t> shape);

  explicit operator bool() const { return rank != 0; }
};

}  // namespace pagewarp
