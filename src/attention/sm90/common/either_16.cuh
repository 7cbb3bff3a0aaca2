// A kernel over an FP8 cache multiplies in float16 whatever its call's type is. That type shows
// only at its edges, so one kernel serves both, and looks the type up there.
#pragma once

#include <cstdint>
#include <type_traits>

#include "pagewarp/device/ptx.cuh"
#include "pagewarp/tensor.hpp"

namespace pagewarp::gpu {

/// Stands for bfloat16 or float16.
struct Either16 {
  uint16_t bits;
};

/// As `ptx::pack`. `dtype` says which type an `Either16` is.
template <class T>
PAGEWARP_DEVICE uint32_t pack_as(DType dtype, float low, float high) {
  if constexpr (std::is_same_v<T, Either16>) {
    return dtype == DType::float16 ? ptx::pack<__half>(low, high)
                                   : ptx::pack<__nv_bfloat16>(low, high);
  } else {
    return ptx::pack<T>(low, high);
  }
}

template <class T>
PAGEWARP_DEVICE float to_float(DType dtype, T element) {
  if constexpr (std::is_same_v<T, Either16>) {
    return dtype == DType::float16 ? ptx::unpack<__half>(element.bits).x
                                   : ptx::unpack<__nv_bfloat16>(element.bits).x;
  } else {
    return static_cast<float>(element);
  }
}

}  // namespace pagewarp::gpu
