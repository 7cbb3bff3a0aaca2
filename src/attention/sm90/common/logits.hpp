// How a score q·k becomes a logit, split so that the common case costs nothing of its own.
#pragma once

#include <numbers>

#include "pagewarp/device/portable.hpp"

namespace pagewarp::gpu {

/// logit = outer * shape(inner * score). The softmax folds `outer` into the multiply-add before
/// each exponential. It compares and masks before that, so `outer` has to be positive.
struct LogitMap {
  enum class Shape {
    none,    ///< The score as it is.
    linear,  ///< For a scale of 0 or less, or one that differs between rows.
    tanh,    ///< For a softcap.
  };

  Shape shape;
  float inner;
  float outer;
  float outer_log2;  ///< `outer` for base-2 exponentials.

  PAGEWARP_HOST_DEVICE static LogitMap of(float scale, float softcap) {
    const auto with = [](Shape shape, float inner, float outer) {
      return LogitMap{shape, inner, outer, outer * std::numbers::log2e_v<float>};
    };
    if (softcap > 0) return with(Shape::tanh, scale / softcap, softcap);
    return scale > 0 ? with(Shape::none, 1, scale) : with(Shape::linear, scale, 1);
  }
};

}  // namespace pagewarp::gpu
