// The GPU's plan for the backward pass, run on the host.
#include "attention/schedule/backward_queue.hpp"

#include <gtest/gtest.h>

#include <map>
#include <tuple>
#include <vector>

#include "support/batch.hpp"

namespace pagewarp::test {
namespace {

/// One sequence's items, in the order of their work ids.
std::vector<BackwardItem> items_of(const Problem& problem, const BackwardTiling& tiling,
                                   int64_t batch_steps) {
  const Candidate candidate =
      backward_candidate(problem, tiling, read_sequence(problem, 0), batch_steps);
  PlanEntry entry{};
  candidate.place({}, &entry);
  std::vector<BackwardItem> items;
  items.reserve(entry.end_work_id);
  for (int64_t work_id = 0; work_id < entry.end_work_id; ++work_id) {
    for (int run = 0; run == 0 || !items.back().is_last_run; ++run) {
      items.push_back(backward_item_for_work_id(problem, tiling, entry, work_id));
      items.back().narrow_to_run(tiling, run);
    }
  }
  return items;
}

/// Runs items in order, as one worker would, which fails where an item would wait for a later one.
class Replay {
 public:
  Replay(const Problem& problem, const BackwardTiling& tiling)
      : problem_(problem), tiling_(tiling), sequence_(read_sequence(problem, 0)) {}

  void run(const BackwardItem& item) {
    ASSERT_TRUE(item.tiles.contains(item.first_tile) && !item.heads.empty());
    KeyCount& keys = keys_[{item.kv_head, item.first_key}];
    ASSERT_EQ(item.part, keys.parts);
    ASSERT_EQ(item.opens_key_sums(), keys.runs++ == 0);
    keys.parts += item.is_last_run ? 1 : 0;
    keys.steps += item.steps();
    const int tiles = tiles_seeing(problem_, tiling_, sequence_, item.first_key).size();
    ASSERT_EQ(item.closes_key_sums(), keys.steps == tiles * problem_.group.value());
    ASSERT_TRUE(item.run_tiles >= 1 && item.run_tiles <= tiling_.run_tiles);

    for (int back = 0; back < item.run_tiles; ++back) {
      const int unwrapped = item.first_tile - back;
      const int tile = unwrapped < item.tiles.begin ? unwrapped + item.tiles.size() : unwrapped;
      const int first = tile * tiling_.queries;
      ASSERT_LT(first, sequence_.queries.length);
      const int64_t pairs = seen_pairs(item.first_key, first);
      ASSERT_TRUE(!item.unmasked_tiles.contains(tile) ||
                  pairs == int64_t{tiling_.keys} * tiling_.queries);
      for (int head = item.heads.begin; head < item.heads.end; ++head) {
        ASSERT_EQ(problem_.group.quotient(head), item.kv_head);
        int& earlier_blocks = adds_[{head, tile}];
        ASSERT_EQ(item.rank_at(problem_, tiling_.keys, first), earlier_blocks++);
        pairs_ += pairs;
      }
    }
  }

  void expect_complete() const {
    int64_t pairs = 0;
    for (int query = 0; query < sequence_.queries.length; ++query)
      pairs += greater(visible(query).size(), 0);
    EXPECT_EQ(pairs_, pairs * problem_.q.heads);
    EXPECT_EQ(std::ssize(keys_),
              ceil_div(sequence_.live_keys(problem_).size(), tiling_.keys) * problem_.k.heads);
  }

 private:
  struct KeyCount {
    int parts = 0;
    int runs = 0;
    int steps = 0;
  };

  Range visible(int query) const {
    return problem_.mask.visible(query, sequence_.queries.length, sequence_.keys);
  }

  int64_t seen_pairs(int first_key, int first_query) const {
    int64_t pairs = 0;
    for (int query = first_query;
         query < lesser(first_query + tiling_.queries, sequence_.queries.length); ++query) {
      const Range keys = visible(query);
      pairs +=
          greater(lesser(keys.end, first_key + tiling_.keys) - greater(keys.begin, first_key), 0);
    }
    return pairs;
  }

  const Problem& problem_;
  BackwardTiling tiling_;
  Sequence sequence_;
  std::map<std::tuple<int, int>, KeyCount> keys_;
  std::map<std::tuple<int, int>, int> adds_;
  int64_t pairs_ = 0;
};

TEST(BackwardQueue, CoversEveryPairOnceAndWaitsOnlyForLowerWorkIds) {
  int split_groups = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int longest = random.pick({3, 300, 3000});
    const Batch batch({.requests = {{random.between(0, longest), random.between(0, longest)}},
                       .kv_heads = random.between(1, 3),
                       .group = random.pick({1, 3, 7, 8}),
                       .mask = random_spec(random).mask});
    const BackwardTiling tiling{.keys = 128,
                                .queries = random.pick({48, 64, 128}),
                                .workers = random.pick({1, 66, 132}),
                                .cached_queries = random.pick({0, 25'000}),
                                .lag = random.pick({0, 2}),
                                .run_tiles = random.pick({1, 4, 1024})};

    Replay replay(batch.problem, tiling);
    for (const BackwardItem& item : items_of(batch.problem, tiling, random.pick({0, 1 << 20}))) {
      ASSERT_NO_FATAL_FAILURE(replay.run(item));
      split_groups += item.part > 0 ? 1 : 0;
    }
    replay.expect_complete();
  }
  EXPECT_GT(split_groups, 0);
}

BackwardTiling hopper_tiling() {
  return {.keys = 128,
          .queries = 64,
          .workers = 132,
          .cached_queries = 25'000,
          .lag = 2,
          .run_tiles = 1024};
}

std::vector<BackwardItem> items_alone(const Problem& problem, const BackwardTiling& tiling) {
  return items_of(problem, tiling,
                  BackwardLoad::of(problem, tiling, read_sequence(problem, 0)).steps(problem));
}

TEST(BackwardQueue, CutsNoFinerWhereEachWorkerHasJustUnderTwoItems) {
  const Batch batch({.requests = {{2048, 2048}}, .kv_heads = 8, .group = 4, .mask = {}});
  EXPECT_EQ(std::ssize(items_alone(batch.problem, hopper_tiling())), 256);
}

TEST(BackwardQueue, OnlyLongItemsTrailByAStepMore) {
  EXPECT_EQ(chains_for_lag(hopper_tiling(), 16, 1), 17);
  EXPECT_EQ(chains_for_lag(hopper_tiling(), 128, 1), 4);
  EXPECT_EQ(chains_for_lag(hopper_tiling(), 512, 1), 1);
}

TEST(BackwardQueue, CutsManyQueriesOverFewKeysIntoRanges) {
  struct Case {
    int queries;
    int keys;
    int group;
    int items;
  };
  for (const auto [queries, keys, group, items] : {Case{16384, 77, 1, 64},
                                                   {16385, 200, 1, 128},
                                                   {16384, 77, 4, 128},
                                                   {40000, 77, 7, 112},
                                                   {4000, 77, 1, 8},
                                                   {16384, 2048, 1, 128}}) {
    SCOPED_TRACE(testing::Message() << queries << " over " << keys << ", group " << group);
    const Batch batch({.requests = {{queries, keys}}, .kv_heads = 8, .group = group, .mask = {}});
    const Problem& problem = batch.problem;
    BackwardTiling tiling = hopper_tiling();
    tiling.cuts_queries = true;
    const auto all = items_alone(problem, tiling);
    EXPECT_EQ(std::ssize(all), items);
    Replay replay(problem, tiling);
    for (const BackwardItem& item : all) ASSERT_NO_FATAL_FAILURE(replay.run(item));
    replay.expect_complete();
  }
}

}  // namespace
}  // namespace pagewarp::test
