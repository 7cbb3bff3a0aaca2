// What a plan costs: the size of its workspace, and how evenly it loads the clusters.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "support/simulation.hpp"

namespace pagewarp::test {
namespace {

size_t state_bytes(const Problem& problem, const Workers& workers) {
  size_t bytes = 0;
  for_each_pass(problem, workers.tiling.keys, [&](const Problem& pass) {
    bytes = std::max(bytes, make_schedule(pass, workers.tiling, workers.clusters).state_bytes());
  });
  return bytes;
}

TEST(Schedule, StatesFitTheBudgetWhateverTheLengthsAndClusters) {
  for (int seed = 0; seed < 20'000; ++seed) {
    Random random(seed);
    BatchSpec spec = random_spec(random);
    const Tiling tiles = random_tiles(random, spec);
    const Batch batch(spec);
    // A schedule reads no array, so the shapes can grow past them.
    Problem problem = batch.problem;
    const bool packed = spec.packing == Packing::packed;
    problem.batch = random.between(1, random.pick({4, 300, 10'000}));
    problem.q.pages = packed ? 1 : problem.batch;
    problem.q.page_size =
        random.between(1, random.pick({1, 8, 800})) * (packed ? problem.batch : 1);
    problem.keys.capacity = random.pick({1000, kLongContext, kMaxTokens});

    const size_t bytes = state_bytes(problem, {tiles, 1});
    const size_t eight_tokens = 8 * sizeof(float) * problem.q.heads * (spec.value_dim + 8);
    ASSERT_LE(bytes, (63 << 20) + (spec.prefix > 0 ? eight_tokens * problem.batch : 0)) << seed;
    ASSERT_EQ(bytes, state_bytes(problem, random_workers(random, tiles, spec.kv_heads))) << seed;
  }
}

cpu::Plan plan_for(const Batch& batch, const Workers& workers) {
  return {batch.problem, make_schedule(batch.problem, workers.tiling, workers.clusters)};
}

int64_t blocks_in(const std::vector<WorkItem>& job) {
  return std::transform_reduce(job.begin(), job.end(), int64_t{0}, std::plus(),
                               [](const WorkItem& item) { return item.blocks.size(); });
}

TEST(Schedule, OnlyAFewStreamKBlocksGetFewerRangesToSpareTheMerge) {
  Problem problem;
  problem.batch = 1;
  problem.k.heads = 1;
  const Tiling tiling{
      .rows = 16, .keys = 64, .cluster_size = 1, .cached_keys = 0, .splits_per_block = 11};
  const auto quota = [&](int64_t total) {
    return StreamKRange::of(make_schedule(problem, tiling, 128), total, 128, 0).quota;
  };
  EXPECT_EQ(quota(125), 4);
  EXPECT_EQ(quota(2048), 16);
  problem.batch = 16;
  EXPECT_EQ(quota(125), 1);
}

TEST(Schedule, SequencesStayWholeWhereSplitsWouldEndLater) {
  Problem problem;
  problem.k.heads = 1;
  const auto schedule_with = [&](int saturating_clusters) {
    return make_schedule(problem,
                         {.rows = 64, .keys = 64, .saturating_clusters = saturating_clusters}, 128);
  };
  const Schedule schedule = schedule_with(75);
  EXPECT_TRUE(WholeSequences::fit(schedule, 128));
  EXPECT_FALSE(WholeSequences::fit(schedule, 129));
  EXPECT_FALSE(WholeSequences::fit(schedule_with(0), 1));

  const auto stays_whole = [](const Schedule& on, int64_t sequences, int blocks, int rows) {
    return WholeSequences::is_in_time(on, sequences * blocks, blocks, rows);
  };
  EXPECT_TRUE(stays_whole(schedule, 96, 1000, 16));
  EXPECT_TRUE(stays_whole(schedule, 64, 32, 64));
  EXPECT_FALSE(stays_whole(schedule, 64, 64, 32));  // Too few SMs would read for too long.
  EXPECT_FALSE(stays_whole(schedule_with(108), 64, 32, 64));
  EXPECT_FALSE(stays_whole(schedule, 1, 4, 64));
}

// The workspace is sized without the hint.
TEST(Schedule, NoHintAsksForMoreStates) {
  constexpr int kQueries = 256;
  BatchSpec spec;
  spec.requests.assign(4, {kQueries, 9000});
  const Batch batch(spec);
  for (const auto& [width, rows] : {std::pair(64, 192), {128, 128}, {256, 128}, {512, 64}}) {
    for (const int prefix : {0, 1024}) {
      Problem problem = batch.problem;
      problem.v.width = width;
      problem.prefix.keys = prefix;
      const Tiling tiling{.rows = rows, .keys = 64};
      const Schedule unhinted = make_schedule(problem, tiling, 1);
      ASSERT_EQ(unhinted.route, Route::both);
      for (const auto& [hint, route] :
           {std::pair(1, Route::stream_k), {kQueries, Route::tile_queue}}) {
        problem.max_queries = hint;
        const Schedule hinted = make_schedule(problem, tiling, 1);
        EXPECT_EQ(hinted.route, route);
        EXPECT_LE(hinted.states, unhinted.states) << "width " << width << ", hint " << hint;
      }
    }
  }
}

TEST(Schedule, NoStreamKRangeIsLongerThanItsPart) {
  for (int seed = 0; seed < 500; ++seed) {
    Random random(seed);
    BatchSpec spec = random_spec(random);
    for (Request& request : spec.requests) request.queries = random.between(1, 6);
    spec.max_queries = 6;
    const Workers workers = random_workers(random, random_tiles(random, spec), spec.kv_heads);
    const Batch batch(spec);
    cpu::Plan plan = plan_for(batch, workers);

    int64_t total = 0;
    int64_t longest = 0;
    int longest_item = 0;
    for (const auto& job : jobs_of(plan)) {
      total += blocks_in(job);
      longest = std::max(longest, blocks_in(job));
      for (const WorkItem& item : job) longest_item = greater(longest_item, item.blocks.size());
    }
    if (plan.work_ids() > 0) continue;
    const int clusters = workers.clusters - workers.clusters % workers.tiling.head_group;
    // A segment cannot be cut, so the last one that a range begins may run over its end.
    const int overrun = spec.batch_invariant ? longest_item - 1 : 0;
    ASSERT_LE(longest, (total + clusters - 1) / clusters + overrun) << "seed " << seed;
  }
}

/// The part of the call for which the average cluster is busy, if a work id goes to the first one
/// free.
double utilisation(const BatchSpec& spec) {
  const Batch batch(spec);
  cpu::Plan plan = plan_for(batch, kH100);
  std::vector<int64_t> busy(kH100.clusters);
  for (const auto& job : jobs_of(plan)) *std::ranges::min_element(busy) += blocks_in(job);
  return std::reduce(busy.begin(), busy.end(), 0.0) / kH100.clusters /
         static_cast<double>(std::ranges::max(busy));
}

TEST(Schedule, UnevenBatchesKeepTheClustersBusy) {
  const auto beside_decodes = [](Request request) {
    BatchSpec spec{.requests = {127, {1, 4096}}, .kv_heads = 8, .group = 4, .mask = {.right = 0}};
    spec.requests.push_back(request);
    return spec;
  };
  EXPECT_GT(utilisation(beside_decodes({1, kLongContext})), 0.99);
  EXPECT_GT(utilisation(beside_decodes({2048, 8192})), 0.85);
  EXPECT_GT(utilisation(beside_decodes({64, kLongContext})), 0.75);
  EXPECT_GT(utilisation({.requests = {{256, kLongContext}}}), 0.95);
  EXPECT_GT(utilisation({.requests = {{1, kLongContext}}, .kv_heads = 8, .batch_invariant = true}),
            0.9);
}

TEST(Schedule, CostlyTilesComeFirstInTheQueue) {
  for (int seed = 0; seed < 200; ++seed) {
    Random random(seed);
    BatchSpec spec{.requests = std::vector<Request>(20), .batch_invariant = true};
    for (Request& request : spec.requests) request = {200, 1 << random.between(0, 20)};
    const Batch batch(spec);
    cpu::Plan plan = plan_for(batch, kH100);
    const auto cost_class = [](const auto& job) {
      return std::bit_width<uint64_t>(blocks_in(job));
    };
    ASSERT_EQ(plan.work_ids(), 40);
    ASSERT_TRUE(std::ranges::is_sorted(jobs_of(plan), std::greater(), cost_class)) << seed;
  }
}

Problem at_the_limits(int queries) {
  Problem problem{
      .batch = 4096, .queries = {.capacity = queries}, .keys = {.capacity = kMaxTokens}};
  problem.cache_rows = problem.q.pages = problem.batch;
  problem.q.page_size = queries;
  problem.q.heads = problem.k.heads = kMaxQueryRows / kMaxTokens;
  return problem;
}

TEST(Schedule, CountsWorkIdsPastThirtyTwoBits) {
  const Problem problem = at_the_limits(kMaxTokens);
  cpu::Plan plan(problem, make_schedule(problem, kH100.tiling, kH100.clusters));
  ASSERT_EQ(plan.work_ids(), int64_t{problem.batch} * kMaxQueryRows / kH100.tiling.rows);
  EXPECT_EQ(plan.item_at(0, 0).first_row, kMaxTokens - kH100.tiling.rows);
  EXPECT_EQ(plan.item_at(plan.work_ids() - 1, 0).first_row, 0);
}

TEST(Schedule, CountsStreamKBlocksPastThirtyTwoBits) {
  const Problem problem = at_the_limits(1);
  for (const int clusters : {1, 7, kH100.clusters}) {
    cpu::Plan plan(problem, make_schedule(problem, kH100.tiling, clusters));
    int64_t blocks = 0;
    for (const auto& job : jobs_of(plan)) blocks += blocks_in(job);
    EXPECT_EQ(blocks, int64_t{problem.batch} * problem.k.heads * kMaxTokens / kH100.tiling.keys);
  }
}

}  // namespace
}  // namespace pagewarp::test
