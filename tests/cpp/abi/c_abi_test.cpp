// The C ABI: the same results as the C++ API, and failures as statuses.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <thread>
#include <vector>

#include "pagewarp/build_info.hpp"
#include "pagewarp/pagewarp.h"
#include "support/backward_call.hpp"
#include "support/c_types.hpp"
#include "support/scenario.hpp"

namespace pagewarp::test {
namespace {

using test::to_c;

/// The tensors of `from`, and the defaults for all else.
pagewarp_attention_args to_c(const AttentionArgs& from) {
  pagewarp_attention_args args = pagewarp_attention_defaults();
  args.q = to_c(from.q);
  args.k = to_c(from.k);
  args.v = to_c(from.v);
  args.out = to_c(from.out);
  args.lse = to_c(from.lse);
  args.cu_seqlens_q = to_c(from.cu_seqlens_q);
  args.cu_seqlens_k = to_c(from.cu_seqlens_k);
  args.seqused_q = to_c(from.seqused_q);
  args.seqused_k = to_c(from.seqused_k);
  args.cache_leftpad = to_c(from.cache_leftpad);
  args.cache_batch_idx = to_c(from.cache_batch_idx);
  args.page_table = to_c(from.page_table);
  args.sinks = to_c(from.sinks);
  return args;
}

pagewarp_attention_args to_c(const Call& call) { return to_c(call.args()); }

pagewarp_attention_backward_args to_c(const AttentionBackwardArgs& from,
                                      const pagewarp_attention_args& forward) {
  pagewarp_attention_backward_args args = pagewarp_attention_backward_defaults();
  args.forward = &forward;
  args.grad_out = to_c(from.grad_out);
  args.grad_lse = to_c(from.grad_lse);
  args.grad_q = to_c(from.grad_q);
  args.grad_k = to_c(from.grad_k);
  args.grad_v = to_c(from.grad_v);
  args.grad_sinks = to_c(from.grad_sinks);
  return args;
}

pagewarp_status run(const pagewarp_attention_backward_args& args) {
  return pagewarp_attention_backward(&args, nullptr, 0, nullptr);
}

pagewarp_status run(const pagewarp_attention_args& args) {
  return pagewarp_attention(&args, nullptr, 0, nullptr);
}

bool last_error_starts_with(std::string_view start) {
  return std::string_view(pagewarp_last_error()).starts_with(start);
}

bool is_refused(pagewarp_status status, std::string_view start) {
  return status == PAGEWARP_INVALID_ARGUMENT && last_error_starts_with(start);
}

void expect_as_cpp(const Scenario& scenario, const Arrangement& arrangement,
                   void (*set_options)(pagewarp_attention_args&)) {
  const Call cpp(scenario, arrangement);
  attention(cpp.args());
  const Call c(scenario, arrangement);
  pagewarp_attention_args args = to_c(c);
  set_options(args);
  ASSERT_EQ(run(args), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_TRUE(c.used_rows() == cpp.used_rows());
}

TEST(CAbi, HasTheSameDefaults) {
  expect_as_cpp({.requests = {{9, 30}, {4, 7}}}, {.keys = Storage::packed}, [](auto& /*args*/) {});
}

TEST(CAbi, PassesEveryArgument) {
  expect_as_cpp({.requests = {{9, 30}, {4, 7}},
                 .dtype = DType::float16,
                 .group = 2,
                 .mask = {.left = 5, .right = 2, .chunk = 13},
                 .scale = 0.75F,
                 .softcap = 3,
                 .sinks = DType::float32},
                {.queries = Storage::packed,
                 .keys = Storage::paged,
                 .spare_tokens = 2,
                 .left_pad = 5,
                 .shuffled_rows = true},
                [](auto& args) {
                  args.window_left = 5;
                  args.window_right = 2;
                  args.chunk = 13;
                  args.has_scale = 1;
                  args.scale = 0.75F;
                  args.softcap = 3;
                });
  expect_as_cpp({.requests = {{9, 9}}, .mask = {.right = 0}, .scale = 0.F}, {},
                [](auto& args) { args.causal = args.has_scale = 1; });
}

TEST(CAbi, PassesTheServingOptions) {
  const Call call({.requests = {{1, 1}}}, {});
  const HostTensor short_plan(std::vector{0});
  const pagewarp_attention_args right = to_c(call);
  pagewarp_attention_args args = right;
  args.max_seqlen_q = -2;
  EXPECT_TRUE(is_refused(run(args), "max_seqlen_q is -2"));
  args = right;
  args.shared_prefix_len = -3;
  EXPECT_TRUE(is_refused(run(args), "shared_prefix_len is -3"));
  args = right;
  args.plan = to_c(short_plan.view());
  EXPECT_TRUE(is_refused(run(args), "plan has shape [1]"));

  // A caller whose headers end before the options does not pass them.
  args.size = offsetof(pagewarp_attention_args, plan);
  EXPECT_EQ(run(args), PAGEWARP_OK);
}

TEST(CAbi, PassesAMaskAlibiAndDropout) {
  const Scenario scenario{.requests = {{2, 30}}, .kv_heads = 1, .group = 1};
  std::array<int32_t, 4> ends{3, 20, 0, 29};
  int32_t block = 0;
  std::vector<int32_t> bits(size_t{kMaskBlock} * 4, 0x5A5A5A5A);
  int32_t seen = -1;
  float slope = 0.25F;
  int64_t seed = 7;
  const auto with_flex = [&](AttentionArgs args) {
    args.mask = {.intervals = Tensor::contiguous(ends.data(), DType::int32, kCpu, {1, 1, 2, 2}),
                 .keys = 30,
                 .blocks = Tensor::contiguous(&block, DType::int32, kCpu, {1, 1, 1, 1}),
                 .bitmaps = Tensor::contiguous(bits.data(), DType::int32, kCpu, {1, kMaskBlock, 4}),
                 .seen = Tensor::contiguous(&seen, DType::int32, kCpu, {1, 1})};
    args.alibi_slopes = Tensor::contiguous(&slope, DType::float32, kCpu, {1});
    args.dropout = 0.5F;
    args.dropout_seed = Tensor::contiguous(&seed, DType::int64, kCpu, {1});
    return args;
  };
  const Call cpp(scenario, {});
  const AttentionArgs flex = with_flex(cpp.args());
  attention(flex);

  const Call c(scenario, {});
  pagewarp_attention_args args = to_c(c);
  args.mask = {.intervals = to_c(flex.mask.intervals),
               .keys = flex.mask.keys,
               .blocks = to_c(flex.mask.blocks),
               .bitmaps = to_c(flex.mask.bitmaps),
               .seen = to_c(flex.mask.seen)};
  args.alibi_slopes = to_c(flex.alibi_slopes);
  args.dropout = flex.dropout;
  args.dropout_seed = to_c(flex.dropout_seed);
  ASSERT_EQ(run(args), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_TRUE(c.used_rows() == cpp.used_rows());

  // A caller whose headers end before them does not pass them.
  attention(cpp.args());
  EXPECT_FALSE(c.used_rows() == cpp.used_rows());
  for (const size_t size : {offsetof(pagewarp_attention_args, block_indices),
                            offsetof(pagewarp_attention_args, mask)}) {
    args.size = size;
    ASSERT_EQ(run(args), PAGEWARP_OK) << pagewarp_last_error();
    EXPECT_TRUE(c.used_rows() == cpp.used_rows());
  }
}

TEST(CAbi, Plans) {
  std::vector<int32_t> lengths(300);
  for (int i = 0; i < std::ssize(lengths); ++i) lengths[i] = 41 * i;
  const HostTensor used(lengths);
  const HostTensor pads(std::vector<int32_t>(lengths.size(), 500));
  std::array<int32_t, PAGEWARP_PLAN_SIZE> from_cpp{};
  std::array<int32_t, PAGEWARP_PLAN_SIZE> from_c{};
  const auto view = [](auto& hints) {
    return Tensor::contiguous(hints.data(), DType::int32, kCpu, {kPlanSize});
  };
  plan({.plan = view(from_cpp),
        .seqused_k = used.view(),
        .cache_leftpad = pads.view(),
        .window = {.left = 5000}});

  pagewarp_plan_args args = pagewarp_plan_defaults();
  args.plan = to_c(view(from_c));
  args.seqused_k = to_c(used.view());
  args.cache_leftpad = to_c(pads.view());
  args.window_left = 5000;
  ASSERT_EQ(pagewarp_plan(&args, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(from_c, from_cpp);
  args.chunk = -1;
  EXPECT_TRUE(is_refused(pagewarp_plan(&args, nullptr), "chunk is -1"));
  args.queries = -1;
  EXPECT_TRUE(is_refused(pagewarp_plan(&args, nullptr), "queries is -1"));
  args.cu_seqlens_q = args.seqused_k;
  EXPECT_TRUE(is_refused(pagewarp_plan(&args, nullptr), "cu_seqlens_q has shape [300]"));
  args.group_size = 0;
  EXPECT_TRUE(is_refused(pagewarp_plan(&args, nullptr), "group_size is 0"));
}

TEST(CAbi, FindsPrefixes) {
  std::vector<int32_t> pages{7, 3, 1, 7, 3, 2, 5, 6, 4};
  const HostTensor used(std::vector{1500, 1500, 1500});
  const HostTensor rows(std::vector{2, 1, 0});
  const Tensor table = Tensor::contiguous(pages.data(), DType::int32, kCpu, {3, 3});
  std::vector<int32_t> from_cpp(kPrefixesSize);
  std::vector<int32_t> from_c(PAGEWARP_PREFIXES_SIZE);
  const auto view = [](auto& tree) {
    return Tensor::contiguous(tree.data(), DType::int32, kCpu, {kPrefixesSize});
  };
  find_prefixes({.prefixes = view(from_cpp),
                 .page_table = table,
                 .seqused_k = used.view(),
                 .cache_batch_idx = rows.view(),
                 .page_size = 512});

  pagewarp_find_prefixes_args args = pagewarp_find_prefixes_defaults();
  args.prefixes = to_c(view(from_c));
  args.page_table = to_c(table);
  args.seqused_k = to_c(used.view());
  args.cache_batch_idx = to_c(rows.view());
  EXPECT_TRUE(is_refused(pagewarp_find_prefixes(&args, nullptr), "page_size is 0"));
  args.page_size = 512;
  ASSERT_EQ(pagewarp_find_prefixes(&args, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(from_c, from_cpp);
  args.queries = -1;
  EXPECT_TRUE(is_refused(pagewarp_find_prefixes(&args, nullptr), "queries is -1"));
  args.cu_seqlens_q = args.seqused_k;
  EXPECT_TRUE(is_refused(pagewarp_find_prefixes(&args, nullptr), "cu_seqlens_q has shape [3]"));
}

/// Row r holds `first` + r * `step`, plus its column times `slope`.
HostTensor ramp(HostTensor::Index shape, double first, double step, double slope) {
  HostTensor tensor(DType::float32, shape);
  const Tensor view = tensor.view();
  const int64_t width = view.shape[view.rank - 1];
  auto* elements = static_cast<float*>(view.data);
  for (int64_t row = 0; row < view.shape[0] * view.strides[0] / width; ++row) {
    for (int column = 0; column < width; ++column) {
      elements[row * width + column] =
          static_cast<float>(first + static_cast<double>(row) * step + column * slope);
    }
  }
  return tensor;
}

TEST(CAbi, Appends) {
  const HostTensor k = ramp({1, 1, 16}, 1, 0, 1);
  const HostTensor v = ramp({1, 1, 8}, 50, 0, 1);
  const HostTensor k_cache(DType::float32, {3, 4, 1, 16});
  const HostTensor v_cache(DType::float32, {3, 4, 1, 8});
  const HostTensor cos = ramp({4, 8}, 0, 0, 0);
  const HostTensor sin = ramp({4, 8}, 0, 1, 0);  // A quarter turn, scaled by the position.
  const std::array<int32_t, 4> indices{0, 1, 2, 3};
  const int64_t slot = 5;
  const auto from = [&](int first, std::initializer_list<int64_t> shape) {
    return to_c(Tensor::contiguous(&indices.at(first), DType::int32, kCpu, shape));
  };

  pagewarp_append_args args = pagewarp_append_defaults();
  args.k = to_c(k.view());
  args.v = to_c(v.view());
  args.k_cache = to_c(k_cache.view());
  args.v_cache = to_c(v_cache.view());
  args.rotary_cos = to_c(cos.view());
  args.rotary_sin = to_c(sin.view());
  pagewarp_append_args by_slot = args;

  args.cu_seqlens = from(0, {2});
  args.cache_seqlens = from(3, {1});
  args.page_table = from(1, {2, 1});
  args.cache_batch_idx = from(1, {1});
  ASSERT_EQ(pagewarp_append_kv(&args, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(k_cache.get({2, 3, 0, 0}), -9 * 3);
  EXPECT_EQ(v_cache.get({2, 3, 0, 7}), 57);

  by_slot.slot_mapping = to_c(Tensor::contiguous(&slot, DType{PAGEWARP_INT64}, kCpu, {1}));
  by_slot.rotary_positions = from(2, {1});
  by_slot.rotary_interleaved = 1;
  ASSERT_EQ(pagewarp_append_kv(&by_slot, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(k_cache.get({1, 1, 0, 0}), -2 * 2);
  EXPECT_EQ(k_cache.written() + v_cache.written(), 2 * (16 + 8));

  args.size += 8;
  EXPECT_TRUE(is_refused(pagewarp_append_kv(&args, nullptr), "args->size is"));
  EXPECT_TRUE(is_refused(pagewarp_append_kv(nullptr, nullptr), "args is null"));
}

TEST(CAbi, Merges) {
  const std::array outs{ramp({1, 1, 8}, 0, 0, 4), ramp({1, 1, 8}, 8, 0, 0)};
  const std::array lses{ramp({1, 1}, 0, 0, 0), ramp({1, 1}, std::log(3), 0, 0)};
  const HostTensor out(DType::bfloat16, {1, 1, 8});
  const HostTensor lse(DType::float32, {1, 1});
  const std::array<pagewarp_attention_state, 2> parts{
      {{to_c(outs[0].view()), to_c(lses[0].view())}, {to_c(outs[1].view()), to_c(lses[1].view())}}};

  pagewarp_merge_args args = pagewarp_merge_defaults();
  EXPECT_TRUE(is_refused(pagewarp_merge_states(&args, nullptr), "part_count is 0"));
  args.part_count = parts.size();
  EXPECT_TRUE(is_refused(pagewarp_merge_states(&args, nullptr), "parts is null"));
  args.parts = parts.data();
  args.out = to_c(out.view());
  args.lse = parts[1].lse;
  EXPECT_TRUE(is_refused(pagewarp_merge_states(&args, nullptr), "lse is parts[1].lse"));
  EXPECT_EQ(out.written(), 0);

  args.lse = {};
  ASSERT_EQ(pagewarp_merge_states(&args, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  for (int column = 0; column < 8; ++column) EXPECT_EQ(out.get({0, 0, column}), 6 + column);
  args.lse = to_c(lse.view());
  ASSERT_EQ(pagewarp_merge_states(&args, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_NEAR(lse.get({0, 0}), std::log(4), 1e-6);
}

TEST(CAbi, RefusesASizeThatNoReleaseHad) {
  const Call call({.requests = {{1, 1}}}, {});
  pagewarp_attention_args args = to_c(call);
  for (const size_t size : {size_t{0}, sizeof args - 1, sizeof args + 8}) {
    args.size = size;
    EXPECT_EQ(run(args), PAGEWARP_INVALID_ARGUMENT);
    EXPECT_TRUE(last_error_starts_with("args->size is " + std::to_string(size) + "; expected"));
  }
}

TEST(CAbi, KeepsTheFirstReleasesLayout) {
  EXPECT_EQ(sizeof(pagewarp_tensor), 88U);
  EXPECT_EQ(offsetof(pagewarp_attention_args, window_left), 1152U);
  EXPECT_EQ(offsetof(pagewarp_attention_args, validate), 1196U);
}

TEST(CAbi, RefusesNullPointers) {
  const pagewarp_attention_args args = pagewarp_attention_defaults();
  EXPECT_EQ(pagewarp_attention(nullptr, nullptr, 0, nullptr), PAGEWARP_INVALID_ARGUMENT);
  EXPECT_TRUE(last_error_starts_with("args is null"));
  EXPECT_EQ(pagewarp_attention_workspace_bytes(&args, nullptr), PAGEWARP_INVALID_ARGUMENT);
  EXPECT_TRUE(last_error_starts_with("bytes is null"));
  EXPECT_EQ(pagewarp_describe_attention(&args, nullptr, 8), PAGEWARP_INVALID_ARGUMENT);
  EXPECT_TRUE(last_error_starts_with("text is null"));
}

TEST(CAbi, EachThreadHasItsOwnLastError) {
  const Call call({.requests = {{1, 1}}}, {});
  pagewarp_attention_args args = to_c(call);
  args.sm_margin = -1;
  EXPECT_EQ(run(args), PAGEWARP_INVALID_ARGUMENT);
  std::thread([] {
    EXPECT_STREQ(pagewarp_last_error(), "");
    EXPECT_EQ(run(pagewarp_attention_defaults()), PAGEWARP_INVALID_ARGUMENT);
    EXPECT_TRUE(last_error_starts_with("q is absent"));
  }).join();
  EXPECT_TRUE(last_error_starts_with("sm_margin is -1"));
}

TEST(CAbi, AnswersQuestions) {
  const Call call({.requests = {{1, 1}}}, {});
  const pagewarp_attention_args args = to_c(call);
  size_t bytes = 1;
  EXPECT_EQ(pagewarp_attention_workspace_bytes(&args, &bytes), PAGEWARP_OK);
  EXPECT_EQ(bytes, 0U);

  std::array<char, 4> text{'x', 'x', 'x', 'x'};
  EXPECT_EQ(pagewarp_describe_attention(&args, text.data(), 0), PAGEWARP_INVALID_ARGUMENT);
  EXPECT_EQ(pagewarp_describe_attention(&args, text.data(), text.size()), PAGEWARP_OK);
  EXPECT_STREQ(text.data(), "CPU");

  EXPECT_STREQ(pagewarp_version(), version());
  EXPECT_EQ(pagewarp_built_with_cuda() == 1, built_with_cuda());
}

TEST(CAbi, BackwardGivesWhatCppDoesAlsoForAnOlderForwardStruct) {
  const Scenario scenario{
      .requests = {{9, 30}, {4, 7}}, .group = 2, .mask = {.right = 0}, .sinks = DType::float32};
  const Arrangement arrangement{.queries = Storage::packed, .spare_tokens = 2, .left_pad = 5};
  const BackwardCall cpp(scenario, arrangement);
  attention_backward(cpp.args());

  for (const size_t size :
       {sizeof(pagewarp_attention_args), offsetof(pagewarp_attention_args, plan)}) {
    const BackwardCall c(scenario, arrangement);
    pagewarp_attention_args forward = to_c(c.args().forward);
    forward.size = size;
    forward.causal = 1;
    size_t bytes = 1;
    EXPECT_EQ(pagewarp_attention_backward_workspace_bytes(&forward, &bytes), PAGEWARP_OK);
    EXPECT_EQ(bytes, 0);
    ASSERT_EQ(run(to_c(c.args(), forward)), PAGEWARP_OK) << pagewarp_last_error();
    EXPECT_TRUE(c.gradients() == cpp.gradients());
  }
}

TEST(CAbi, BackwardRefusesByStatus) {
  const BackwardCall call({.requests = {{3, 4}}}, {});
  const pagewarp_attention_args forward = to_c(call.args().forward);
  pagewarp_attention_backward_args args = to_c(call.args(), forward);
  args.grad_k.rank = 0;
  EXPECT_TRUE(is_refused(run(args), "grad_k is absent"));
  args.forward = nullptr;
  EXPECT_TRUE(is_refused(run(args), "forward is null"));
  args.size += 8;
  EXPECT_TRUE(is_refused(run(args), "args->size is"));
  EXPECT_TRUE(
      is_refused(pagewarp_attention_backward(nullptr, nullptr, 0, nullptr), "args is null"));
  EXPECT_TRUE(
      is_refused(pagewarp_attention_backward_workspace_bytes(&forward, nullptr), "bytes is null"));
  EXPECT_EQ(call.written(), 0);
}

}  // namespace
}  // namespace pagewarp::test
