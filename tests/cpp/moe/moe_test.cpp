// The expert layer and its product alone, through C++ and C, on each instruction set. tests/python
// has the accuracy.
#include "pagewarp/moe.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "moe/cpu/moe.hpp"
#include "moe/cpu/packed_product.hpp"
#include "moe/problem/arguments.hpp"
#include "moe/problem/product_arguments.hpp"
#include "runtime/cpu/elements.hpp"
#include "support/c_types.hpp"
#include "support/instruction_sets.hpp"
#include "support/random.hpp"
#include "support/refusal.hpp"

namespace pagewarp::test {
namespace {

using cpu::BFloat16;

constexpr int kTokens = 23;
constexpr int kExperts = 3;
constexpr int kChoices = 2;
constexpr int kHidden = 96;
constexpr int kInner = 32;
constexpr int kGateBias = 4096;
constexpr int kLimit = 32;  // Every gate reaches it, and its sigmoid is 1.

template <class T>
Tensor view(const std::vector<T>& values, DType dtype, std::initializer_list<int64_t> shape) {
  return Tensor::contiguous(values.data(), dtype, kCpu, shape);
}

/// A stack of matrices of -4, -2, -1, 0, 1, 2 and 4, which every format holds.
class Weights {
 public:
  Weights(WeightFormat format, int rows, int depth, Random& random)
      : rows_(rows), depth_(depth), values_(size_t{kExperts} * rows * depth) {
    for (int& value : values_) value = random.pick({-4, -2, -1, 0, 1, 2, 4});
    experts.format = format;
    if (format == WeightFormat::plain) {
      for (const int value : values_)
        halves_.push_back(BFloat16::narrow(static_cast<float>(value)));
      experts.data = view(halves_, DType::bfloat16, {kExperts, rows, depth});
    } else if (format == WeightFormat::fp8_block) {
      for (const int value : values_)
        bytes_.push_back(cpu::Float8::narrow(0.5F * static_cast<float>(value)));
      block_scales_.assign(kExperts, 2);
      experts.data = view(bytes_, DType::float8_e4m3, {kExperts, rows, depth});
      experts.scale = view(block_scales_, DType::float32, {kExperts, 1, 1});
    } else {
      pack_through_c(checkpoint(format));
    }
  }

  int at(int expert, int row, int column) const {
    return values_[(expert * rows_ + row) * depth_ + column];
  }

  Experts experts;

 private:
  pagewarp_pack_args checkpoint(WeightFormat format) {
    const bool is_mxfp4 = format == WeightFormat::mxfp4;
    const auto code = [&](int value) {
      constexpr std::array kE2m1{14, 0, 12, 10, 0, 2, 4, 0, 6};  // From -4 to 4.
      return is_mxfp4 ? kE2m1[value + 4] : value + 8;
    };
    for (size_t i = 0; i < values_.size(); i += 2) {
      bytes_.push_back(static_cast<uint8_t>(code(values_[i]) | code(values_[i + 1]) << 4));
    }
    halves_.assign(values_.size() / 32, is_mxfp4 ? 127 << 8 | 127 : BFloat16::narrow(1));

    pagewarp_pack_args args = pagewarp_pack_defaults();
    args.format = static_cast<int32_t>(format);
    args.data = to_c(view(bytes_, is_mxfp4 ? DType::uint8 : DType::int32,
                          {kExperts, rows_, depth_ / (is_mxfp4 ? 2 : 8)}));
    args.scale = to_c(
        view(halves_, is_mxfp4 ? DType::uint8 : DType::bfloat16, {kExperts, rows_, depth_ / 32}));
    return args;
  }

  void pack_through_c(pagewarp_pack_args args) {
    EXPECT_EQ(pagewarp_packed_layout(&args, &args.packed), PAGEWARP_OK) << pagewarp_last_error();
    const int64_t* shape = args.packed.shape;
    packed_.resize(shape[0] * args.packed.strides[0]);
    args.packed.data = packed_.data();
    EXPECT_EQ(pagewarp_pack_experts(&args, nullptr), PAGEWARP_OK) << pagewarp_last_error();
    experts.data = view(packed_, DType::int32, {shape[0], shape[1], shape[2], shape[3]});
  }

  int rows_;
  int depth_;
  std::vector<int> values_;
  std::vector<uint8_t> bytes_;
  std::vector<uint16_t> halves_;
  std::vector<float> block_scales_;
  std::vector<int32_t> packed_;
};

/// A layer of small integers, whose sums are all exact.
struct Layer {
  explicit Layer(WeightFormat format)
      : gate_up(format, 2 * kInner, kHidden, random), down(format, kHidden, kInner, random) {
    for (uint16_t& value : x) value = BFloat16::narrow(static_cast<float>(random.between(-1, 1)));
    for (int32_t& id : ids) id = random.between(-1, kExperts);
    for (float& weight : weights) weight = random.pick({-1.F, 0.5F, 2.F});
    for (size_t i = 0; i < bias.size(); ++i) bias[i] = i / kInner % 2 == 0 ? kGateBias : 1;
  }

  MoeArgs args() const {
    return {.x = view(x, DType::bfloat16, {kTokens, kHidden}),
            .out = view(out, DType::bfloat16, {kTokens, kHidden}),
            .gate_up = gate_up.experts,
            .down = down.experts,
            .ids = view(ids, DType::int32, {kTokens, kChoices}),
            .weights = view(weights, DType::float32, {kTokens, kChoices}),
            .gate_up_bias = view(bias, DType::float32, {kExperts, int64_t{2} * kInner}),
            .limit = kLimit};
  }

  std::vector<uint16_t> expected() const {
    std::vector<float> sums(out.size());
    for (int route = 0; route < kTokens * kChoices; ++route) {
      const int expert = ids[route];
      const int first = route / kChoices * kHidden;
      for (int i = 0; i < kInner && expert >= 0 && expert < kExperts; ++i) {
        int up = 1;
        for (int h = 0; h < kHidden; ++h) {
          up += gate_up.at(expert, kInner + i, h) * static_cast<int>(BFloat16::widen(x[first + h]));
        }
        const int inner = kLimit * std::clamp(up, -kLimit, kLimit);
        for (int h = 0; h < kHidden; ++h) {
          sums[first + h] += weights[route] * static_cast<float>(down.at(expert, h, i) * inner);
        }
      }
    }
    std::vector<uint16_t> rounded(sums.size());
    std::ranges::transform(sums, rounded.begin(), BFloat16::narrow);
    return rounded;
  }

  Random random{0};
  Weights gate_up;
  Weights down;
  std::vector<uint16_t> x = std::vector<uint16_t>(size_t{kTokens} * kHidden);
  std::vector<uint16_t> out = x;
  std::vector<int32_t> ids = std::vector<int32_t>(size_t{kTokens} * kChoices);
  std::vector<float> weights = std::vector<float>(ids.size());
  std::vector<float> bias = std::vector<float>(size_t{kExperts} * 2 * kInner);
};

/// A layer's first product alone, ungated. The last two rows lie past the last offset.
struct Product {
  explicit Product(WeightFormat format) : layer(format) {}

  PackedMmArgs args() const {
    const MoeArgs whole = layer.args();
    return {.a = whole.x,
            .b = whole.gate_up,
            .features = kFeatures,
            .out = view(out, DType::bfloat16, {kTokens, kFeatures}),
            .offs = view(ends, DType::int32, {kExperts}),
            .bias = whole.gate_up_bias};
  }

  std::vector<uint16_t> expected() const {
    std::vector<uint16_t> sums(out.size());
    for (int i = 0; i < ends.back() * kFeatures; ++i) {
      const int row = i / kFeatures;
      const int expert = row < ends[0] ? 0 : 2;
      float sum = layer.bias[expert * kFeatures + i % kFeatures];
      for (int h = 0; h < kHidden; ++h) {
        sum += static_cast<float>(layer.gate_up.at(expert, i % kFeatures, h)) *
               BFloat16::widen(layer.x[row * kHidden + h]);
      }
      sums[i] = BFloat16::narrow(sum);
    }
    return sums;
  }

  static constexpr int kFeatures = 2 * kInner;
  Layer layer;
  std::vector<int32_t> ends{9, 9, kTokens - 2};
  std::vector<uint16_t> out = std::vector<uint16_t>(size_t{kTokens} * kFeatures, 0xFFFF);
};

constexpr std::array kQuantised{WeightFormat::fp8_block, WeightFormat::mxfp4, WeightFormat::int4};

pagewarp_experts stack(const Experts& experts) {
  return {to_c(experts.data), to_c(experts.scale), static_cast<int32_t>(experts.format), 0};
}

class EachFormat : public testing::TestWithParam<WeightFormat> {};

INSTANTIATE_TEST_SUITE_P(Moe, EachFormat,
                         testing::Values(WeightFormat::plain, WeightFormat::fp8_block,
                                         WeightFormat::mxfp4, WeightFormat::int4));

TEST_P(EachFormat, IsExactOnEveryInstructionSetInPassesOfAnySizeAndInPlace) {
  for (const cpu::InstructionSet set : instruction_sets()) {
    for (const size_t pass_bytes : {size_t{0}, size_t{10000}, cpu::kMoePassBytes}) {
      const Layer layer(GetParam());
      const std::vector<uint16_t> expected = layer.expected();
      MoeArgs args = layer.args();
      args.out = args.x;
      cpu::moe(experts::make_problem(args), set, pass_bytes);
      EXPECT_EQ(layer.x, expected) << cpu::instruction_set_name(set) << ", " << pass_bytes;
    }
  }
}

TEST_P(EachFormat, RunsThroughC) {
  const Layer layer(GetParam());
  const MoeArgs given = layer.args();
  pagewarp_moe_args args = pagewarp_moe_defaults();
  args.x = to_c(given.x);
  args.gate_up = stack(given.gate_up);
  args.down = stack(given.down);
  args.ids = to_c(given.ids);
  args.weights = to_c(given.weights);
  args.gate_up_bias = to_c(given.gate_up_bias);
  args.has_limit = 1;
  args.limit = kLimit;

  size_t bytes = 1;
  ASSERT_EQ(pagewarp_moe_workspace_bytes(&args, &bytes), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(bytes, 0U);
  EXPECT_EQ(pagewarp_moe(&args, nullptr, 0, nullptr), PAGEWARP_INVALID_ARGUMENT);
  EXPECT_TRUE(std::string(pagewarp_last_error()).starts_with("out is absent"));
  args.out = to_c(given.out);
  ASSERT_EQ(pagewarp_moe(&args, nullptr, 0, nullptr), PAGEWARP_OK) << pagewarp_last_error();
  EXPECT_EQ(layer.out, layer.expected());
  args.size -= 8;
  EXPECT_EQ(pagewarp_moe(&args, nullptr, 0, nullptr), PAGEWARP_INVALID_ARGUMENT);
}

TEST(PackedProduct, IsExactOnEveryInstructionSetInPassesOfAnySize) {
  for (const WeightFormat format : kQuantised) {
    for (const cpu::InstructionSet set : instruction_sets()) {
      for (const size_t pass_bytes : {size_t{0}, size_t{3000}, cpu::kMoePassBytes}) {
        const Product product(format);
        cpu::packed_product(experts::make_product(product.args()), set, pass_bytes);
        EXPECT_EQ(product.out, product.expected())
            << cpu::instruction_set_name(set) << ", " << pass_bytes;
      }
    }
  }
}

TEST(PackedProduct, RunsThroughC) {
  for (const WeightFormat format : kQuantised) {
    const Product product(format);
    const PackedMmArgs given = product.args();
    pagewarp_grouped_mm_packed_args args = pagewarp_grouped_mm_packed_defaults();
    args.a = to_c(given.a);
    args.b = stack(given.b);
    args.features = given.features;
    args.offs = to_c(given.offs);
    args.bias = to_c(given.bias);
    const auto run = [&] { return pagewarp_grouped_mm_packed(&args, nullptr, 0, nullptr); };

    size_t bytes = 1;
    EXPECT_EQ(pagewarp_grouped_mm_packed_workspace_bytes(&args, &bytes), PAGEWARP_OK);
    EXPECT_EQ(bytes, 0U);
    args.out = to_c(given.out);
    ASSERT_EQ(run(), PAGEWARP_OK) << pagewarp_last_error();
    EXPECT_EQ(product.out, product.expected());
    args.activation = PAGEWARP_ACTIVATION_SWIGLU;
    EXPECT_EQ(run(), PAGEWARP_INVALID_ARGUMENT);
    EXPECT_STREQ(pagewarp_last_error(), "out has shape [23, 64]; expected [23, 32]: [M, N / 2]");
  }
}

TEST(PackedProduct, RefusesWhatPythonCannotPass) {
  using Spoil = void (*)(PackedMmArgs&);
  const std::vector<std::pair<Spoil, std::string>> cases{
      {[](PackedMmArgs& a) { a.b.format = WeightFormat::plain; }, "b has format plain; expected"},
      {[](PackedMmArgs& a) { a.b.format = WeightFormat{4}; }, "b has format 4; expected"},
      {[](PackedMmArgs& a) { a.activation = Activation{3}; }, "activation is 3; expected"},
      {[](PackedMmArgs& a) { a.features = 0; }, "b has 0 features (N); expected"},
      {[](PackedMmArgs& a) { a.features = 128; }, "b has shape"},
      {[](PackedMmArgs& a) { a.offs.shape[0] = 2; }, "b has shape"},
      {[](PackedMmArgs& a) { a.a.shape[1] = 80; },
       "a has 80 columns (K); expected a multiple of 32"},
      {[](PackedMmArgs& a) { a.a.rank = 3; }, "a has rank 3; expected rank 2"},
      {[](PackedMmArgs& a) { a.a.strides[0] = 1LL << 31; }, "a has stride 2147483648"},
      {[](PackedMmArgs& a) { a.offs = {}; }, "offs is absent"},
      {[](PackedMmArgs& a) { a.out = {}; }, "out is absent"},
      {[](PackedMmArgs& a) { a.out.device = 0; }, "out is on CUDA device 0; expected the CPU"}};
  const Product product(WeightFormat::int4);
  for (const auto& [spoil, start] : cases) {
    PackedMmArgs args = product.args();
    spoil(args);
    const std::string message = refusal_of([&] { grouped_mm_packed(args); });
    EXPECT_TRUE(message.starts_with(start)) << message;
  }
}

TEST(Moe, RefusesWhatPythonCannotPass) {
  const auto expect = [](WeightFormat format, void (*spoil)(MoeArgs&), const char* start) {
    const Layer layer(format);
    MoeArgs args = layer.args();
    spoil(args);
    const std::string message = refusal_of([&] { moe(args); });
    EXPECT_TRUE(message.starts_with(start)) << message;
  };
  using enum WeightFormat;
  expect(plain, [](MoeArgs& a) { a.activation = Gating{3}; }, "activation is 3");
  expect(plain, [](MoeArgs& a) { a.gate_up.format = WeightFormat{-1}; }, "gate_up has format -1");
  expect(int4, [](MoeArgs& a) { a.down.format = mxfp4; }, "down has format mxfp4; expected int4");
  expect(int4, [](MoeArgs& a) { a.gate_up.format = a.down.format = mxfp4; }, "gate_up has shape");
  expect(int4, [](MoeArgs& a) { a.gate_up.data.strides[2] += 4; }, "gate_up has stride 76");
  expect(plain, [](MoeArgs& a) { a.down.interleaved = true; }, "down is interleaved");
  expect(fp8_block, [](MoeArgs& a) { a.gate_up.interleaved = true; }, "gate_up is interleaved");
  expect(plain, [](MoeArgs& a) { a.down.scale = a.weights; }, "down.scale is given");
  expect(plain, [](MoeArgs& a) { a.down.data.strides[1] = 1LL << 36; }, "down has strides");
  expect(plain, [](MoeArgs& a) { a.ids.strides[0] = 3; }, "ids has stride 3 on axis 0");
  expect(plain, [](MoeArgs& a) { a.x.strides[0] = 1LL << 31; }, "x has stride 2147483648");
  expect(plain, [](MoeArgs& a) { a.x.data = nullptr; }, "x has null data");
  expect(
      int4, [](MoeArgs& a) { a.preactivation = a.x; }, "gate_up has format int4; expected plain");
  EXPECT_TRUE(refusal_of([] {
                packed_layout({.format = fp8_block});
              }).starts_with("format is fp8_block; expected mxfp4 or int4"));
}

}  // namespace
}  // namespace pagewarp::test
