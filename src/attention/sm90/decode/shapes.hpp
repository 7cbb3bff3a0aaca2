// The table of decode kernels. A pass with few query rows runs the first row that serves it, and
// any other pass the general kernel. Each row is compiled as those of general/shapes.hpp are.
#pragma once

#include <array>

#include "attention/problem/problem.hpp"
#include "attention/schedule/schedule.hpp"

namespace pagewarp::gpu::fwd::decode {

inline constexpr int kTileRows = 16;

enum class Cache { as_queries, fp8 };

struct Shape {
  Cache cache;
  int width;       ///< Of the keys and of the values.
  int block_keys;  ///< As many as make a tile of 16 KiB, at up to 128 columns.

  bool holds(const Problem& problem) const {
    return !problem.is_latent() && (cache == Cache::fp8) == problem.fp8_cache &&
           width >= problem.k.width && width >= problem.v.width;
  }

  /// Its bits are not the general kernel's, so it cannot serve batch invariance.
  bool serves(const Problem& problem) const {
    return expected_rows(problem) <= kTileRows && !problem.batch_invariant && holds(problem) &&
           problem.prefix.keys % block_keys == 0;
  }
};

// clang-format off
inline constexpr std::array kShapes{
    //                     width keys
    Shape{Cache::as_queries,  64, 128},
    Shape{Cache::as_queries, 128,  64},
    Shape{Cache::as_queries, 256,  64},
    Shape{Cache::fp8,         64, 256},
    Shape{Cache::fp8,        128, 128},
    Shape{Cache::fp8,        256, 128},
};
// clang-format on

}  // namespace pagewarp::gpu::fwd::decode
