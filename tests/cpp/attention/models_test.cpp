// FP8 caches, latent attention and tree masks as C++ and C callers see them. The Python tests hold
// their results to a reference.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "attention/problem/arguments.hpp"
#include "pagewarp/attention_backward.hpp"
#include "pagewarp/pagewarp.h"
#include "support/c_types.hpp"
#include "support/host_tensor.hpp"
#include "support/refusal.hpp"

namespace pagewarp::test {
namespace {

constexpr uint8_t kFp8One = 0x38;
constexpr uint8_t kFp8Two = 0x40;
constexpr uint8_t kFp8Four = 0x48;

Tensor columns(Tensor tensor, int64_t first, int64_t count) {
  tensor.data = static_cast<char*>(tensor.data) + first * element_bytes(tensor.dtype);
  tensor.shape[tensor.rank - 1] = count;
  return tensor;
}

HostTensor filled(DType dtype, int64_t tokens, int64_t width, double value) {
  HostTensor tensor(dtype, {1, tokens, 1, width});
  for (int64_t i = 0; i < tokens * width; ++i) tensor.set({0, i / width, 0, i % width}, value);
  return tensor;
}

pagewarp_tensor scalar(const float& value) {
  return to_c(Tensor::contiguous(&value, DType::float32, kCpu, {1}));
}

/// Two keys of 16 columns in e4m3: all ones, and all twos.
struct alignas(16) Fp8Cache {
  std::array<uint8_t, 32> codes{};

  Fp8Cache() {
    for (size_t i = 0; i < codes.size(); ++i) codes[i] = i < 16 ? kFp8One : kFp8Two;
  }

  Tensor view() const {
    return Tensor::contiguous(codes.data(), DType::float8_e4m3, kCpu, {1, 2, 1, 16});
  }
};

void expect_start(const std::string& message, const std::string& start) {
  EXPECT_EQ(message.substr(0, start.size()), start) << message;
}

TEST(Latent, KeysThatHoldTheirValuesBecomeTheQvForm) {
  const HostTensor q(DType::bfloat16, {1, 2, 4, 576});
  const HostTensor cache(DType::bfloat16, {1, 9, 1, 576});
  const Problem problem = make_problem(
      {.q = q.view(), .k = cache.view(), .v = columns(cache.view(), 0, 512)}, Output::optional);
  EXPECT_EQ(problem.qv.data, q.view().data);
  EXPECT_EQ(problem.q.data, columns(q.view(), 512, 64).data);
  EXPECT_EQ(problem.k.data, columns(cache.view(), 512, 64).data);
  EXPECT_EQ((std::array{problem.q.width, problem.k.width, problem.qv.width, problem.v.width}),
            (std::array{64, 64, 512, 512}));
  EXPECT_FLOAT_EQ(problem.scale, 1.F / 24);
}

TEST(Latent, OtherViewsAreWideHeadsOrRefused) {
  const HostTensor rows(DType::bfloat16, {1, 2, 1, 576});
  const auto problem = [&](int key_width, int first, int value_width) {
    const Tensor k = columns(rows.view(), 0, key_width);
    return make_problem({.q = k, .k = k, .v = columns(k, first, value_width)}, Output::optional);
  };
  EXPECT_FALSE(problem(512, 0, 512).is_latent());
  EXPECT_FALSE(problem(512, 0, 440).is_latent());
  EXPECT_FALSE(problem(256, 0, 192).is_latent());
  expect_start(refusal_of([&] { problem(576, 64, 512); }), "q has head dimension 576");
  expect_start(refusal_of([&] { problem(576, 0, 504); }), "q has head dimension 576");
}

TEST(BackwardRefusal, WhatHasOnlyAForwardPass) {
  const HostTensor rows(DType::bfloat16, {1, 2, 1, 576});
  const HostTensor words(DType::int64, {1, 2});
  const Fp8Cache fp8;
  const Tensor latent = rows.view();
  const Tensor wide = columns(latent, 0, 512);
  const Tensor x = columns(latent, 0, 16);
  const auto refusal = [](const AttentionArgs& forward) {
    return refusal_of([&] { attention_backward_workspace_bytes(forward); });
  };
  expect_start(refusal({.q = x, .k = x, .v = x}), kAccepted);
  expect_start(refusal({.q = wide, .k = wide, .v = wide}), kAccepted);
  expect_start(refusal({.q = latent, .k = latent, .v = wide}), "k has head dimension 576, which");
  expect_start(refusal({.q = x, .k = x, .v = x, .qv = x}), "qv is given, which has no");
  expect_start(refusal({.q = x, .k = x, .v = x, .tree_mask = words.view()}), "tree_mask is given");
  expect_start(refusal({.q = x, .k = fp8.view(), .v = fp8.view()}), "k has dtype float8_e4m3");
}

TEST(CAbi, PassesDescalesAndATree) {
  const HostTensor q = filled(DType::bfloat16, 1, 16, 1);
  const HostTensor out(DType::bfloat16, {1, 1, 1, 16});
  const HostTensor lse(DType::float32, {1, 1, 1});
  const Fp8Cache cache;
  const std::array descales{0.5F, 3.F, 5.F};
  const int64_t first_key_only = 1;

  pagewarp_attention_args args = pagewarp_attention_defaults();
  args.q = to_c(q.view());
  args.k = args.v = to_c(cache.view());
  args.out = to_c(out.view());
  args.lse = to_c(lse.view());
  args.q_descale = scalar(descales[0]);
  args.k_descale = scalar(descales[1]);
  args.v_descale = scalar(descales[2]);
  args.tree_mask = to_c(Tensor::contiguous(&first_key_only, DType::int64, kCpu, {1, 1}));
  args.tree_keys = 2;
  ASSERT_EQ(pagewarp_attention(&args, nullptr, 0, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(out.get({0, 0, 0, 15}), 5);
  EXPECT_EQ(lse.get({0, 0, 0}), 0.25 * 0.5 * 3 * 16);

  args.qv = args.q;
  ASSERT_EQ(pagewarp_attention(&args, nullptr, 0, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_FLOAT_EQ(lse.get({0, 0, 0}), 0.5 * (3 + 5) * 16 / std::sqrt(32));
  args.tree_keys = (int64_t{1} << 32) + 2;
  EXPECT_EQ(pagewarp_attention(&args, nullptr, 0, nullptr), PAGEWARP_INVALID_ARGUMENT);
  expect_start(pagewarp_last_error(), "tree_keys is 4294967298");

  // A caller whose headers end before these options does not pass them.
  args.size = offsetof(pagewarp_attention_args, qv);
  ASSERT_EQ(pagewarp_attention(&args, nullptr, 0, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_NEAR(out.get({0, 0, 0, 15}), 1.982, 0.008);  // Logits of 4 and 8.
}

TEST(CAbi, AppendsWithDescales) {
  const HostTensor token = filled(DType::float16, 1, 16, 2);
  const HostTensor used(std::vector{0});
  Fp8Cache keys;    // NOLINT(misc-const-correctness): written through its view
  Fp8Cache values;  // NOLINT(misc-const-correctness)
  const std::array descales{0.5F, 1e-6F};

  pagewarp_append_args args = pagewarp_append_defaults();
  args.k = args.v = to_c(token.view());
  args.k_cache = to_c(keys.view());
  args.v_cache = to_c(values.view());
  args.cache_seqlens = to_c(used.view());
  args.k_descale = scalar(descales[0]);
  args.v_descale = scalar(descales[1]);
  ASSERT_EQ(pagewarp_append_kv(&args, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(keys.codes[15], kFp8Four);
  EXPECT_EQ(values.codes[15], 0x7e);  // 448

  args.size = offsetof(pagewarp_append_args, k_descale);
  ASSERT_EQ(pagewarp_append_kv(&args, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(keys.codes[15], kFp8Two);
}

}  // namespace
}  // namespace pagewarp::test
