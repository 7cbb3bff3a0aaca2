// The C ABI: the same results as the C++ API, and failures as statuses.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <thread>

#include "pagewarp/build_info.hpp"
#include "pagewarp/pagewarp.h"
#include "support/scenario.hpp"

namespace pagewarp::test {
namespace {

pagewarp_tensor to_c(const Tensor& tensor) {
  pagewarp_tensor result{
      tensor.data, static_cast<int32_t>(tensor.dtype), tensor.device, tensor.rank, {}, {}};
  std::ranges::copy(tensor.shape, result.shape);
  std::ranges::copy(tensor.strides, result.strides);
  return result;
}

/// The tensors of `call`, and the defaults for all else.
pagewarp_attention_args to_c(const Call& call) {
  const AttentionArgs from = call.args();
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

pagewarp_status run(const pagewarp_attention_args& args) {
  return pagewarp_attention(&args, nullptr, 0, nullptr);
}

bool last_error_starts_with(std::string_view start) {
  return std::string_view(pagewarp_last_error()).starts_with(start);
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

}  // namespace
}  // namespace pagewarp::test
