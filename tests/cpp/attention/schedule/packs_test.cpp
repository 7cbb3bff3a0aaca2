// A pack's block-diagonal mask pairs exactly the queries and keys that their sequences' masks do.
#include "attention/schedule/packs.hpp"

#include <gtest/gtest.h>

#include <cstdint>
#include <set>
#include <tuple>
#include <vector>

#include "support/random.hpp"

namespace pagewarp {
namespace {

/// The pages and tokens of a query and a key.
using Pairs = std::set<std::tuple<int, int, int, int>>;

/// The queries of a batch, or its keys.
class Side {
 public:
  Side(test::Random& random, int batch, Packing packing, bool padded) {
    const int most = random.between(1, 9);
    offsets_.push_back(random.between(0, 2));
    for (int entry = 0; entry < batch; ++entry) {
      offsets_.push_back(offsets_.back() + random.between(0, most));
      used_.push_back(random.between(0, most));
      pads_.push_back(random.between(0, 2));
    }
    const bool packed = packing == Packing::packed;
    extents = {.capacity = packed ? offsets_.back() + 1 : most,
               .packing = packing,
               .offsets = packed ? offsets_.data() : nullptr,
               .used = padded ? used_.data() : nullptr,
               .left_pad = padded ? pads_.data() : nullptr};
    tensor = {.pages = packed ? 1 : batch,
              .page_size = extents.capacity,
              .page_stride = int64_t{16} * (extents.capacity + (random.one_in(4) ? 1 : 0)),
              .token_stride = 16};
  }

  SequenceExtents extents;
  PagedTensor tensor;

 private:
  std::vector<int32_t> offsets_;
  std::vector<int32_t> used_;
  std::vector<int32_t> pads_;
};

Pairs by_sequence(const Problem& problem) {
  Pairs pairs;
  for (int entry = 0; entry < problem.batch; ++entry) {
    const Sequence sequence = read_entry(problem, entry);
    for (int query = 0; query < sequence.queries.length; ++query) {
      const Range keys = problem.mask.visible(query, sequence.queries.length, sequence.keys);
      for (int key = keys.begin; key < keys.end; ++key) {
        pairs.emplace(sequence.q_page(problem), sequence.queries.offset + query, sequence.cache_row,
                      sequence.key_offset + key);
      }
    }
  }
  return pairs;
}

Pairs by_pack(const Problem& problem, const Packs& packs, bool from_keys) {
  Pairs pairs;
  const int tokens = (from_keys ? packs.keys : packs.queries).tokens;
  for (int index = 0; index < packs.count * (tokens + 1); ++index) {
    const int pack = index / (tokens + 1);
    const int own = index % (tokens + 1);
    const Reach reach =
        from_keys ? packs.of_key(problem, pack, own) : packs.of_query(problem, pack, own);
    for (int other = reach.meets.begin; other < reach.meets.end; ++other) {
      EXPECT_TRUE(reach.live.contains(other));
      const Slot query = packs.queries.slot(pack, from_keys ? other : own);
      const Slot key = packs.keys.slot(pack, from_keys ? own : other);
      pairs.emplace(query.page, query.token, key.page, key.token);
    }
  }
  return pairs;
}

TEST(Packs, PairWhatTheSequencesDo) {
  int joined = 0;
  for (int seed = 0; seed < 3000; ++seed) {
    test::Random random(seed);
    const int batch = random.between(1, 6);
    const Packing packing = random.one_in(2) ? Packing::packed : Packing::separate;
    const Side queries(random, batch, packing, random.one_in(4));
    const Side keys(random, batch, packing, random.one_in(4));
    const Problem problem{.batch = batch,
                          .q = queries.tensor,
                          .k = keys.tensor,
                          .queries = queries.extents,
                          .keys = keys.extents,
                          .cache_rows = keys.tensor.pages,
                          .mask = {.left = random.pick({0, 3, Mask::kUnbounded}),
                                   .right = random.pick({0, 2, Mask::kUnbounded})}};
    ASSERT_TRUE(Packs::exist_in(problem));
    const Packs packs(problem, {problem.k});
    joined += packs.count < problem.q.pages ? 1 : 0;
    ASSERT_EQ(by_pack(problem, packs, /*from_keys=*/false), by_sequence(problem)) << seed;
    ASSERT_EQ(by_pack(problem, packs, /*from_keys=*/true), by_sequence(problem)) << seed;
  }
  EXPECT_GT(joined, 100);
}

}  // namespace
}  // namespace pagewarp
