// A grouped product by packed weights that has passed the host's checks: one of the layer's two
// products alone, for callers who dispatch their tokens themselves.
#pragma once

#include <cstdint>

#include "moe/problem/problem.hpp"

namespace pagewarp::experts {

/// It has at least one row and expert. `x` and `out` are bfloat16.
struct ProductProblem {
  WeightFormat format = WeightFormat::fp8_block;  ///< Not plain.
  int rows = 0;
  int experts = 0;
  const int32_t* ends = nullptr;  ///< Of each expert's rows. Rows past the last get zeros.
  Rows x{};
  Rows out{};
  Matrices weights{};
  bool is_gated = false;  ///< Then `out` is as wide as one half of the weights.
  Gate gate{};
};

}  // namespace pagewarp::experts
