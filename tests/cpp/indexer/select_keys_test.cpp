// The indexer as C++ and C callers see it, and its top-k alone.
#include "pagewarp/select_keys.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "indexer/cpu/select_keys.hpp"
#include "indexer/cpu/top_k.hpp"
#include "indexer/problem/arguments.hpp"
#include "indexer/problem/passes.hpp"
#include "support/c_types.hpp"
#include "support/instruction_sets.hpp"
#include "support/refusal.hpp"

namespace pagewarp::test {
namespace {

using indexer::kHeadDim;
using Rows = std::array<int32_t, 6>;

constexpr uint8_t kOne = 0x38;  // In e4m3.
constexpr uint8_t kMinusOne = 0xb8;

/// Two rows of two heads, over six keys in pages of four. A key's only column is 1 or -1, which one
/// head each passes, so its score is its scale times that head's weight.
struct Step {
  struct alignas(16) Page {
    std::array<std::array<uint8_t, kHeadDim>, 4> codes;
    std::array<float, 4> scales;
  };

  alignas(16) std::array<std::array<uint8_t, kHeadDim>, 4> q{
      {{kOne}, {kMinusOne}, {kOne}, {kMinusOne}}};
  std::array<float, 4> weights{1, -1, 1, 2};
  std::array<Page, 2> cache{{
      {.codes = {{{kOne}, {kMinusOne}, {kOne}, {kOne}}}, .scales = {3, 9, 99, 99}},
      {.codes = {{{kOne}, {kMinusOne}, {kOne}, {kOne}}}, .scales = {1, 5, 3, 2}},
  }};
  std::array<int32_t, 2> table{1, 0};
  std::array<int32_t, 2> offsets{0, 2};
  std::array<int32_t, 2> row_lengths{2, 4};
  int32_t keys = 6;
  Rows out{};

  SelectKeysArgs args() {
    return {.q = Tensor::contiguous(q.data(), DType::float8_e4m3, kCpu, {2, 2, kHeadDim}),
            .cache = Tensor::contiguous(cache.data(), DType::uint8, kCpu, {2, 4, 132}),
            .weights = Tensor::contiguous(weights.data(), DType::float32, kCpu, {2, 2}),
            .out = Tensor::contiguous(out.data(), DType::int32, kCpu, {2, 3}),
            .top = 3,
            .page_table = Tensor::contiguous(table.data(), DType::int32, kCpu, {1, 2}),
            .cu_seqlens_q = Tensor::contiguous(offsets.data(), DType::int32, kCpu, {2}),
            .seqused_k = Tensor::contiguous(&keys, DType::int32, kCpu, {1})};
  }
};

/// The scores are 1, -5, 3, 2, 3 in the first row, and 1, 10, 3, 2, 3, 18 in the second.
constexpr Rows kSlots{6, 7, 0, 5, 6, 1};

TEST(SelectKeys, RunsOnEveryInstructionSet) {
  for (const cpu::InstructionSet set : instruction_sets()) {
    Step step;
    cpu::select_keys(indexer::make_problem(step.args(), Output::required), set);
    EXPECT_EQ(step.out, kSlots);
  }
}

TEST(SelectKeys, PassesEveryArgumentFromC) {
  Step step;
  const SelectKeysArgs cpp = step.args();
  pagewarp_select_keys_args args = pagewarp_select_keys_defaults();
  args.q = to_c(cpp.q);
  args.cache = to_c(cpp.cache);
  args.weights = to_c(cpp.weights);
  args.top = cpp.top;
  args.page_table = to_c(cpp.page_table);
  args.cu_seqlens_q = to_c(cpp.cu_seqlens_q);
  args.seqused_k = to_c(cpp.seqused_k);
  size_t bytes = 1;
  ASSERT_EQ(pagewarp_select_keys_workspace_bytes(&args, &bytes), PAGEWARP_OK);
  EXPECT_EQ(bytes, 0U);

  const auto run = [&] { return pagewarp_select_keys(&args, nullptr, 0, nullptr); };
  args.out = to_c(cpp.out);
  ASSERT_EQ(run(), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(step.out, kSlots);

  args.seqused_k = {};
  args.row_lengths = to_c(Tensor::contiguous(step.row_lengths.data(), DType::int32, kCpu, {2}));
  args.return_positions = 1;
  ASSERT_EQ(run(), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(step.out, (Rows{0, 1, -1, 1, 2, 3}));

  args.sm_margin = -1;
  EXPECT_EQ(run(), PAGEWARP_INVALID_ARGUMENT);
  EXPECT_TRUE(std::string(pagewarp_last_error()).starts_with("sm_margin is -1"));
}

TEST(Passes, CoverAllRowsWithinTheWorkspace) {
  for (const int rows : {1, 63, 2048, 2049, 8192}) {
    for (const int keys : {64, 2049, 32768, 163840, 1 << 20, 1 << 25}) {
      indexer::Problem problem{.top = 2048};
      problem.q = {.pages = 1, .page_size = rows};
      problem.keys.capacity = keys;
      const auto passes = indexer::Passes::of(problem);
      EXPECT_TRUE((Range{1, lesser(rows, indexer::kMaxPassRows) + 1}.contains(passes.rows)));
      EXPECT_GE(passes.row_grades, keys > problem.top ? keys : 0);
      EXPECT_LT(passes.grades() * sizeof(indexer::Grade), size_t{256} << 20) << rows << " " << keys;
    }
  }
}

TEST(StreamingTopK, KeepsTheBestAtEveryLengthAroundItsBuffer) {
  const auto storage = std::make_unique<cpu::StreamingTopK::Storage>();
  for (const int top : {1, 2, 7}) {
    for (int length = 0; length < 40; ++length) {
      std::vector<indexer::Rank> ranks(length);
      std::iota(ranks.begin(), ranks.end(), 0);
      std::ranges::shuffle(ranks, std::mt19937(length));
      cpu::StreamingTopK stream(*storage, top);
      for (const indexer::Rank rank : ranks) stream.offer(rank);

      std::ranges::sort(ranks, std::greater{});
      ranks.resize(std::min(top, length));
      EXPECT_TRUE(std::ranges::is_permutation(stream.best(), ranks)) << top << " of " << length;
    }
  }
}

}  // namespace
}  // namespace pagewarp::test
