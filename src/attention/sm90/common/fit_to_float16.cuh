// e4m3 widens to float16 in one instruction a pair, and to bfloat16 in four. So over an FP8 cache
// it is the bfloat16 queries that change their type. A row is divided by a power of two to fit
// float16's range, and its scores are multiplied by that again.
#pragma once

#include <cstdint>

#include "pagewarp/device/ptx.cuh"
#include "pagewarp/device/warp.cuh"

namespace pagewarp::gpu {

/// Of a row whose bfloat16 pairs `kLanes` neighbouring lanes hold. A NaN does not count.
template <int kLanes, int kPairs>
PAGEWARP_DEVICE float largest_magnitude(const uint32_t (&pairs)[kPairs]) {
  __nv_bfloat162 both = __float2bfloat162_rn(0);
  PAGEWARP_UNROLL
  for (int i = 0; i < kPairs; ++i) {
    both = __hmax2(both, __habs2(reinterpret_cast<const __nv_bfloat162&>(pairs[i])));
  }
  float largest = fmaxf(__low2float(both), __high2float(both));
  PAGEWARP_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
  }
  return largest;
}

/// What brings a row's `largest` element to 2^14. Elements down to 2^-31 of it then stay exact, and
/// smaller ones are below the rounding of a score's sum.
PAGEWARP_DEVICE float fitting_divisor(float largest) {
  constexpr uint32_t kExponentBits = 0x7F800000;
  return __uint_as_float(__float_as_uint(fmaxf(largest, 0x1p-100F)) & kExponentBits) * 0x1p-14F;
}

/// Turns bfloat16 pairs into float16 ones, divided by a power of two.
template <int kPairs>
PAGEWARP_DEVICE void divide_into_float16(uint32_t (&pairs)[kPairs], float divisor) {
  const __nv_bfloat162 factor = __float2bfloat162_rn(ptx::reciprocal(divisor));
  PAGEWARP_UNROLL
  for (int i = 0; i < kPairs; ++i) {
    const __nv_bfloat162 fitted = reinterpret_cast<const __nv_bfloat162&>(pairs[i]) * factor;
    const float2 wide = ptx::unpack<__nv_bfloat16>(reinterpret_cast<const uint32_t&>(fitted));
    pairs[i] = ptx::pack<__half>(wide.x, wide.y);
  }
}

}  // namespace pagewarp::gpu
