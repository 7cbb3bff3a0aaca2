// Rounds activations to e4m3, with the largest of each `kScaleBlock` at the top of that range.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "moe/sm90/elements.cuh"
#include "moe/sm90/scratch.hpp"
#include "pagewarp/device/warp.cuh"

namespace pagewarp::experts {

/// Of a block whose largest magnitude is given. One of zeros has a scale too.
PAGEWARP_DEVICE float fp8_scale(float largest) {
  constexpr float kLargestFp8 = 448;
  return fmaxf(largest, 0x1p-100F) * (1 / kLargestFp8);
}

PAGEWARP_DEVICE uint16_t to_fp8(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

/// The whole warp makes the call. Sixteen neighbours have a block, with zeros past the row's end.
PAGEWARP_DEVICE void quantise(uint4 bits, const Activations& target, int64_t row, int feature,
                              bool is_live) {
  const Vector vector = Vector::unpack<__nv_bfloat16>(bits);
  float largest = 0;
  PAGEWARP_UNROLL
  for (const float value : vector.values) largest = fmaxf(largest, fabsf(value));
  PAGEWARP_UNROLL
  for (int distance = 1; distance < kScaleBlock / kVectorFeatures; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
  }

  const float scale = fp8_scale(largest);
  const float factor = ptx::reciprocal(scale);
  const auto two = [&](int i) -> uint32_t {
    return to_fp8(vector.values[i] * factor, vector.values[i + 1] * factor);
  };
  ptx::store_if(is_live, reinterpret_cast<float2*>(target[row] + feature),
                {__uint_as_float(two(0) | two(2) << 16), __uint_as_float(two(4) | two(6) << 16)});
  ptx::store_if(is_live && feature % kScaleBlock == 0,
                target.scales + row * target.row_scales + feature / kScaleBlock, scale);
}

/// A row of `width` bfloat16 features. The whole warp makes the call.
PAGEWARP_DEVICE void quantise_row(const Rows& source, const Activations& target, int row,
                                  int width) {
  constexpr int kBatch = 8;  // Loads that wait for memory together.
  constexpr int kWarpFeatures = kWarpThreads * kVectorFeatures;
  for (int first = 0; first < width; first += kBatch * kWarpFeatures) {
    const auto feature = [&](int i) {
      return first + i * kWarpFeatures + lane_index() * kVectorFeatures;
    };
    uint4 vectors[kBatch];
    PAGEWARP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      vectors[i] =
          feature(i) < width ? vectors_of(source, row)[feature(i) / kVectorFeatures] : uint4{};
    }
    PAGEWARP_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      quantise(vectors[i], target, row, feature(i), feature(i) < width);
    }
  }
}

}  // namespace pagewarp::experts
