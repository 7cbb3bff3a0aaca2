#include "attention/schedule/cascade.hpp"

#include <algorithm>

#include "runtime/long_runs.hpp"

namespace pagewarp {

Cascade make_cascade(const Problem& problem, const Schedule& schedule, int tile_rows, int ctas) {
  // What L2 delivers in the time that it takes to plan the shared tiles and merge their states.
  constexpr int64_t kLeastSavedBytes = 64 << 20;
  // With stream-K's states, within the workspace's limit.
  constexpr int64_t kStateBudget = 48 << 20;
  const int64_t rows = problem.q.tokens() * problem.q.heads;
  if (problem.prefix.tree == nullptr || !prefix_is_same_for_all(problem) ||
      problem.prefix.keys > 0 || problem.batch < 2 || rows == 0) {
    return {};
  }
  const int64_t states =
      std::max(kStateBudget / static_cast<int64_t>(sizeof(float)) / state_floats(problem),
               int64_t{kPrefixTokensPerSequence} * problem.batch * problem.q.heads);
  const int64_t slots = std::min<int64_t>(states / rows, Cascade::kMaxSlots);
  if (slots < 2 || states > kMaxQueryRows) return {};

  const int64_t key_bytes =
      int64_t{problem.k.heads} * (problem.k.width + problem.v.width) * (problem.fp8_cache ? 1 : 2);
  const int member_rows = expected_rows(problem);
  return {
      .tree = problem.prefix.tree,
      .member_rows = Divisor(member_rows),
      .tile_members = Divisor(std::min(tile_rows / member_rows, Cascade::kMaxTileMembers)),
      .block_keys = schedule.block_keys,
      .ctas = ctas,
      .most_split_blocks = gpu::run_steps(problem.dtype == DType::bfloat16, schedule.tiling.keys),
      .least_saved_keys = static_cast<int>(kLeastSavedBytes / key_bytes),
      .slots = static_cast<int>(slots),
      .slot_states = static_cast<int>(rows),
      .first_state = schedule.states};
}

}  // namespace pagewarp
