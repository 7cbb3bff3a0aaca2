// What the expert layer's kernels do alike with single numbers and with vectors of eight features.
#pragma once

#include <cstdint>

#include "moe/problem/problem.hpp"
#include "pagewarp/device/ptx.cuh"

namespace pagewarp::experts {

inline constexpr int kHalves = 2;  ///< Of a product's weights: see `Matrices`.

/// 16-bit features in the 16 bytes that a thread moves at once.
inline constexpr int kVectorFeatures = 8;

template <class T>
PAGEWARP_DEVICE float read(const Floats& floats, int row, int column) {
  const int64_t index = row * floats.stride + column;
  return floats.is_float32 ? static_cast<const float*>(floats.data)[index]
                           : static_cast<float>(static_cast<const T*>(floats.data)[index]);
}

/// 0 if there is none, and past the features.
template <class T>
PAGEWARP_DEVICE float read_bias(const Matrices& weights, int expert, int half, int feature) {
  const bool has_one = weights.bias.data != nullptr && feature < weights.half_rows;
  return has_one ? read<T>(weights.bias, expert, weights.row(half, feature)) : 0;
}

/// Eight features in float32.
struct Vector {
  float values[kVectorFeatures]{};

  template <class T>
  PAGEWARP_DEVICE static Vector unpack(uint4 bits) {
    const float2 a = ptx::unpack<T>(bits.x);
    const float2 b = ptx::unpack<T>(bits.y);
    const float2 c = ptx::unpack<T>(bits.z);
    const float2 d = ptx::unpack<T>(bits.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  template <class T>
  PAGEWARP_DEVICE uint4 pack() const {
    const auto pair = [&](int first) { return ptx::pack<T>(values[first], values[first + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  PAGEWARP_DEVICE void add(float factor, const Vector& other) {
    PAGEWARP_UNROLL
    for (int i = 0; i < kVectorFeatures; ++i) values[i] = fmaf(factor, other.values[i], values[i]);
  }
};

/// A row as vectors.
PAGEWARP_DEVICE uint4* vectors_of(const Rows& rows, int64_t row) {
  return reinterpret_cast<uint4*>(rows[row]);
}

}  // namespace pagewarp::experts
