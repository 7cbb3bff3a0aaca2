// Sparse attention as C++ and C callers see it. The Python tests hold the formats and the options.
#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <string>
#include <vector>

#include "attention/cpu/sparse.hpp"
#include "attention/problem/sparse_arguments.hpp"
#include "pagewarp/attention_backward.hpp"
#include "support/c_types.hpp"
#include "support/host_tensor.hpp"
#include "support/instruction_sets.hpp"
#include "support/refusal.hpp"

namespace pagewarp::test {
namespace {

constexpr int kHeads = 3;
constexpr int kLast = kLatentDim - 1;

void fill_row(HostTensor& tensor, int64_t first, int64_t second, double value) {
  for (int i = 0; i < tensor.view().shape[2]; ++i) tensor.set({first, second, i}, value);
}

Tensor as_shape(const HostTensor& entries, std::initializer_list<int64_t> shape) {
  return Tensor::contiguous(entries.view().data, DType::int32, kCpu, shape);
}

/// One row over two caches. Every logit is 0 but that of the key whose values are 8: it is
/// 64 * scale, from the rotary columns. The slots that are not selected hold NaN.
struct Row {
  HostTensor q{DType::float32, {1, kHeads, kRotaryDim}};
  HostTensor qv{DType::float32, {1, kHeads, kLatentDim}};
  HostTensor cache{DType::float32, {2, 4, kLatentDim + kRotaryDim}, Strides::scattered};
  HostTensor extra_cache{DType::float32, {3, 1, kLatentDim + kRotaryDim}};
  HostTensor slots{{6, -1, 8, 1, 0}};
  HostTensor counts{std::vector{4}};
  HostTensor extra_slots{{2, 1}};
  HostTensor extra_counts{std::vector{1}};
  HostTensor sinks{DType::float32, {kHeads}};
  HostTensor out{DType::float32, {1, kHeads, kLatentDim}, Strides::scattered};
  HostTensor lse{DType::float32, {kHeads, 1}};

  Row() {
    for (int head = 0; head < kHeads; ++head) {
      fill_row(qv, 0, head, 0);
      fill_row(q, 0, head, 0);
      q.set({0, head, 0}, 8);
      sinks.set({head}, std::log(head + 1));
    }
    fill_row(cache, 1, 2, 1);
    fill_row(cache, 0, 1, 2);
    fill_row(extra_cache, 2, 0, 8);
    cache.set({1, 2, kLatentDim}, 0);
    cache.set({0, 1, kLatentDim}, 0);
  }

  SparseAttentionArgs args() const {
    return {.q = q.view(),
            .qv = qv.view(),
            .out = out.view(),
            .lse = lse.view(),
            .keys = {cache.view(), as_shape(slots, {1, 5}), counts.view()},
            .extra = {extra_cache.view(), as_shape(extra_slots, {1, 2}), extra_counts.view()},
            .scale = std::log(3.F) / 64,
            .sinks = sinks.view()};
  }

  void expect_right() const {
    for (int head = 0; head < kHeads; ++head) {
      const double total = 1 + 1 + 3 + (head + 1);
      EXPECT_NEAR(out.get({0, head, kLast}), (1 + 2 + 3 * 8) / total, 2e-6);
      EXPECT_NEAR(lse.get({head, 0}), std::log(total), 1e-6);
    }
    EXPECT_EQ(out.written(), kHeads * kLatentDim);
  }
};

TEST(SparseAttention, RunsOnEveryInstructionSet) {
  for (const cpu::InstructionSet set : instruction_sets()) {
    const Row row;
    cpu::attend_slots(make_sparse_problem(row.args(), Output::required), set);
    row.expect_right();
  }
}

TEST(SparseAttention, PassesEveryArgumentFromC) {
  const Row row;
  const SparseAttentionArgs cpp = row.args();
  const auto keys_of = [](const SelectedKeys& keys) {
    return pagewarp_selected_keys{to_c(keys.cache), to_c(keys.slots), to_c(keys.counts)};
  };
  pagewarp_sparse_attention_args args = pagewarp_sparse_attention_defaults();
  args.q = to_c(cpp.q);
  args.qv = to_c(cpp.qv);
  args.keys = keys_of(cpp.keys);
  args.extra = keys_of(cpp.extra);
  args.sinks = to_c(cpp.sinks);
  args.has_scale = 1;
  args.scale = cpp.scale.value_or(0);
  size_t bytes = 1;
  ASSERT_EQ(pagewarp_sparse_attention_workspace_bytes(&args, &bytes), PAGEWARP_OK);
  EXPECT_EQ(bytes, 0U);

  const auto error = [&] {
    const pagewarp_status status = pagewarp_sparse_attention(&args, nullptr, 0, nullptr);
    return std::string(status == PAGEWARP_OK ? kAccepted : pagewarp_last_error());
  };
  EXPECT_TRUE(error().starts_with("out is absent"));
  args.out = to_c(cpp.out);
  args.lse = to_c(cpp.lse);
  ASSERT_EQ(error(), kAccepted);
  row.expect_right();
  args.sm_margin = -1;
  EXPECT_TRUE(error().starts_with("sm_margin is -1"));
  args.cache_format = 3;
  EXPECT_TRUE(error().starts_with("cache_format is 3"));
}

/// One query of zeros over four keys, whose values are their positions. It lists the last two.
struct Blocks {
  HostTensor q{DType::bfloat16, {1, 1, 1, 16}};
  HostTensor keys{DType::bfloat16, {1, 4, 1, 16}};
  HostTensor out{DType::bfloat16, {1, 1, 1, 16}};
  HostTensor list{{-1, 1}};

  Blocks() {
    for (int column = 0; column < 16; ++column) {
      q.set({0, 0, 0, column}, 0);
      for (int key = 0; key < 4; ++key) keys.set({0, key, 0, column}, key);
    }
  }

  AttentionArgs args() const {
    return {.q = q.view(),
            .k = keys.view(),
            .v = keys.view(),
            .out = out.view(),
            .block_indices = as_shape(list, {1, 1, 1, 2}),
            .block_size = 2};
  }
};

TEST(BlockIndices, PassFromCUnlessTheHeadersAreOlder) {
  const Blocks call;
  const AttentionArgs cpp = call.args();
  pagewarp_attention_args args = pagewarp_attention_defaults();
  args.q = to_c(cpp.q);
  args.k = args.v = to_c(cpp.k);
  args.out = to_c(cpp.out);
  args.block_indices = to_c(cpp.block_indices);
  args.block_size = cpp.block_size;
  ASSERT_EQ(pagewarp_attention(&args, nullptr, 0, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(call.out.get({0, 0, 0, 15}), 2.5);

  args.size = 1760;  // In the headers of the release without them.
  ASSERT_EQ(pagewarp_attention(&args, nullptr, 0, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(call.out.get({0, 0, 0, 15}), 1.5);
}

TEST(BlockIndices, HaveNoBackwardPass) {
  const Blocks call;
  EXPECT_EQ(refusal_of([&] { attention_backward_workspace_bytes(call.args()); }),
            "block_indices is given, which has no backward pass; expected none");
}

}  // namespace
}  // namespace pagewarp::test
