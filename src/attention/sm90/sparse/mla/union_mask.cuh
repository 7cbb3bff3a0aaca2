// What the scorer adds when a tile's tokens share the union of their lists.
#pragma once

#include <cfloat>

#include "attention/sm90/sparse/mla/config.cuh"

namespace pagewarp::gpu::fwd::sparse::mla {

/// The keys of a block that the thread's row `r` does not list.
PAGEWARP_DEVICE uint64_t unlisted_keys(const Problem& problem, const Label& label, int r) {
  const int token = problem.group.quotient(fresh_fragment_row(r));
  return label.masks.unlisted[lesser(token, kMaxUnionTokens - 1)];
}

// A weight of 0 does not keep a NaN in one token's key from the others' sums. But such a key makes
// its scores NaN or infinite, and those are enough for the token that lists it. So if any score is
// not finite, the block's values are cleaned.

PAGEWARP_DEVICE bool has_wild_score(const Accumulator<kBlockKeys>& scores) {
  float chains[2]{};
  PAGEWARP_UNROLL
  for (int c = 0; c < scores.kColumnsPerThread; ++c) {
    chains[c % 2] = fmaf(scores(0, c), 0, chains[c % 2]);
  }
  return chains[0] + chains[1] != 0;
}

/// Zeroes every value that is not finite. The whole warpgroup makes the call.
PAGEWARP_DEVICE void clean_values(Stage stage) {
  auto* values = &ptx::shared_at<Element>(stage.address);
#pragma unroll 1
  for (int i = fresh_thread_index() % kWarpgroupThreads; i < kBlockKeys * kLatentDim;
       i += kWarpgroupThreads) {
    if (!(fabsf(__bfloat162float(values[i])) <= FLT_MAX)) values[i] = Element{};
  }
  __syncwarp();
  fence_tile_writes();
}

}  // namespace pagewarp::gpu::fwd::sparse::mla
