// Rotary position embedding, one strip at a time. Host and device.
#pragma once

#include <cstdint>

#include "attention/cache/strip.hpp"

namespace pagewarp {

struct Rotary {
  /// A row of `pairs` values for each position.
  struct Table {
    const char* data = nullptr;
    int64_t row_stride = 0;  ///< In bytes.
  };

  Table cos{};
  Table sin{};
  DType dtype = DType::float32;
  int positions = 0;
  int pairs = 0;  ///< A multiple of kStripColumns, or 0 for no embedding.
  bool interleaved = false;

  PAGEWARP_HOST_DEVICE bool holds(int64_t position) const {
    return 0 <= position && position < positions;
  }

  /// The strip at `column` of a row, which is under 2 * pairs, as it is at `position`.
  template <class Memory>
  PAGEWARP_HOST_DEVICE Strip rotate(const char* row, DType row_dtype, int column,
                                    int position) const {
    const auto strip_at = [&](int first) {
      return Memory::template read<kStripColumns>(row + column_offset(first, row_dtype), row_dtype);
    };
    const Strip x = strip_at(column);
    Strip result{};
    if (interleaved) {
      constexpr int kPairs = kStripColumns / 2;
      const auto c = read<Memory, kPairs>(cos, position, column / 2);
      const auto s = read<Memory, kPairs>(sin, position, column / 2);
      for (int i = 0; i < kStripColumns; ++i) {
        const float partner = i % 2 == 0 ? -x.at[i + 1] : x.at[i - 1];
        result.at[i] = x.at[i] * c.at[i / 2] + partner * s.at[i / 2];
      }
    } else {
      const bool first_half = column < pairs;
      const int pair = first_half ? column : column - pairs;
      const Strip y = strip_at(first_half ? column + pairs : pair);
      const Strip c = read<Memory, kStripColumns>(cos, position, pair);
      const Strip s = read<Memory, kStripColumns>(sin, position, pair);
      for (int i = 0; i < kStripColumns; ++i) {
        result.at[i] = x.at[i] * c.at[i] + (first_half ? -y.at[i] : y.at[i]) * s.at[i];
      }
    }
    return result;
  }

 private:
  template <class Memory, int N>
  PAGEWARP_HOST_DEVICE Floats<N> read(const Table& table, int position, int pair) const {
    const char* row = table.data + position * table.row_stride;
    return Memory::template read<N>(row + column_offset(pair, dtype), dtype);
  }
};

}  // namespace pagewarp
