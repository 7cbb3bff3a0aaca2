// A float32 matrix that products are added to, on all threads. Every product of the backward pass
// has a right operand with contiguous columns, so vectors run along those and nothing is
// transposed.
#pragma once

#include "moe/cpu/float_rows.hpp"
#include "moe/problem/problem.hpp"
#include "runtime/cpu/instruction_set.hpp"

namespace pagewarp::cpu {

/// A row for each step of a product's depth.
struct RightOperand {
  experts::Rows rows;
  DType dtype;
};

inline RightOperand as_right(Tile tile) {
  const auto stride = static_cast<int64_t>(tile.stride * sizeof(float));
  return {.rows = {reinterpret_cast<char*>(tile.data), stride}, .dtype = DType::float32};
}

class ProductSum {
 public:
  /// `width` is a multiple of `kMaxLanes`.
  ProductSum(int most_rows, int width, InstructionSet set)
      : sums_(most_rows, width), width_(width), set_(set) {}

  /// Begins a sum of so many rows, from 0.
  void restart(int rows);

  /// The order of each element's sum does not depend on the threads.
  void add(LeftOperand left, RightOperand right, int depth);

  /// Rounds the sum to `dtype`.
  void write(experts::Rows target, DType dtype) const;

  float* operator[](int row) const { return sums_[row]; }

 private:
  FloatRows sums_;
  int rows_ = 0;
  int width_;
  InstructionSet set_;
};

}  // namespace pagewarp::cpu
