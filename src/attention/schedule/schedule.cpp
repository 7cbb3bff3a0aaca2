#include "attention/schedule/schedule.hpp"

#include <algorithm>

#include "attention/problem/joined_pages.hpp"
#include "attention/schedule/tile_queue.hpp"

namespace pagewarp {
namespace {

constexpr int64_t kMiB = 1 << 20;
/// With the plan's fixed part, within the workspace's limit of 64 MiB.
constexpr int64_t kStateBudget = 63 * kMiB;
/// The part of it that a prefix may take. The rest is what stream-K needs at the widest head.
constexpr int64_t kPrefixBudget = 24 * kMiB;

/// Under batch invariance. A fold costs prefill about as much as 128 keys do, and longer segments
/// would leave the ranges of a long decode uneven.
constexpr int kShortestSegmentKeys = 512;
constexpr int kLongestSegmentKeys = 8192;

int states_in(int64_t bytes, const Problem& problem) {
  return static_cast<int>(bytes / static_cast<int64_t>(sizeof(float)) / state_floats(problem));
}

/// The most query rows that a sequence can have for one KV head.
int possible_rows(const Problem& problem) {
  const int64_t tokens = problem.prefix.is_this_pass ? problem.q.tokens() : problem.q.page_size;
  return static_cast<int>(tokens) * problem.group.value();
}

Route choose_route(const Problem& problem, const Tiling& tiling) {
  if (expected_rows(problem) <= tiling.rows) return Route::stream_k;
  return expects_equal_queries(problem) ? Route::tile_queue : Route::both;
}

/// False where `split_count` can only be 1, which saves the launch that merges.
bool queue_may_split(const Problem& problem, const Tiling& tiling, Route route) {
  if (route == Route::stream_k || problem.batch_invariant) return false;
  const SequenceExtents& keys = problem.keys;
  if (ceil_div(keys.capacity, tiling.keys) < kMinQueueSplits * tiling.shortest_split) return false;
  const bool uniform = route == Route::tile_queue && keys.offsets == nullptr &&
                       keys.used == nullptr && keys.left_pad == nullptr;
  const int64_t tiles = problem.q.tokens() * problem.q.heads / tiling.rows;
  return !uniform || tiles * kMinQueueSplits <= Schedule::kMaxQueueSplits;
}

LastRound last_round(const Problem& problem, const Schedule& schedule) {
  // After more rounds than this, a last one costs too little to pay for the merges.
  constexpr int kMaxRounds = 8;
  if (!problem.is_latent() || schedule.route != Route::tile_queue || problem.prefix.is_this_pass)
    return {};
  const int tiles = schedule.cluster_rows.quotient_up(expected_rows(problem)) * problem.k.heads;
  const int64_t all = int64_t{tiles} * problem.batch;
  if (all < schedule.clusters || all > int64_t{kMaxRounds} * schedule.clusters) return {};
  const int sequences = ceil_div(static_cast<int>(all % schedule.clusters), tiles);
  if (sequences == 0) return {};
  const int splits = std::min(schedule.clusters, schedule.queue_splits / 2) / (sequences * tiles);
  if (splits < kMinQueueSplits) return {};
  return {problem.batch - sequences, tiles, splits, sequences * tiles * splits};
}

}  // namespace

int expected_rows(const Problem& problem) {
  const int possible = possible_rows(problem);
  if (problem.prefix.is_this_pass || problem.queries.packing != Packing::packed) return possible;
  if (problem.max_queries > 0) {
    return std::min(problem.max_queries, problem.q.page_size) * problem.group.value();
  }
  // No more tokens than sequences is likely a step of plain decoding.
  return problem.q.page_size <= problem.batch ? problem.group.value() : possible;
}

bool expects_equal_queries(const Problem& problem) {
  if (problem.prefix.is_this_pass) return true;
  if (problem.queries.used != nullptr) return false;
  if (problem.queries.packing != Packing::packed) return true;
  // A wrong hint would keep a short sequence out of stream-K, and so change its bits.
  return !problem.batch_invariant &&
         int64_t{problem.max_queries} * problem.batch == problem.q.page_size;
}

Schedule make_schedule(const Problem& problem, const Tiling& tiling, int clusters) {
  Schedule schedule = Schedule::of(tiling, choose_route(problem, tiling));
  schedule.clusters = clusters;
  const auto blocks_of = [&](int keys) {
    return problem.batch_invariant ? clamped(keys / tiling.keys, 1, tiling.longest_segment)
                                   : tiling.longest_segment;
  };
  schedule.segments = {blocks_of(kShortestSegmentKeys), blocks_of(kLongestSegmentKeys)};
  if (tiling.splits_per_block > 0) {
    const int sequences = problem.prefix.is_this_pass ? 1 : std::max(problem.batch, 1);
    const int64_t tiles = int64_t{sequences} * schedule.in_head_groups(problem.k.heads);
    schedule.split_cost = 1 / static_cast<float>(tiles * tiling.splits_per_block);
  }
  schedule.state_floats = state_floats(problem);

  int budget = states_in(kStateBudget, problem);
  if (problem.prefix.keys > 0) {
    schedule.stream_k_states = static_cast<int>(problem.q.tokens() * problem.q.heads);
    budget -= std::min(schedule.stream_k_states, states_in(kPrefixBudget, problem));
  }

  if (schedule.route != Route::tile_queue) {
    schedule.split_states = std::min(possible_rows(problem), tiling.rows);
    schedule.region_states = 2 * schedule.split_states;
    if (problem.batch_invariant) {
      const int segments = schedule.segments.index_of(problem.keys.capacity / tiling.keys) + 1;
      schedule.region_states = std::min(budget / kMaxSms, segments * schedule.split_states);
    }
  }
  const int all_regions = kMaxSms * schedule.region_states;
  schedule.queue_states = schedule.stream_k_states + all_regions;
  schedule.states = schedule.queue_states;

  if (queue_may_split(problem, tiling, schedule.route)) {
    const int tiles =
        std::clamp((budget - all_regions) / tiling.rows, 0, Schedule::kMaxQueueSplits);
    schedule.states += tiles * tiling.rows;
    schedule.queue_splits = std::min(tiles / tiling.cluster_size, 2 * clusters);
    schedule.last_round = last_round(problem, schedule);
  }
  return schedule;
}

bool prefix_is_same_for_all(const Problem& problem) {
  return problem.mask.left == Mask::kUnbounded && !problem.mask.chunked &&
         problem.keys.left_pad == nullptr && !problem.batch_invariant && !problem.is_flex() &&
         problem.q_descale.entry_stride == 0 && problem.k_descale.entry_stride == 0 &&
         problem.v_descale.entry_stride == 0;
}

Problem with_usable_prefix(const Problem& problem, int block_keys) {
  const int64_t tokens = problem.q.tokens();
  const int64_t states = tokens * problem.q.heads;
  const bool fits =
      states <= states_in(kPrefixBudget, problem) ||
      (tokens <= int64_t{kPrefixTokensPerSequence} * problem.batch && states <= kMaxQueryRows);

  Problem usable = problem;
  if (prefix_is_same_for_all(problem) && fits && problem.batch > 1) {
    usable.prefix.keys = problem.prefix.promised / block_keys * block_keys;
  }
  return usable;
}

Problem prefix_pass(const Problem& problem) {
  Problem pass = problem;
  pass.prefix.is_this_pass = true;
  if (pages_run_on(pass.q) && pages_run_on(pass.qv)) {
    pass.q = as_one_page(pass.q);
    pass.qv = as_one_page(pass.qv);
  }
  pass.q_page_size = Divisor(pass.q.page_size);
  pass.mask = {};
  pass.tree = {};
  pass.start_hints = nullptr;
  return pass;
}

}  // namespace pagewarp
