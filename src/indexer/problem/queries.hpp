// Turning a model's index queries into what `select_keys` takes. Host and device.
#pragma once

#include <cmath>
#include <cstdint>

#include "indexer/problem/problem.hpp"
#include "rowwise/problem/rotary.hpp"

namespace pagewarp::indexer {

inline constexpr int kHeadStrips = kHeadDim / kStripColumns;

PAGEWARP_HOST_DEVICE float peak_of(const Strip& strip) {
  float peak = 0;
  for (const float x : strip.at) peak = fmaxf(peak, fabsf(x));
  return peak;
}

/// DeepSeek's rule: the least power of two that brings a head's peak within e4m3's range.
PAGEWARP_HOST_DEVICE float scale_for(float peak) {
  constexpr float kLeastPeak = 1e-4F;
  constexpr float kLargestCode = 448;
  int exponent = 0;
  const float fraction = frexpf(fmaxf(peak, kLeastPeak) / kLargestCode, &exponent);
  return ldexpf(1, fraction == 0.5F ? exponent - 1 : exponent);
}

/// A call of `quantise_queries` that has passed the host's checks. A row is a token's head.
struct QueryProblem {
  PagedTensor q{};
  DType dtype = DType::bfloat16;
  const char* weights = nullptr;
  int64_t weights_stride = 0;  ///< Between tokens, in bytes.
  DType weights_dtype = DType::float32;
  float weight_scale = 1;
  const int64_t* positions = nullptr;
  Rotary rotary{};
  char* codes = nullptr;
  float* scaled_weights = nullptr;

  PAGEWARP_HOST_DEVICE int rows() const { return q.page_size * q.heads; }

  template <class Memory>
  PAGEWARP_HOST_DEVICE Strip read(int row, int strip) const {
    const int token = row / q.heads;
    const int column = strip * kStripColumns;
    const char* source = q.row({0, token}, row % q.heads);
    const int64_t position = positions[token];
    if (column < 2 * rotary.pairs && rotary.holds(position)) {
      return rotary.rotate<Memory>(source, dtype, column, static_cast<int>(position));
    }
    return Memory::template read<kStripColumns>(source + column_offset(column, dtype), dtype);
  }

  /// `peak` is the whole row's.
  template <class Memory>
  PAGEWARP_HOST_DEVICE void write(int row, int strip, Strip values, float peak) const {
    const float scale = scale_for(peak);
    const float inverse = 1 / scale;
    for (float& x : values.at) x *= inverse;
    Memory::write_fp8(codes + (int64_t{row} * kHeadStrips + strip) * kStripColumns, values);
    if (strip != 0) return;
    const int token = row / q.heads;
    const char* source =
        weights + token * weights_stride + column_offset(row % q.heads, weights_dtype);
    const float weight = Memory::template read<1>(source, weights_dtype).at[0];
    scaled_weights[row] = rotary.holds(positions[token]) ? weight * scale * weight_scale : NAN;
  }
};

}  // namespace pagewarp::indexer
