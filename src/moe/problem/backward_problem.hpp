// A backward call of the expert layer that has passed the host's checks.
#pragma once

#include <cstdint>

#include "moe/problem/problem.hpp"

namespace pagewarp::experts {

/// The gradient of one product's weights, in the type of the tokens. Each row is contiguous.
struct MatrixGradients {
  char* data = nullptr;
  int64_t expert_stride = 0;  ///< In bytes.
  int64_t row_stride = 0;     ///< In bytes.
};

/// A gradient that is null is not wanted. The others are written whole.
struct BackwardProblem {
  /// Plain weights that are not interleaved, with `preactivation` and without `out`.
  Problem forward;
  Rows d_out{};
  Rows d_x{};
  MatrixGradients d_gate_up{};
  MatrixGradients d_down{};
  // Contiguous, and each in the type of the argument that it belongs to.
  void* d_weights = nullptr;
  void* d_gate_up_bias = nullptr;
  void* d_down_bias = nullptr;
};

}  // namespace pagewarp::experts
