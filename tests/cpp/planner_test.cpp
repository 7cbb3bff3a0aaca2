// What both back ends take on trust from the planner, for random batches and tilings.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "cpu/plan.hpp"
#include "support/mask_rule.hpp"
#include "support/random.hpp"

namespace pagewarp::test {
namespace {

constexpr int kSeeds = 400;
constexpr int kCapacity = 70;

enum class Contents { valid, garbage };

/// A problem with index arrays and no tensors, which is all that the planner reads.
class RandomBatch {
 public:
  RandomBatch(int seed, Contents contents) : random_(seed), contents_(contents) {
    tiling = {.rows = random_.pick({1, 8, 24, 128}),
              .keys = random_.pick({1, 5, 16, 128}),
              .team = random_.between(1, 2),
              .cached_keys = random_.pick({0, 100, kMaxInt})};
    rule = {.left = random_.pick({-1, 0, 7, 40}),
            .right = random_.pick({-1, 0, 3, 30}),
            .chunk = random_.pick({0, 0, 4, 33})};
    problem.mask = rule.as_mask();
    problem.batch = random_.between(0, 6);
    problem.group = Divisor(random_.pick({1, 2, 3, 7}));
    problem.k.heads = random_.between(1, 5);
    problem.q.heads = problem.k.heads * problem.group.value();
    problem.queries = random_extents();
    problem.q.pages = problem.queries.packing == Packing::packed ? 1 : problem.batch;
    problem.keys = random_extents();
    problem.keys.left_pad = lengths(problem.batch, 9);
    problem.cache_rows = problem.keys.packing == Packing::packed ? 1 : problem.batch;
    if (random_.one_in(2)) problem.cache_batch_idx = lengths(problem.batch, problem.cache_rows - 1);
  }

  std::vector<WorkItem> items() const {
    const cpu::Plan plan(problem, tiling);
    std::vector<WorkItem> all;
    for (int64_t ticket = 0; ticket < plan.tickets(); ++ticket) {
      for (int member = 0; member < tiling.team; ++member)
        all.push_back(plan.redeem(ticket, member));
    }
    return all;
  }

  int used_rows(const WorkItem& item) const { return lesser(item.used_rows(problem), tiling.rows); }
  int reserved_rows(const WorkItem& item) const {
    return lesser(item.reserved_rows(problem), tiling.rows);
  }

  Problem problem;
  Tiling tiling{};
  MaskRule rule;

 private:
  int32_t* lengths(int count, int most) {
    std::vector<int32_t>& values = arrays_.emplace_back(random_.garbage(count, most));
    if (contents_ == Contents::valid) {
      for (int32_t& value : values) value = random_.between(0, most);
    }
    return values.data();
  }

  SequenceExtents random_extents() {
    SequenceExtents extents{.capacity = random_.between(0, kCapacity)};
    if (random_.one_in(2)) {
      extents.capacity *= 3;
      extents.packing = Packing::packed;
      int32_t* offsets = lengths(problem.batch + 1, extents.capacity);
      if (contents_ == Contents::valid) std::sort(offsets, offsets + problem.batch + 1);
      extents.offsets = offsets;
    }
    if (random_.one_in(2)) extents.used = lengths(problem.batch, kCapacity);
    return extents;
  }

  Random random_;
  Contents contents_;
  std::vector<std::vector<int32_t>> arrays_;
};

TEST(Planner, WritesEveryRowExactlyOnce) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    const RandomBatch batch(seed, Contents::valid);
    const Problem& problem = batch.problem;
    const int tokens = problem.queries.capacity;
    std::vector<int> writes(static_cast<size_t>(problem.q.pages) * tokens * problem.q.heads);
    for (const WorkItem& item : batch.items()) {
      for (int row = 0; row < batch.reserved_rows(item); ++row) {
        const auto [slot, head] = item.locate(problem, row);
        ASSERT_EQ(head / problem.group.value(), item.kv_head) << "seed " << seed;
        ++writes.at((slot.page * tokens + slot.token) * problem.q.heads + head);
      }
    }
    ASSERT_EQ(std::ranges::count(writes, 1), std::ssize(writes)) << "seed " << seed;
  }
}

testing::AssertionResult blocks_suit_row(const RandomBatch& batch, const WorkItem& item, int row) {
  const Sequence& sequence = item.sequence;
  const int query = item.locate(batch.problem, row).slot.token - sequence.queries.offset;
  const Range visible = item.visible(batch.problem, row);
  const Range live = sequence.live_keys(batch.problem.mask);
  const int end = greater(sequence.keys, item.blocks.end * batch.tiling.keys);
  for (int key = 0; key < end; ++key) {
    const int block = key / batch.tiling.keys;
    const bool seen =
        key < sequence.keys && batch.rule.sees(query, sequence.queries.length, key, sequence.keys);
    const bool right = seen ? item.blocks.contains(block) && live.contains(key)
                            : !item.unmasked_blocks.contains(block);
    if (!right || visible.contains(key) != seen) {
      return testing::AssertionFailure() << "query " << query << ", key " << key;
    }
  }
  return testing::AssertionSuccess();
}

TEST(Planner, BlocksHoldEveryVisibleKeyAndUnmaskedBlocksNoOther) {
  int unmasked = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    const RandomBatch batch(seed, Contents::valid);
    for (const WorkItem& item : batch.items()) {
      unmasked += greater(item.unmasked_blocks.size(), 0);
      for (int row = 0; row < batch.used_rows(item); ++row) {
        ASSERT_TRUE(blocks_suit_row(batch, item, row)) << "seed " << seed;
      }
    }
  }
  EXPECT_GT(unmasked, 0);
}

TEST(Planner, ATeamWalksTheSameBlocks) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    const RandomBatch batch(seed, Contents::valid);
    const std::vector<WorkItem> items = batch.items();
    for (size_t i = 0; i < items.size(); ++i) {
      const WorkItem& leader = items[i - i % batch.tiling.team];
      ASSERT_TRUE(items[i].kv_head == leader.kv_head && items[i].blocks.end == leader.blocks.end &&
                  items[i].blocks.begin == leader.blocks.begin)
          << "seed " << seed;
    }
  }
}

TEST(Planner, CostlySequencesComeFirst) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    const RandomBatch batch(seed, Contents::valid);
    const auto cost_class = [&](const WorkItem& item) {
      const int keys = item.sequence.live_keys(batch.problem.mask).size();
      return std::bit_width(static_cast<unsigned>(ceil_div(keys, batch.tiling.keys)));
    };
    ASSERT_TRUE(std::ranges::is_sorted(batch.items(), std::greater(), cost_class)) << seed;
  }
}

bool is_in_bounds(const RandomBatch& batch, const WorkItem& item) {
  const Problem& problem = batch.problem;
  for (int row = 0; row < batch.reserved_rows(item); ++row) {
    const auto [slot, head] = item.locate(problem, row);
    if (!Range{0, problem.q.pages}.contains(slot.page) ||
        !Range{0, problem.queries.capacity}.contains(slot.token) ||
        !Range{0, problem.q.heads}.contains(head)) {
      return false;
    }
  }
  const Sequence& sequence = item.sequence;
  const Range live = sequence.live_keys(problem.mask);
  const int blocks = greater(ceil_div(sequence.keys, batch.tiling.keys), 1);
  return Range{0, problem.k.heads}.contains(item.kv_head) &&
         Range{0, problem.cache_rows}.contains(sequence.cache_row) && live.begin >= 0 &&
         sequence.key_offset >= 0 && sequence.key_offset + live.end <= problem.keys.capacity &&
         item.blocks.begin >= 0 && !item.blocks.empty() && item.blocks.end <= blocks;
}

TEST(Planner, GarbageIndicesStayInBounds) {
  for (int seed = 0; seed < 5 * kSeeds; ++seed) {
    const RandomBatch batch(seed, Contents::garbage);
    if (batch.problem.cache_rows == 0) continue;
    for (const WorkItem& item : batch.items()) ASSERT_TRUE(is_in_bounds(batch, item)) << seed;
  }
}

TEST(Planner, CountsTicketsPastThirtyTwoBits) {
  Problem problem{
      .batch = 64, .queries = {.capacity = kMaxTokens}, .keys = {.capacity = kMaxTokens}};
  problem.cache_rows = problem.batch;
  problem.k.heads = kMaxQueryRows / kMaxTokens;
  const cpu::Plan plan(problem, {.rows = 1, .keys = 128, .team = 1, .cached_keys = 0});
  ASSERT_EQ(plan.tickets(), int64_t{problem.batch} * kMaxQueryRows);
  EXPECT_EQ(plan.redeem(0).first_row, kMaxTokens - 1);
  EXPECT_EQ(plan.redeem(plan.tickets() - 1).first_row, 0);
}

}  // namespace
}  // namespace pagewarp::test
