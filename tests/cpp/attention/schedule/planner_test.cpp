// What both back ends take on trust from the planner: that its work adds up to attention.
#include <gtest/gtest.h>

#include <ranges>
#include <set>
#include <string>

#include "support/simulation.hpp"

namespace pagewarp::test {
namespace {

constexpr int kSeeds = 1500;

/// Every row in use is finished once, from exactly its keys. Every other is finished as empty.
testing::AssertionResult adds_up(const BatchSpec& spec, const Batch& batch, const Simulation& run) {
  if (!run.fault().empty()) return testing::AssertionFailure() << run.fault();
  std::vector<bool> used(batch.rows());
  for (int request = 0; request < batch.problem.batch; ++request) {
    const auto [queries, keys] = spec.requests[request];
    for (int query = 0; query < queries; ++query) {
      const Range seen = batch.problem.mask.visible(query, queries, keys);
      for (int head = 0; head < batch.problem.q.heads; ++head) {
        used[batch.row(request, query, head)] = true;
        const auto& [trace, writes] = run.outcome(batch.row(request, query, head));
        const bool right = seen.empty()
                               ? trace.keys.empty()
                               : trace.keys.begin == seen.begin && trace.keys.end == seen.end;
        if (right && writes == 1) continue;
        return testing::AssertionFailure()
               << "request " << request << ", query " << query << ", head " << head
               << " is written " << writes << " times, from keys " << trace.keys.begin << " to "
               << trace.keys.end;
      }
    }
  }
  for (int64_t row = 0; row < batch.rows(); ++row) {
    const auto& [trace, writes] = run.outcome(row);
    if (used[row] || (writes > 0 && trace.keys.empty())) continue;
    return testing::AssertionFailure() << "row " << row << " of the padding is not cleared";
  }
  return testing::AssertionSuccess();
}

TEST(Planner, EveryVisiblePairReachesTheOutputOnceAndInOrder) {
  std::set<std::string> features;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    BatchSpec spec = random_spec(random);
    Workers workers = random_workers(random, random_tiles(random, spec), spec.kv_heads);
    if (seed % 3 == 0) workers.tiling.splits_per_block = 1 + seed % 11;
    Batch batch(spec);
    const std::vector<int32_t> hints = random.garbage(kStartHints, batch.problem.batch);
    if (random.one_in(2)) batch.problem.start_hints = hints.data();
    if (batch.rows() == 0) continue;

    const Simulation run(batch, workers);
    ASSERT_TRUE(adds_up(spec, batch, run)) << "seed " << seed;
    features.insert(run.features().begin(), run.features().end());
  }
  const std::set<std::string> all{"both routes",
                                  "segments",
                                  "stream-K splits",
                                  "stream-K splits of a prefix",
                                  "stream-K splits after a prefix",
                                  "queue splits",
                                  "queue splits of a prefix",
                                  "queue splits after a prefix"};
  EXPECT_EQ(features, all);
}

TEST(Planner, HardBatchesAddUpForEveryNumberOfClusters) {
  const std::vector<BatchSpec> specs{
      // Fewer blocks than clusters, and none at all.
      {.requests = {{1, 1}}, .kv_heads = 2},
      {.requests = {{0, 0}, {0, 500}, {1, 0}}, .kv_heads = 2, .spare_tokens = 200},
      // A tile that is exactly full, and one with a row more, under a true and a false hint.
      {.requests = {{128, kLongContext}, {129, 9000}, {1, 129}}, .mask = {.right = 0}},
      {.requests = {{128, 9000}, {129, 9000}, {257, 9000}}, .max_queries = 1},
      // Tiles that have fewer blocks than their sequence's splits.
      {.requests = {{6500, 6500}}, .mask = {.right = 0}},
      // Segments against the limit of a region.
      {.requests = {{16, kLongContext}, {1, kLongContext}},
       .group = 8,
       .value_dim = 256,
       .batch_invariant = true},
      {.requests = {{1, 513}, {1, 512}, {2, 70'000}}, .kv_heads = 2, .batch_invariant = true},
      // Queries that begin just before the prefix's end, at it, and past it.
      {.requests = {{0, 0}, {2, 4101}, {2, 4102}, {200, 9000}}, .kv_heads = 2, .prefix = 4100},
      {.requests = {{1, 100}, {1, 4096}}, .prefix = 4096},
  };
  for (const BatchSpec& spec : specs) {
    const Batch batch(spec);
    for (const auto& [cluster_size, head_group] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
      Workers workers = kH100;
      workers.tiling.cluster_size = cluster_size;
      workers.tiling.head_group = head_group;
      if (spec.kv_heads % head_group != 0) continue;
      for (workers.clusters = head_group; workers.clusters * cluster_size <= kMaxSms;
           ++workers.clusters) {
        ASSERT_TRUE(adds_up(spec, batch, Simulation(batch, workers)))
            << "batch " << &spec - specs.data() << ", " << workers.clusters << " clusters of "
            << cluster_size << " in head groups of " << head_group;
      }
    }
  }
}

TEST(Planner, GarbageIndicesStayInBoundsAndLeaveNoRowUnwritten) {
  for (int seed = 0; seed < kSeeds / 3; ++seed) {
    Random random(seed);
    BatchSpec spec = random_spec(random);
    const Workers workers = random_workers(random, random_tiles(random, spec), spec.kv_heads);
    Batch batch(spec);
    batch.spoil(random);
    if (batch.rows() == 0) continue;

    const Simulation run(batch, workers);
    ASSERT_EQ(run.fault(), "") << "seed " << seed;
    for (int64_t row = 0; row < batch.rows(); ++row) {
      ASSERT_GT(run.outcome(row).writes, 0) << "seed " << seed << ", row " << row;
    }
  }
}

std::vector<uint64_t> fold_trees(const BatchSpec& spec, int request, const Workers& workers) {
  const Batch batch(spec);
  const Simulation run(batch, workers);
  EXPECT_EQ(run.fault(), "");
  std::vector<uint64_t> trees;
  for (int query = 0; query < spec.requests[request].queries; ++query) {
    for (int head = 0; head < batch.problem.q.heads; ++head) {
      trees.push_back(run.outcome(batch.row(request, query, head)).trace.tree);
    }
  }
  return trees;
}

TEST(Planner, UnderInvarianceOnlyASequenceItselfDecidesItsCutsAndFolds) {
  int differ_without = 0;
  for (int seed = 0; seed < kSeeds / 3; ++seed) {
    Random random(seed);
    BatchSpec among = random_spec(random);
    const Tiling tiles = random_tiles(random, among);
    const int request = random.between(0, static_cast<int>(among.requests.size()) - 1);
    if (among.requests[request].queries == 0) continue;
    BatchSpec alone{.requests = {among.requests[request]},
                    .kv_heads = among.kv_heads,
                    .group = among.group,
                    .value_dim = among.value_dim,
                    .mask = among.mask,
                    .packing = Packing::separate};

    const auto agree = [&](bool batch_invariant) {
      among.batch_invariant = alone.batch_invariant = batch_invariant;
      return fold_trees(alone, 0, {tiles, 1}) ==
             fold_trees(among, request, random_workers(random, tiles, among.kv_heads));
    };
    ASSERT_TRUE(agree(true)) << "seed " << seed;
    if (!agree(false)) ++differ_without;
  }
  EXPECT_GT(differ_without, kSeeds / 30);
}

TEST(Planner, UnderInvarianceATokenHasTheSameCutsAndFoldsInAnyChunk) {
  for (int seed = 0; seed < kSeeds / 10; ++seed) {
    Random random(seed);
    BatchSpec spec = random_spec(random);
    const Tiling tiles = random_tiles(random, spec);
    const int keys = random.between(1, 1 << random.between(1, 18));
    const auto tree_of_last_key = [&](int before, int after) {
      const BatchSpec chunk{.requests = {{lesser(before + 1, keys) + after, keys + after}},
                            .kv_heads = spec.kv_heads,
                            .group = spec.group,
                            .value_dim = spec.value_dim,
                            .mask = {.left = spec.mask.left, .right = 0},
                            .batch_invariant = true};
      const auto trees = fold_trees(chunk, 0, random_workers(random, tiles, spec.kv_heads));
      return trees[trees.size() - 1 - size_t{1} * after * spec.kv_heads * spec.group];
    };
    const uint64_t decoded = tree_of_last_key(0, 0);
    ASSERT_EQ(tree_of_last_key(random.between(0, 4), random.between(0, 4)), decoded) << seed;
    ASSERT_EQ(tree_of_last_key(random.between(0, 300), random.between(0, 300)), decoded) << seed;
  }
}

TEST(Segments, IndicesAndBlocksAgree) {
  for (const auto& [shortest, longest] : {std::pair{1, 1 << 20}, {4, 128}, {5, 170}, {512, 512}}) {
    const Segments segments(shortest, longest);
    int length = 0;
    for (int index = 0, block = 0; block < 1 << 18; ++index) {
      const Range own = segments.front_of({block, 1 << 30});
      ASSERT_EQ(segments.first_block(index), block);
      ASSERT_EQ(segments.index_of(block), index);
      ASSERT_EQ(segments.index_of(own.end - 1), index);
      ASSERT_TRUE(greater(length, shortest / 2 + 1) <= own.size() && own.size() <= longest);
      for (length = greater(length, 1); length < own.size(); ++length) {
        ASSERT_EQ(segments.first_longer_than(length, 1 << 30), index);
      }
      block = own.end;
    }
  }
}

testing::AssertionResult blocks_suit_row(const MaskRule& rule, const cpu::Plan& plan,
                                         const WorkItem& item, int row) {
  const Sequence& sequence = item.sequence;
  const int block_keys = plan.schedule().tiling.keys;
  const int query = item.locate(plan.problem(), row).slot.token - sequence.queries.offset;
  const Range visible = item.visible(plan.problem(), row);
  for (int key = 0; key < greater(sequence.keys, item.blocks.end * block_keys); ++key) {
    const bool seen =
        key < sequence.keys && rule.sees(query, sequence.queries.length, key, sequence.keys);
    if (visible.contains(key) != seen ||
        (!seen && item.unmasked_blocks.contains(key / block_keys))) {
      return testing::AssertionFailure() << "query " << query << ", key " << key;
    }
  }
  return testing::AssertionSuccess();
}

/// The other tests take a row's range of keys from the library. This one checks it pair by pair.
TEST(Planner, RowsSeeTheKeysOfTheContractAndUnmaskedBlocksHoldNoOther) {
  int unmasked = 0;
  for (int seed = 0; seed < kSeeds / 3; ++seed) {
    Random random(seed);
    const BatchSpec spec{.requests = {{random.between(1, 70), random.between(0, 200)},
                                      {random.between(0, 3), random.between(0, 200)}},
                         .group = random.pick({1, 2, 7}),
                         .mask = {.left = random.pick({-1, 0, 7, 40}),
                                  .right = random.pick({-1, 0, 3, 30}),
                                  .chunk = random.pick({0, 0, 4, 33})}};
    const Batch batch(spec);
    const Tiling tiles{.rows = random.pick({1, 8, 128}),
                       .keys = random.pick({1, 5, 16}),
                       .cluster_size = 1,
                       .cached_keys = 0};
    const auto [tiling, clusters] = random_workers(random, tiles, spec.kv_heads);
    cpu::Plan plan(batch.problem, make_schedule(batch.problem, tiling, clusters));
    const auto jobs = jobs_of(plan, random.between(0, tiling.cluster_size - 1));
    for (const WorkItem& item : std::views::join(jobs)) {
      unmasked += greater(item.unmasked_blocks.size(), 0);
      const int rows = lesser(item.used_rows(batch.problem), tiling.rows);
      if (rows <= 0) continue;
      for (const int row : {0, random.between(0, rows - 1), rows - 1}) {
        ASSERT_TRUE(blocks_suit_row(spec.mask, plan, item, row)) << "seed " << seed;
      }
    }
  }
  EXPECT_GT(unmasked, 0);
}

}  // namespace
}  // namespace pagewarp::test
