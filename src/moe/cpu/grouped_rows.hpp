// Rows in float32, grouped by expert, and one product over them on all threads.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "moe/cpu/strip.hpp"
#include "runtime/cpu/instruction_set.hpp"

namespace pagewarp::cpu {

class FloatRows {
 public:
  FloatRows(int rows, int width)
      : stride_(padded_stride(width)),
        lines_(std::make_unique_for_overwrite<Line[]>(rows * stride_ / kMaxLanes)) {}

  float* operator[](int row) const {
    return reinterpret_cast<float*>(lines_.get()) + row * stride_;
  }

 private:
  struct alignas(64) Line {
    float floats[kMaxLanes];
  };

  size_t stride_;
  std::unique_ptr<Line[]> lines_;
};

/// An expert that has routes in a pass, and their rows.
struct Group {
  int expert;
  std::vector<RouteRows> routes;
};

/// Of `problem` it reads the types, the gate and the weights of `product`.
void multiply_groups(const experts::Problem& problem, MoeProduct product,
                     std::span<const Group> groups, InstructionSet set);

}  // namespace pagewarp::cpu
