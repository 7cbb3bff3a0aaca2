// With few heads, a token fills only a part of a tile, and reading its keys from L2 takes longer
// than their products. But the tokens of a prompt select many of the same keys. So neighbours share
// a tile, which goes once through the union of their lists, with a mask for each token.
#pragma once

#include <algorithm>
#include <bit>

#include "attention/problem/sparse_problem.hpp"

namespace pagewarp {

inline constexpr int kMaxUnionTokens = 8;
inline constexpr int kMaxUnionEntries = 16384;  ///< What an SM can hash in its shared memory.

/// Fewer rows are likely a step of decoding, whose sequences share no keys.
inline bool looks_like_a_prompt(const Problem& problem) {
  constexpr int kLeastRows = 512;
  return problem.q.tokens() >= kLeastRows;
}

/// How many tokens share a tile of `tile_rows`: a power of two, or 1 if each keeps its own lists.
inline int union_tokens(const SparseProblem& problem, int tile_rows) {
  constexpr int kLeastTiles = 128;  // About one for each SM.
  const auto rows = static_cast<int>(problem.rows.q.tokens());
  const int top = std::max(problem.sources[0].lists.top, problem.sources[1].lists.top);
  if (problem.rows.batch_invariant || !looks_like_a_prompt(problem.rows) || top == 0) return 1;
  const int most = std::min(
      {tile_rows / problem.rows.group.value(), kMaxUnionEntries / top, rows / kLeastTiles});
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(most, 1, kMaxUnionTokens)));
}

}  // namespace pagewarp
