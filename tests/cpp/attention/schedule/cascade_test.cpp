// The prefix finder, and the schedule of cascade attention walked as the decode kernel walks it.
#include "attention/schedule/cascade.hpp"

#include <gtest/gtest.h>

#include <cstring>
#include <map>
#include <memory>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "attention/cpu/prefix_finder.hpp"
#include "support/batch.hpp"

namespace pagewarp::test {
namespace {

constexpr int kCtas = 132;

/// Decoding sequences, each of which may fork from an earlier one.
class Forest {
 public:
  struct Fork {
    int keys;
    int from = 0;
    int shared_keys = 0;
  };

  Forest(const std::vector<Fork>& forks, int page_size, int kv_heads = 8, int group = 4)
      : batch_(spec_of(forks, kv_heads, group)), tree_(std::make_unique<PrefixTree>()) {
    Problem& problem = batch_.problem;
    const int columns = ceil_div(problem.keys.capacity, page_size);
    problem.keys.capacity = columns * page_size;
    problem.k.width = problem.v.width;
    table_.resize(forks.size() * columns);
    std::iota(table_.begin(), table_.end(), 0);
    for (size_t i = 0; i < forks.size(); ++i) {
      for (int column = 0; column < forks[i].shared_keys / page_size; ++column) {
        table_[i * columns + column] =
            table_[static_cast<size_t>(forks[i].from) * columns + column];
      }
    }
    problem.page_table = {table_.data(), columns, Divisor(page_size)};
    problem.prefix.tree = tree_.get();
    cpu::find_prefixes(problem, tree_.get());
  }

  const Problem& problem() const { return batch_.problem; }
  PrefixTree& tree() const { return *tree_; }

  Cascade cascade(int tile_rows = 64) const {
    return make_cascade(problem(), make_schedule(problem(), {.rows = 16, .keys = 64}, kCtas),
                        tile_rows, kCtas);
  }

  /// Each node's members, and its first and last key.
  std::map<std::vector<int>, std::pair<int, int>> nodes() const {
    std::map<std::vector<int>, std::pair<int, int>> nodes;
    const int page_size = problem().page_table.page_size.value();
    for (const PrefixNode& node : std::span(tree_->nodes, tree_->header.nodes)) {
      const int* first = tree_->members + node.first_member;
      nodes[{first, first + node.members}] = {node.pages.begin * page_size,
                                              node.pages.end * page_size};
    }
    return nodes;
  }

 private:
  static BatchSpec spec_of(const std::vector<Fork>& forks, int kv_heads, int group) {
    BatchSpec spec{.requests = {}, .kv_heads = kv_heads, .group = group, .max_queries = 1};
    for (const Fork& fork : forks) spec.requests.push_back({1, fork.keys});
    return spec;
  }

  Batch batch_;
  std::vector<int32_t> table_;
  std::unique_ptr<PrefixTree> tree_;
};

using Nodes = std::map<std::vector<int>, std::pair<int, int>>;

TEST(PrefixFinder, FindsSeveralPrefixesAndThoseWithin) {
  const Forest forest(
      {{5000}, {3000}, {5000, 0, 4100}, {2000, 1, 1024}, {900}, {4000, 0, 2048}, {6000, 2, 4800}},
      16);
  EXPECT_EQ(forest.nodes(), (Nodes{{{0, 2, 5, 6}, {0, 2048}},
                                   {{0, 2, 6}, {2048, 4096}},
                                   {{2, 6}, {4096, 4800}},
                                   {{1, 3}, {0, 1024}}}));
}

TEST(PrefixFinder, LeavesAShortRunToTheNodesBelowIt) {
  const Forest forest({{3000}, {3000, 0, 32}, {3000, 0, 2000}, {3000, 1, 1000}, {3000, 0, 32}}, 1);
  EXPECT_EQ(forest.nodes(), (Nodes{{{0, 2}, {0, 2000}}, {{1, 3}, {0, 1000}}}));
}

TEST(PrefixFinder, SharesNoPageThatHoldsAQuery) {
  const Forest forest({{1024}, {1024, 0, 1024}, {0, 0, 1024}}, 16);
  EXPECT_EQ(forest.nodes(), (Nodes{{{0, 1}, {0, 1008}}}));
}

TEST(PrefixFinder, FindsNothingWhereNothingIsShared) {
  EXPECT_TRUE(Forest({{5000}, {5000}, {5000}}, 16).nodes().empty());
  EXPECT_TRUE(Forest({}, 16).nodes().empty());
}

Forest random_forest(Random& random) {
  std::vector<Forest::Fork> forks(random.pick({2, 9, 70, 300}));
  const int longest = random.pick({700, 9000});
  const int roots = random.pick({1, 3, 1000});
  for (int i = 0; i < std::ssize(forks); ++i) {
    forks[i].keys = random.between(0, longest);
    if (i == 0 || random.one_in(5)) continue;
    forks[i].from = random.between(0, lesser(i, roots) - 1);
    const int most = forks[forks[i].from].keys;
    forks[i].shared_keys = random.pick({most, most / 2, random.between(0, most)});
  }
  return {forks, random.pick({1, 16, 48, 256}), random.pick({1, 3, 8}), random.pick({1, 4, 7, 16})};
}

int best_split(const Problem& problem, const Cascade& cascade) {
  int best = cascade.candidate(problem, 0);
  for (int index = 1; index < Cascade::kCandidates; ++index) {
    const int blocks = cascade.candidate(problem, index);
    if (cascade.cost(problem, blocks) <= cascade.cost(problem, best)) best = blocks;
  }
  return best;
}

/// The keys in each slot of every sequence and KV head.
auto walk(const Problem& problem, const Cascade& cascade, int split_blocks) {
  std::map<std::pair<int, int>, std::map<int, Range>> slots;
  const int page_size = problem.page_table.page_size.value();
  for (int cta = 0; cta < kCtas; ++cta) {
    cascade.for_each_work(problem, split_blocks, cta, [&](const SharedWork& work) {
      const int start = work.node.pages.begin * page_size;
      const Range keys{start + work.blocks.begin * 64,
                       lesser(start + work.blocks.end * 64, work.node.pages.end * page_size)};
      EXPECT_FALSE(keys.empty());
      const int leader = cascade.tree->members[work.members.begin];
      for (int member = work.members.begin; member < work.members.end; ++member) {
        const int entry = cascade.tree->members[member];
        const int slot =
            cascade.slots_taken(problem, entry, work.node.depth, split_blocks) + work.split;
        EXPECT_TRUE((slots[{entry, work.kv_head}].emplace(slot, keys).second));
        for (const int key : {keys.begin, keys.end - 1}) {
          EXPECT_EQ(problem.page_table.page_of(entry, key),
                    problem.page_table.page_of(leader, key));
        }
      }
    });
  }
  return slots;
}

TEST(Cascade, DoesEveryKeyOnceAndCountsItsSlots) {
  int shared = 0;
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Forest forest = random_forest(random);
    forest.tree().header.saved_keys = kMaxTokens;  // Also where it would not pay.
    const OwnKeys problem{forest.problem(), forest.cascade(random.pick({32, 64}))};
    const Cascade& cascade = problem.cascade;
    if (!cascade.is_on(problem)) continue;
    ++shared;
    const int split_blocks = cascade.candidate(problem, random.between(0, 31));
    auto slots = walk(problem, cascade, split_blocks);
    for (int entry = 0; entry < problem.batch; ++entry) {
      const Sequence own = read_sequence(problem, entry);
      ASSERT_EQ(own.key_offset + own.keys, problem.keys[entry].length);
      for (int head = 0; head < problem.k.heads; ++head) {
        int next_key = 0;
        int next_slot = 1;
        for (const auto& [slot, keys] : slots[{entry, head}]) {
          ASSERT_EQ(slot, next_slot++);
          ASSERT_EQ(keys.begin, std::exchange(next_key, keys.end));
        }
        ASSERT_EQ(next_key, own.key_offset);
        ASSERT_EQ(next_slot, cascade.slots_taken(problem, entry, kMaxPrefixDepth, split_blocks));
        ASSERT_LE(next_slot, cascade.slots);
      }
    }
  }
  EXPECT_GT(shared, 100);
}

TEST(Cascade, KeepsMostCtasBusyToTheEnd) {
  for (const int batch : {8, 40, 96, 256}) {
    std::vector<Forest::Fork> forks(batch, {8400});
    for (int i = 2; i < batch; ++i) forks[i] = {8400, i % 2, 8192};
    const Forest forest(forks, 16);
    const Cascade cascade = forest.cascade();
    const int split_blocks = best_split(forest.problem(), cascade);
    int total = 0;
    int longest = 0;
    for (int cta = 0; cta < kCtas; ++cta) {
      int blocks = 0;
      cascade.for_each_work(forest.problem(), split_blocks, cta,
                            [&](const SharedWork& work) { blocks += work.blocks.size(); });
      total += blocks;
      longest = greater(longest, blocks);
    }
    EXPECT_GT(total, 0.85 * longest * kCtas) << batch;
  }
}

TEST(Cascade, IsOffWhereItSavesLittle) {
  const Forest forest({{3000}, {3000, 0, 2048}}, 16);
  EXPECT_EQ(forest.tree().header.nodes, 1);
  EXPECT_FALSE(forest.cascade().is_on(forest.problem()));
}

TEST(Cascade, StaysInBoundsWhateverTheTreeHolds) {
  for (int seed = 0; seed < 100 && !HasFailure(); ++seed) {
    Random random(seed);
    const Forest forest({{9000}, {9000, 0, 8192}, {700}}, 16);
    const Problem& problem = forest.problem();
    PrefixTree& tree = forest.tree();
    PrefixHeader header = tree.header;
    std::memcpy(&tree, random.garbage(sizeof(tree) / sizeof(int), 600).data(), sizeof(tree));
    header.nodes = tree.header.nodes;
    header.longest = tree.header.longest;
    tree.header = header;

    const Cascade cascade = forest.cascade();
    const int split_blocks = best_split(problem, cascade);
    cascade.for_each_work(problem, split_blocks, seed, [&](const SharedWork& work) {
      EXPECT_TRUE(0 <= work.members.begin && work.members.end <= std::ssize(tree.members));
      EXPECT_TRUE(0 <= work.node.pages.begin && work.node.pages.end * 16 <= problem.keys.capacity);
      EXPECT_FALSE(work.members.empty() || work.blocks.empty());
    });
    for (int entry = 0; entry < problem.batch; ++entry) {
      const Sequence own = read_sequence(OwnKeys{problem, cascade}, entry);
      EXPECT_TRUE(own.key_offset >= 0 && own.key_offset % 16 == 0 && own.keys > 0);
      EXPECT_TRUE((Range{1, cascade.slots + 1}.contains(
          cascade.slots_taken(problem, entry, kMaxPrefixDepth, split_blocks))));
    }
  }
}

}  // namespace
}  // namespace pagewarp::test
