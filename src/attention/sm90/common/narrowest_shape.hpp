// Picks a kernel from a table that is ordered by width.
#pragma once

#include <algorithm>

#include "attention/problem/problem.hpp"

namespace pagewarp::gpu {

/// The first of `shapes` that serves the problem and `suits` it, or their number if none does.
int narrowest_shape(const auto& shapes, const Problem& problem, auto suits) {
  const auto* shape = std::ranges::find_if(
      shapes, [&](const auto& candidate) { return candidate.serves(problem) && suits(candidate); });
  return static_cast<int>(shape - shapes.begin());
}

int narrowest_shape(const auto& shapes, const Problem& problem) {
  return narrowest_shape(shapes, problem, [](const auto&) { return true; });
}

}  // namespace pagewarp::gpu
