// The calls that the kernel for a single decoding sequence serves.
#pragma once

#include "attention/problem/problem.hpp"

namespace pagewarp::gpu::fwd::single {

inline constexpr int kTileRows = 16;
inline constexpr int kChunkKeys = 16;  ///< That a warp takes at a time.
inline constexpr int kMaxWidth = 128;
inline constexpr int kMaxNewTokens = 16;

inline bool serves(const Problem& problem) {
  return problem.batch == 1 && problem.q.tokens() * problem.group.value() <= kTileRows &&
         greater(problem.k.width, problem.v.width) <= kMaxWidth && !problem.fp8_cache &&
         !problem.is_latent() && !problem.is_flex() && problem.tree.words == nullptr &&
         !problem.batch_invariant;
}

}  // namespace pagewarp::gpu::fwd::single
