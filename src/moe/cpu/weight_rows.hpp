// A row of an expert's weights in float32, scales included, from any of the formats.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "moe/problem/packing.hpp"
#include "moe/problem/problem.hpp"
#include "runtime/cpu/elements.hpp"

namespace pagewarp::cpu {

struct Mxfp4 {
  static constexpr WeightFormat kFormat = WeightFormat::mxfp4;

  /// From 1 on, e2m1's bits are the end of a float32's exponent and the start of its mantissa.
  static float value(uint32_t code) {
    constexpr auto kHalf = std::bit_cast<uint32_t>(0.5F);
    const uint32_t magnitude = code & 7;
    const uint32_t bits = magnitude < 2 ? magnitude * kHalf : kHalf + (magnitude << 22);
    return std::bit_cast<float>(bits | (code & 8) << 28);
  }

  /// The top bit of the mantissa makes 2^-127 of the exponent 0, and NaN of 255.
  static float scale(const uint32_t* words, int index) {
    const uint32_t exponent = words[index / 4] >> index % 4 * 8 & 0xFF;
    return std::bit_cast<float>(exponent << 23 | (exponent % 255 == 0 ? 1U << 22 : 0));
  }
};

struct Int4 {
  static constexpr WeightFormat kFormat = WeightFormat::int4;

  static float value(uint32_t code) { return static_cast<float>(static_cast<int>(code) - 8); }

  static float scale(const uint32_t* words, int index) {
    return BFloat16::widen(static_cast<uint16_t>(words[index / 2] >> index % 2 * 16));
  }
};

/// `row` is one of the eight that a row of chunks has. packing.hpp describes the order.
template <class Format>
void widen_packed_row(float* target, const uint32_t* chunks, int row, int depth) {
  using namespace experts;
  constexpr int kRuns = kChunkDepth / kGroupDepth;
  constexpr int kColumns = 8;  // That a quad has as the same pair.
  static_assert(column_of(3, 2, 1) == 2 * kColumns + 7);
  for (int run = 0; run < depth / kGroupDepth; ++run) {
    const uint32_t* chunk = chunks + ptrdiff_t{run / kRuns} * chunk_words(Format::kFormat);
    const float scale = Format::scale(chunk + kCodeWords, row * kRuns + run % kRuns);
    std::array<uint32_t, kColumns> halves;
#pragma GCC unroll 8
    for (int i = 0; i < kColumns; ++i) {
      halves[i] = chunk[(4 * row + i / 2) * kRuns + run % kRuns] >> i % 2 * 16;
    }
#pragma GCC unroll 4
    for (int pair = 0; pair < 4; ++pair, target += kColumns) {
#pragma omp simd
      for (int i = 0; i < kColumns; ++i) {
        target[i] = Format::value(read_code(Format::kFormat, pair, halves[i])) * scale;
      }
    }
  }
}

inline void widen_fp8_row(float* target, const uint8_t* codes, const float* scales, int depth) {
  for (int first = 0; first < depth; first += experts::kScaleBlock) {
    const float scale = *scales++;
    const int end = lesser(first + experts::kScaleBlock, depth);
#pragma omp simd
    for (int i = first; i < end; ++i) target[i] = Float8::widen(codes[i]) * scale;
  }
}

inline void read_weight_row(float* target, const experts::Problem& problem,
                            const experts::Matrices& weights, int expert, int half, int feature) {
  const char* matrix = weights.data + expert * weights.expert_stride;
  if (experts::has_4_bits(problem.format)) {
    const int row = half * weights.half_rows + feature;
    const auto* chunks =
        reinterpret_cast<const uint32_t*>(matrix + row / experts::kChunkRows * weights.row_stride);
    problem.format == WeightFormat::mxfp4
        ? widen_packed_row<Mxfp4>(target, chunks, row % experts::kChunkRows, weights.depth)
        : widen_packed_row<Int4>(target, chunks, row % experts::kChunkRows, weights.depth);
    return;
  }
  const int row = weights.row(half, feature);
  const char* source = matrix + row * weights.row_stride;
  if (problem.format == WeightFormat::fp8_block) {
    widen_fp8_row(target, reinterpret_cast<const uint8_t*>(source), weights.scales_of(expert, row),
                  weights.depth);
  } else {
    read_row(target, source, problem.dtype, weights.depth);
  }
}

}  // namespace pagewarp::cpu
