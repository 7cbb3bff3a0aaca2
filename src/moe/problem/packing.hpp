// The packed form of 4-bit weights: int32 [E, N / 8, ceil(K / 64), words of a chunk].
//
// wgmma wants each thread to hold columns 2q, 2q + 1, 2q + 8 and 2q + 9 of every 16, where q is its
// lane of a quad. A checkpoint's order would have it pick single bytes. So a chunk, 8 rows by 64
// columns, has each lane's codes in two words of its own, and the chunk's scales after them:
//
//   words 0 to 63    lane 4 * row + q has words 2 * lane (columns 0 to 31) and 2 * lane + 1
//   then             for each row, the scales of those two runs of 32: bytes, or bfloat16
//
// Each half of a word has one column of each of the lane's four pairs, so one mask gives both
// halves of a register. Columns past K have codes and scales of 0.
#pragma once

#include <cstdint>

#include "pagewarp/device/portable.hpp"
#include "pagewarp/moe.hpp"

namespace pagewarp::experts {

inline constexpr int kChunkRows = 8;
inline constexpr int kChunkDepth = 64;
inline constexpr int kGroupDepth = 32;  ///< Under one scale.
inline constexpr int kCodeWords = kChunkRows * kChunkDepth / 8;

PAGEWARP_HOST_DEVICE constexpr bool has_4_bits(WeightFormat format) {
  return format == WeightFormat::mxfp4 || format == WeightFormat::int4;
}

PAGEWARP_HOST_DEVICE constexpr int scale_bytes(WeightFormat format) {
  return format == WeightFormat::mxfp4 ? 1 : 2;
}

PAGEWARP_HOST_DEVICE constexpr int chunk_words(WeightFormat format) {
  return kCodeWords + kChunkRows * (kChunkDepth / kGroupDepth) * scale_bytes(format) / 4;
}

/// The column, within its run of 32, that lane `q` of a quad has as a half of a pair.
PAGEWARP_HOST_DEVICE constexpr int column_of(int q, int pair, int half) {
  return pair * 8 + 2 * q + half;
}

/// Where half a word has a pair's code. INT4's are nibbles. MXFP4's lie so that a shift makes
/// bfloat16 of three of them, and the fourth fills the gaps. With s the sign and m the mantissa:
///
///   bit    15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
///   pair    0  3  3  1  3  3  2  0  0  0  1  1  1  2  2  2
///           s e0  m  s  s e1  s e1 e0  m e1 e0  m e1 e0  m
PAGEWARP_HOST_DEVICE constexpr uint32_t place_code(WeightFormat format, int pair, uint32_t code) {
  if (format == WeightFormat::int4) return code << 4 * pair;
  return pair < 3 ? ((code & 8) << 6 | (code & 7)) << (6 - 3 * pair)
                  : (code & 3) << 13 | code >> 2 << 10;
}

/// The inverse, from the low half of `bits`.
PAGEWARP_HOST_DEVICE constexpr uint32_t read_code(WeightFormat format, int pair, uint32_t bits) {
  if (format == WeightFormat::int4) return bits >> 4 * pair & 0xF;
  return pair < 3 ? (bits >> (12 - 3 * pair) & 8) | (bits >> (6 - 3 * pair) & 7)
                  : (bits >> 8 & 0xC) | (bits >> 13 & 3);
}

/// A call of `pack_experts` that has passed the host's checks. Strides count bytes, and each row of
/// codes or scales is contiguous.
struct Packing {
  WeightFormat format;
  int experts;
  int rows;   ///< A multiple of 32.
  int depth;  ///< A multiple of 32.
  bool interleaved;
  const uint8_t* codes;
  int64_t code_expert_stride;
  int64_t code_row_stride;
  const uint8_t* scales;
  int64_t scale_expert_stride;
  int64_t scale_row_stride;
  uint32_t* packed;  ///< Contiguous.

  PAGEWARP_HOST_DEVICE int row_chunks() const { return ceil_div(depth, kChunkDepth); }
  PAGEWARP_HOST_DEVICE int64_t chunks() const {
    return int64_t{experts} * (rows / kChunkRows) * row_chunks();
  }

  PAGEWARP_HOST_DEVICE void write_word(int64_t chunk, int word) const {
    const int first_column = static_cast<int>(chunk % row_chunks()) * kChunkDepth;
    const int64_t stacked_row = chunk / row_chunks() * kChunkRows;
    const int64_t expert = stacked_row / rows;
    const int first_row = static_cast<int>(stacked_row % rows);

    uint32_t bits = 0;
    if (word < kCodeWords) {
      const uint8_t* row =
          codes + expert * code_expert_stride + source_row(first_row + word / 8) * code_row_stride;
      for (int i = 0; i < 8; ++i) {
        const int column =
            first_column + word % 2 * kGroupDepth + column_of(word / 2 % 4, i / 2, i % 2);
        const uint32_t code = column < depth ? row[column / 2] >> column % 2 * 4 & 0xFU : 0;
        bits |= place_code(format, i / 2, code) << i % 2 * 16;
      }
    } else {
      const int size = scale_bytes(format);
      for (int byte = 0; byte < 4; ++byte) {
        const int scale = ((word - kCodeWords) * 4 + byte) / size;
        const int group = first_column / kGroupDepth + scale % 2;
        const uint8_t* row = scales + expert * scale_expert_stride +
                             source_row(first_row + scale / 2) * scale_row_stride;
        if (group * kGroupDepth < depth)
          bits |= uint32_t{row[group * size + byte % size]} << 8 * byte;
      }
    }
    packed[chunk * chunk_words(format) + word] = bits;
  }

 private:
  PAGEWARP_HOST_DEVICE int source_row(int row) const {
    return interleaved ? row % (rows / 2) * 2 + row / (rows / 2) : row;
  }
};

}  // namespace pagewarp::experts
