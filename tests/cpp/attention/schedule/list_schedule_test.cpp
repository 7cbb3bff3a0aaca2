// The static schedule of sparse attention, walked as the kernels walk it.
#include "attention/schedule/list_schedule.hpp"

#include <gtest/gtest.h>

#include <set>
#include <vector>

#include "attention/schedule/list_union.hpp"

namespace pagewarp::test {
namespace {

Problem tokens_of(int tokens, int heads, int kv_heads) {
  Problem problem;
  problem.q = {.pages = 1, .page_size = tokens, .heads = heads};
  problem.k.heads = kv_heads;
  problem.group = Divisor(heads / kv_heads);
  return problem;
}

/// Each tile's parts, in the order of their CTAs.
std::vector<std::vector<ListPart>> parts_by_tile(const ListSchedule& schedule) {
  std::vector<std::vector<ListPart>> tiles(schedule.whole_tiles + schedule.shared_tiles);
  for (int cta = 0; cta < schedule.ctas; ++cta) {
    EXPECT_GT(schedule.parts(cta), 0);
    for (int index = 0; index < schedule.parts(cta); ++index) {
      const ListPart part = schedule.part(cta, index);
      tiles.at(part.tile).push_back(part);
    }
  }
  return tiles;
}

void expect_every_block_once(const ListSchedule& schedule, const std::vector<ListPart>& parts,
                             int blocks) {
  int next = 0;
  for (const ListPart& part : parts) {
    const Range own = schedule.blocks_of(part, blocks);
    if (own.begin == blocks) continue;
    ASSERT_EQ(own.begin, next);
    next = own.end;
  }
  EXPECT_EQ(next, blocks);
}

void check(const Problem& problem, const ListTiling& tiling) {
  const ListSchedule schedule = make_list_schedule(problem, tiling);
  ASSERT_LE(schedule.ctas, tiling.ctas);
  const auto tiles = parts_by_tile(schedule);
  std::set<int> states;
  int next_row = 0;
  for (int tile = 0; tile < std::ssize(tiles); ++tile) {
    const WorkItem item = schedule.item(tile);
    const QueryRow first = item.locate(problem, 0);
    ASSERT_EQ(first.slot.token * problem.q.heads + first.head, next_row);
    next_row += lesser(item.used_rows(problem), tiling.rows);

    const std::vector<ListPart>& parts = tiles[tile];
    for (const int blocks : {0, 1, tiling.blocks}) expect_every_block_once(schedule, parts, blocks);
    if (tile < schedule.whole_tiles) {
      ASSERT_EQ(parts.size(), 1);
      ASSERT_EQ(parts[0].result_state, kNoState);
      continue;
    }
    const Merge merge = schedule.merge(problem, tile - schedule.whole_tiles);
    ASSERT_EQ(merge.splits, std::ssize(parts));
    ASSERT_LE(merge.rows.end, merge.stride);
    for (int split = 0; split < merge.splits; ++split) {
      const int state = merge.first_state + split * merge.stride;
      ASSERT_EQ(parts[split].result_state, state);
      ASSERT_TRUE(states.insert(state).second);
      ASSERT_LE(state + merge.stride, most_list_states(problem, tiling));
    }
  }
  EXPECT_EQ(next_row, problem.q.tokens() * problem.q.heads);
}

TEST(ListSchedule, DoesEveryBlockOnceAndMergesTheRightStates) {
  for (int tokens = 1; tokens < 300 && !HasFailure(); ++tokens) {
    for (const int ctas : {1, 7, 132, 264}) {
      for (const int blocks : {0, 3, 32, 500}) {
        SCOPED_TRACE(testing::Message() << tokens << " tokens, " << ctas << " CTAs, " << blocks);
        check(tokens_of(tokens, 16, 1), {.rows = 64, .blocks = blocks, .ctas = ctas});
        check(tokens_of(tokens, 12, 1), {.rows = 64, .blocks = blocks, .ctas = ctas, .tokens = 4});
        check(tokens_of(tokens, 40, 2), {.rows = 16, .blocks = blocks, .ctas = ctas});
      }
    }
  }
}

TEST(ListSchedule, SharesALastWaveOnlyWhereThatPays) {
  const auto sharers = [](int tokens, bool batch_invariant = false) {
    Problem problem = tokens_of(tokens, 16, 1);
    problem.batch_invariant = batch_invariant;
    return make_list_schedule(problem, {.rows = 64, .blocks = 32, .ctas = 132}).sharers.value();
  };
  EXPECT_EQ(sharers(4), 128);
  EXPECT_EQ(sharers(64), 128);
  EXPECT_EQ(sharers(75), 132);
  EXPECT_EQ(sharers(128), 1);
  EXPECT_EQ(sharers(133), 32);
  EXPECT_EQ(sharers(4, /*batch_invariant=*/true), 1);
}

TEST(ListUnion, TakesAsManyTokensAsTheTileAndTheTableHold) {
  const auto tokens = [](int rows, int heads, int top, bool batch_invariant = false) {
    SparseProblem problem{.rows = tokens_of(rows, heads, 1), .sources = {}};
    problem.rows.batch_invariant = batch_invariant;
    problem.sources[0].lists.top = std::min(top, 128);
    problem.sources[1].lists.top = top;
    return union_tokens(problem, 64);
  };
  EXPECT_EQ(tokens(4096, 1, 2048), 8);
  EXPECT_EQ(tokens(4096, 8, 2176), 4);
  EXPECT_EQ(tokens(4096, 20, 2048), 2);
  EXPECT_EQ(tokens(4096, 33, 2048), 1);
  EXPECT_EQ(tokens(4096, 128, 2048), 1);
  EXPECT_EQ(tokens(4096, 8, 8193), 1);
  EXPECT_EQ(tokens(4096, 8, 0), 1);
  EXPECT_EQ(tokens(512, 8, 2048), 4);
  EXPECT_EQ(tokens(511, 8, 2048), 1);
  EXPECT_EQ(tokens(4096, 8, 2048, /*batch_invariant=*/true), 1);
}

}  // namespace
}  // namespace pagewarp::test
