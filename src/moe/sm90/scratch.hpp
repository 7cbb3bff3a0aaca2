// The arrays that the expert layer keeps in its workspace. Sorting the routes by expert gives each
// a *place*. Whatever a call reads there, it wrote earlier.
#pragma once

#include <cstddef>

#include "moe/problem/problem.hpp"
#include "runtime/workspace_cutter.hpp"

namespace pagewarp::experts {

/// Rows of 16-bit features, or of FP8 ones with a scale for each `kScaleBlock`.
struct Activations : Rows {
  float* scales = nullptr;
  int row_scales = 0;
};

inline Activations take_activations(WorkspaceCutter& cutter, size_t rows, int width,
                                    bool is_fp8 = false) {
  Activations array;
  array.row_scales = is_fp8 ? ceil_div(width, kScaleBlock) : 0;
  array.stride = is_fp8 ? width : 2 * width;
  cutter.take(array.data, rows * array.stride);
  cutter.take(array.scales, rows * array.row_scales);
  return array;
}

using TileCounter = unsigned long long;

/// Of a call: the backward pass has four.
inline constexpr int kMostProducts = 4;

/// CTAs of the sort, each with a run of the routes.
inline constexpr int kMostSorters = 64;

/// The routes, sorted for the tiled regime.
struct Routing {
  int* offsets = nullptr;           ///< [experts + 1]: each expert's first place.
  TileCounter* counters = nullptr;  ///< [kMostProducts], set to 0 for the tile schedulers.
  int* counts = nullptr;            ///< [kMostSorters, experts], which the sort adds up.
  int* token_at = nullptr;          ///< For each place.
  float* weight_at = nullptr;       ///< For each place, in the backward pass.
  int* place_of = nullptr;          ///< For each route, or -1 if it goes to no expert here.
};

inline Routing take_routing(WorkspaceCutter& cutter, int experts, int routes) {
  Routing routing;
  cutter.take(routing.offsets, experts + 1);
  cutter.take(routing.counters, kMostProducts);
  cutter.take(routing.counts, routes > 0 ? kMostSorters * experts : 0);
  cutter.take(routing.token_at, routes);
  cutter.take(routing.place_of, routes);
  return routing;
}

}  // namespace pagewarp::experts

namespace pagewarp {

/// Of a `Scratch` that takes its arrays from a cutter as it is made.
template <class Scratch, class Problem>
size_t bytes_for(const Problem& problem) {
  WorkspaceCutter cutter(nullptr);
  const Scratch scratch(cutter, problem);
  return cutter.bytes();
}

}  // namespace pagewarp
