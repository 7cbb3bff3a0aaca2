// The table of decode kernels. A pass with few query rows runs the first row that serves it, and
// any other pass the general kernel. Each row is compiled once for each type that its cache may
// have.
#pragma once

#include <array>

#include "attention/problem/problem.hpp"
#include "attention/schedule/schedule.hpp"

namespace pagewarp::gpu::fwd::decode {

inline constexpr int kTileRows = 16;

enum class Cache { as_queries, fp8 };

struct Shape {
  Cache cache;
  int width;               ///< Of the keys and of the values.
  int block_keys;          ///< As many as make a tile of 16 KiB, at up to 128 columns.
  int borrowed_registers;  ///< By the consumer, in a call with a prefix tree.

  bool holds(const Problem& problem) const {
    return !problem.is_latent() && !problem.is_flex() &&
           (cache == Cache::fp8) == problem.fp8_cache && width >= problem.k.width &&
           width >= problem.v.width;
  }

  /// Whether a tile over a shared prefix has 64 rows. Their queries and sums must fit the
  /// registers, and the cache be wgmma's right operand as it lies.
  constexpr bool has_tall_shared_tiles() const {
    return cache == Cache::as_queries && width <= 128;
  }
  constexpr int shared_rows() const { return has_tall_shared_tiles() ? 64 : kTileRows; }

  /// Its bits are not the general kernel's, so it cannot serve batch invariance.
  bool serves(const Problem& problem) const {
    return expected_rows(problem) <= kTileRows && !problem.batch_invariant && holds(problem) &&
           problem.prefix.keys % block_keys == 0;
  }
};

// clang-format off
inline constexpr std::array kShapes{
    //                     width keys borrowed
    Shape{Cache::as_queries,  64, 128,  56},
    Shape{Cache::as_queries, 128,  64,  56},
    Shape{Cache::as_queries, 256,  64,   0},
    Shape{Cache::fp8,         64, 256,   0},
    Shape{Cache::fp8,        128, 128,   0},
    Shape{Cache::fp8,        256, 128,   8},
};
// clang-format on

}  // namespace pagewarp::gpu::fwd::decode
