// The C ABI's twins of the C++ API's types.
#pragma once

#include <algorithm>

#include "pagewarp/pagewarp.h"
#include "pagewarp/tensor.hpp"

namespace pagewarp::test {

inline pagewarp_tensor to_c(const Tensor& tensor) {
  pagewarp_tensor result{
      tensor.data, static_cast<int32_t>(tensor.dtype), tensor.device, tensor.rank, {}, {}};
  std::ranges::copy(tensor.shape, result.shape);
  std::ranges::copy(tensor.strides, result.strides);
  return result;
}

}  // namespace pagewarp::test
