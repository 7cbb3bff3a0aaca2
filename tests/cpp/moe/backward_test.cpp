// The expert layer's backward pass through C++ and C. tests/python has the accuracy.
#include "moe/cpu/backward.hpp"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "moe/problem/backward_arguments.hpp"
#include "support/c_types.hpp"
#include "support/instruction_sets.hpp"
#include "support/moe_step.hpp"
#include "support/refusal.hpp"

namespace pagewarp::test {
namespace {

MoeStep after_both_passes(const StepShape& shape) {
  MoeStep step(shape);
  moe(step.args().forward);
  moe_backward(step.args());
  return step;
}

TEST(MoeBackward, InstructionSetsAgreeAndWriteEveryElementAndNothingElse) {
  const StepShape shape{.tokens = 700, .inner = 208, .dtype = DType::float32};
  MoeStep expected = after_both_passes(shape);
  for (const cpu::InstructionSet set : instruction_sets()) {
    MoeStep step(shape);
    const MoeBackwardArgs args = step.args();
    moe(args.forward);
    cpu::moe_backward(experts::make_backward_problem(args), set);
    EXPECT_TRUE(step.wrote_only(args));
    for (const auto gradient : kMoeGradients) {
      EXPECT_LT(relative_error(args.*gradient, expected.args().*gradient), 1e-6);
    }
  }
}

TEST(MoeBackward, WritesOnlyTheGradientThatIsGiven) {
  MoeStep expected = after_both_passes({.tokens = 9});
  for (const auto gradient : kMoeGradients) {
    MoeStep step({.tokens = 9});
    MoeBackwardArgs args{.forward = step.args().forward, .grad_out = step.args().grad_out};
    moe(args.forward);
    moe_backward(args);
    EXPECT_TRUE(step.wrote_only(args));
    args.*gradient = step.args().*gradient;
    moe_backward(args);
    EXPECT_TRUE(step.wrote_only(args));
    EXPECT_EQ(values_of(args.*gradient), values_of(expected.args().*gradient));
  }
}

TEST(MoeBackward, NoTokensGiveZeros) {
  MoeStep step = after_both_passes({.tokens = 0});
  EXPECT_TRUE(step.wrote_only(step.args()));
  for (const auto gradient : kMoeGradients) {
    const std::vector<float> values = values_of(step.args().*gradient);
    EXPECT_EQ(values, std::vector<float>(values.size()));
  }
}

TEST(MoeBackward, RunsThroughC) {
  MoeStep step({.tokens = 9});
  const MoeBackwardArgs given = step.args();
  pagewarp_moe_args forward = pagewarp_moe_defaults();
  forward.x = to_c(given.forward.x);
  forward.out = to_c(given.forward.out);
  forward.gate_up.data = to_c(given.forward.gate_up.data);
  forward.down.data = to_c(given.forward.down.data);
  forward.ids = to_c(given.forward.ids);
  forward.weights = to_c(given.forward.weights);
  forward.gate_up_bias = to_c(given.forward.gate_up_bias);
  forward.down_bias = to_c(given.forward.down_bias);
  forward.preactivation = to_c(given.forward.preactivation);
  ASSERT_EQ(pagewarp_moe(&forward, nullptr, 0, nullptr), PAGEWARP_OK) << pagewarp_last_error();

  pagewarp_moe_backward_args args = pagewarp_moe_backward_defaults();
  EXPECT_EQ(pagewarp_moe_backward(&args, nullptr, 0, nullptr), PAGEWARP_INVALID_ARGUMENT);
  EXPECT_TRUE(std::string(pagewarp_last_error()).starts_with("forward is null"));
  forward.out = {};
  args.forward = &forward;
  args.grad_out = to_c(given.grad_out);
  args.grad_x = to_c(given.grad_x);
  args.grad_gate_up = to_c(given.grad_gate_up);
  args.grad_down = to_c(given.grad_down);
  args.grad_weights = to_c(given.grad_weights);
  args.grad_gate_up_bias = to_c(given.grad_gate_up_bias);
  args.grad_down_bias = to_c(given.grad_down_bias);
  size_t bytes = 1;
  EXPECT_EQ(pagewarp_moe_backward_workspace_bytes(&args, &bytes), PAGEWARP_OK);
  EXPECT_EQ(bytes, 0U);
  EXPECT_EQ(pagewarp_moe_backward(&args, nullptr, 0, nullptr), PAGEWARP_OK);
  EXPECT_TRUE(step.bytes == after_both_passes({.tokens = 9}).bytes);
}

TEST(MoeBackward, RefusesByNameBeforeItWrites) {
  using Args = MoeBackwardArgs;
  const auto expect = [](void (*spoil)(Args&), const char* start) {
    MoeStep step({.tokens = 9});
    Args args = step.args();
    spoil(args);
    const std::string message = refusal_of([&] { moe_backward(args); });
    EXPECT_TRUE(message.starts_with(start)) << message;
    EXPECT_EQ(refusal_of([&] { moe_backward_workspace_bytes(args); }), message);
    EXPECT_TRUE(step.wrote_only({}));
  };
  expect([](Args& a) { a.forward.preactivation = {}; }, "preactivation is absent");
  expect([](Args& a) { --a.forward.preactivation.shape[0]; }, "preactivation has shape [26, 96]");
  expect([](Args& a) { a.forward.preactivation.strides[0] += 8; }, "preactivation has stride 104");
  expect([](Args& a) { a.forward.preactivation.dtype = DType::float32; },
         "preactivation has dtype");
  expect([](Args& a) { a.forward.preactivation.device = 0; }, "preactivation is on CUDA device 0");
  expect([](Args& a) { a.forward.gate_up.interleaved = true; }, "gate_up is interleaved");
  expect([](Args& a) { a.grad_out = {}; }, "grad_out is absent");
  expect([](Args& a) { a.grad_out.strides[1] = 0; }, "grad_out has stride 0 on its last axis");
  expect([](Args& a) { a.grad_out.strides[0] = 1LL << 31; }, "grad_out has stride 2147483648");
  expect([](Args& a) { a.grad_x.strides[0] = 0; }, "grad_x has shape [9, 96] and strides [0, 1]");
  expect([](Args& a) { a.grad_gate_up = a.grad_down; }, "grad_gate_up has shape [5, 96, 48]");
  expect([](Args& a) { a.grad_gate_up.strides[0] = 0; }, "grad_gate_up has shape [5, 96, 96] and");
  expect([](Args& a) { a.grad_down.dtype = DType::float32; }, "grad_down has dtype float32");
  expect([](Args& a) { a.grad_down.strides[1] = 49; }, "grad_down has stride 49 on axis 1");
  expect([](Args& a) { a.grad_weights.strides[0] = 4; }, "grad_weights has stride 4 on axis 0");
  expect([](Args& a) { a.grad_weights.data = nullptr; }, "grad_weights has null data");
  expect([](Args& a) { a.grad_gate_up_bias.device = 0; }, "grad_gate_up_bias is on CUDA device 0");
  expect([](Args& a) { a.forward.down_bias = {}; }, "grad_down_bias is given; expected none");
}

}  // namespace
}  // namespace pagewarp::test
