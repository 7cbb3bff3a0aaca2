// What <bit> has for the host alone.
#pragma once

#include <bit>

#include "pagewarp/device/portable.hpp"

namespace pagewarp {

/// For `x > 0`.
PAGEWARP_HOST_DEVICE int floor_log2(int x) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(x);
#else
  return 31 - std::countl_zero(static_cast<unsigned>(x));
#endif
}

}  // namespace pagewarp
