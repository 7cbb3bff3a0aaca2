// The two regimes of the expert layer, and the rule that picks one from the shapes alone.
#pragma once

#include <cstdint>

#include "moe/problem/problem.hpp"

namespace pagewarp::experts {

enum class Regime {
  /// Few tokens an expert, so the weights' bytes are the whole cost. Small tiles spread even one
  /// token's experts over all SMs.
  streaming,
  /// Many tokens an expert, so the tensor cores are the limit.
  tiled,
};

inline constexpr int kStreamingTokens = 16;        ///< In a tile, at most.
inline constexpr int kMostStreamingRoutes = 4096;  ///< Each CTA sorts them in its shared memory.

inline Regime regime_for(int routes, int experts) {
  // At half a tile on average, few experts need a second one and read their weights again.
  const bool few = routes <= int64_t{experts} * (kStreamingTokens / 2);
  return few && routes <= kMostStreamingRoutes ? Regime::streaming : Regime::tiled;
}

inline Regime regime_for(const Problem& problem) {
  // Only FP8 gives other bits in the two: its tiled products take FP8 tokens.
  if (problem.batch_invariant && problem.format == WeightFormat::fp8_block) return Regime::tiled;
  return regime_for(problem.routes(), problem.choices.known);
}

inline bool quantises_tokens(WeightFormat format, Regime regime) {
  return format == WeightFormat::fp8_block && regime == Regime::tiled;
}

}  // namespace pagewarp::experts
