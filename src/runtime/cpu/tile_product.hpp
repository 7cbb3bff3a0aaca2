// The product of two float32 tiles that lie in the cache.
#pragma once

#include <algorithm>
#include <cstddef>

#include "runtime/cpu/instruction_set.hpp"
#include "runtime/cpu/simd.hpp"

namespace pagewarp::cpu {

/// The stride of rows of `width` floats: an odd number of cache lines, which spreads a column over
/// all of the cache's sets.
constexpr int padded_stride(int width) { return round_up(width, kMaxLanes) | kMaxLanes; }

/// A row-major tile.
struct Tile {
  float* data;
  ptrdiff_t stride;

  float* row(int index) const { return data + index * stride; }
};

/// The left operand is read an element at a time, so either of its axes may be the contiguous one.
struct LeftOperand {
  const float* data;
  ptrdiff_t row_stride;
  ptrdiff_t depth_stride;

  float at(int row, int depth) const { return data[row * row_stride + depth * depth_stride]; }
};

inline LeftOperand as_stored(Tile tile) { return {tile.data, tile.stride, 1}; }
inline LeftOperand transposed(Tile tile) { return {tile.data, 1, tile.stride}; }

struct ProductShape {
  int rows;
  int columns;  ///< A multiple of the machine's lanes.
  int depth;
};

/// Computes a · b, and hands each vector of it to `finish(row, column, sums)` while it is still in
/// a register. The order of every sum is fixed.
template <class Machine, int kSlice, class Finish>
class TileProduct {
 public:
  TileProduct(LeftOperand a, Tile b, ProductShape shape, Finish finish)
      : a_(a), b_(b), shape_(shape), finish_(finish) {}

  void run() const { panels<kPatchVectors>(0); }

 private:
  using V = Simd<Machine::kLanes>;

  // A patch of sums takes three quarters of the registers. The rest hold a row of b and one a.
  static constexpr int kPatchRows = 6;
  static constexpr int kPatchVectors = Machine::kRegisters / 8;

  /// Columns go outermost, so that a panel of b stays in the first-level cache while a streams by.
  template <int Vectors>
  void panels(int column) const {
    constexpr int kWidth = Vectors * Machine::kLanes;
    for (; column + kWidth <= shape_.columns; column += kWidth) {
      patches<kPatchRows, Vectors>(0, column);
    }
    if constexpr (Vectors > 1) panels<Vectors / 2>(column);
  }

  template <int Rows, int Vectors>
  void patches(int row, int column) const {
    for (; row + Rows <= shape_.rows; row += Rows) patch<Rows, Vectors>(row, column);
    if constexpr (Rows > 1) patches<(Rows == kPatchRows ? 4 : Rows / 2), Vectors>(row, column);
  }

  /// Rounding grows with the length of a running sum, so each starts afresh after `kSlice` terms.
  template <int Rows, int Vectors>
  void patch(int row, int column) const {
    typename V::Floats totals[Rows][Vectors] = {};
    for (int begin = 0; begin < shape_.depth; begin += kSlice) {
      add_slice(totals, row, column, begin, std::min(begin + kSlice, shape_.depth));
    }
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) {
        finish_(row + i, column + j * Machine::kLanes, totals[i][j]);
      }
    }
  }

  template <int Rows, int Vectors>
  void add_slice(typename V::Floats (&totals)[Rows][Vectors], int row, int column, int begin,
                 int end) const {
    typename V::Floats sums[Rows][Vectors] = {};
    for (int depth = begin; depth < end; ++depth) {
      const float* b_row = b_.row(depth) + column;
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const float a = a_.at(row + i, depth);
#pragma GCC unroll 8
        for (int j = 0; j < Vectors; ++j) sums[i][j] += a * V::load(b_row + j * Machine::kLanes);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) totals[i][j] += sums[i][j];
    }
  }

  LeftOperand a_;
  Tile b_;
  ProductShape shape_;
  Finish finish_;
};

inline constexpr int kSliceTerms = 16;

template <class Machine, int kSlice = kSliceTerms, class Finish>
void multiply(LeftOperand a, Tile b, ProductShape shape, Finish finish) {
  run_on(Machine{},
         [&](Machine) { TileProduct<Machine, kSlice, Finish>(a, b, shape, finish).run(); });
}

/// The product of one row and one column. The order of its sum is fixed.
template <class Machine>
float dot(const float* a, const float* b, int depth) {
  using V = Simd<Machine::kLanes>;
  constexpr int kChains = 4;  // Independent sums, so that one multiply-add need not await another.
  typename V::Floats sums[kChains] = {};
  int i = 0;
  while (i + kChains * Machine::kLanes <= depth) {
#pragma GCC unroll 4
    for (auto& sum : sums) {
      sum += V::load(a + i) * V::load(b + i);
      i += Machine::kLanes;
    }
  }
  const typename V::Floats lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = 0;
  for (int lane = 0; lane < Machine::kLanes; ++lane) total += lanes[lane];
  for (; i < depth; ++i) total += a[i] * b[i];
  return total;
}

}  // namespace pagewarp::cpu
