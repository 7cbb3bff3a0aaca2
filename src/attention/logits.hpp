// How a score q·k becomes a logit, split so that the common case costs nothing of its own.
#pragma once

#include <numbers>

#include "plan/problem.hpp"

namespace pagewarp::gpu {

/// logit = outer * shape(inner * score). The softmax folds `outer` into the multiply-add before
/// each exponential. It compares and masks before that, so `outer` has to be positive.
struct LogitMap {
  enum class Shape {
    none,    ///< The score as it is.
    linear,  ///< For a scale of 0 or less.
    tanh,    ///< For a softcap.
  };

  Shape shape;
  float inner;
  float outer;
  float outer_log2;  ///< `outer` for base-2 exponentials.

  static LogitMap of(const Problem& problem) {
    const auto with = [](Shape shape, float inner, float outer) {
      return LogitMap{shape, inner, outer, outer * std::numbers::log2e_v<float>};
    };
    if (problem.softcap > 0) {
      return with(Shape::tanh, problem.scale / problem.softcap, problem.softcap);
    }
    return problem.scale > 0 ? with(Shape::none, 1, problem.scale)
                             : with(Shape::linear, problem.scale, 1);
  }
};

}  // namespace pagewarp::gpu
