// The expert layer's two passes through the C++ API, against the CPU back end. The workspaces start
// as NaN, and every tensor has NaN between its rows and around it.
#include "support.cuh"
#include "support/moe_step.hpp"

namespace pagewarp::test {
namespace {

class MoeBackward : public HopperTest {
 protected:
  static constexpr int kEveryGradient = (1 << kMoeGradients.size()) - 1;

  /// `wanted` has a bit for each of `kMoeGradients`.
  static void expect_as_on_the_cpu(const StepShape& shape, int wanted = kEveryGradient) {
    SCOPED_TRACE(testing::Message() << shape.tokens << " tokens, gradients " << wanted);
    const auto only_wanted = [&](MoeBackwardArgs args) {
      for (size_t i = 0; i < kMoeGradients.size(); ++i) {
        if ((wanted >> i & 1) == 0) args.*kMoeGradients[i] = {};
      }
      return args;
    };
    MoeStep step(shape);
    MoeStep on_cpu = step;
    const MoeBackwardArgs want = only_wanted(on_cpu.args());
    moe(want.forward);
    moe_backward(want);

    const DeviceArray<uint8_t> memory(step.bytes);
    const MoeBackwardArgs args = only_wanted(step.args_at(memory.data(), 0));
    with_guarded_workspace(moe_workspace_bytes(args.forward),
                           [&](Workspace workspace) { moe(args.forward, workspace); });
    with_guarded_workspace(moe_backward_workspace_bytes(args),
                           [&](Workspace workspace) { moe_backward(args, workspace); });
    step.bytes = memory.to_host();

    const MoeBackwardArgs got = only_wanted(step.args());
    EXPECT_TRUE(step.wrote_only(got));
    // The GPU rounds up to four times more than the CPU, each time by at most 2^-8 of the value.
    for (size_t i = 0; i < kMoeGradients.size(); ++i) {
      EXPECT_LT(relative_error(got.*kMoeGradients[i], want.*kMoeGradients[i]), 0.01) << i;
    }
  }

 private:
  template <class Call>
  static void with_guarded_workspace(size_t bytes, const Call& call) {
    constexpr size_t kGuard = 4096 + 16;  // Leaves the workspace the least alignment that it needs.
    const DeviceArray<uint8_t> memory(bytes + 2 * kGuard);
    call(Workspace{.data = memory.data() + kGuard, .bytes = bytes});
    finish_or_exit();
    std::vector<uint8_t> guards = memory.to_host();
    guards.erase(guards.begin() + kGuard, guards.end() - kGuard);
    EXPECT_TRUE(guards == std::vector<uint8_t>(2 * kGuard, 0xFF));
  }
};

TEST_F(MoeBackward, WritesEveryElementAndNothingElse) {
  for (const int tokens : {0, 1, 9, 200, 1500}) {
    expect_as_on_the_cpu({.tokens = tokens, .choices = 4});
    expect_as_on_the_cpu({.tokens = tokens, .hidden = 288, .inner = 144, .dtype = DType::float16});
  }
}

TEST_F(MoeBackward, EachSubsetOfGradientsFitsItsWorkspace) {
  for (int wanted = 0; wanted < kEveryGradient; ++wanted) {
    expect_as_on_the_cpu({.tokens = 100}, wanted);
  }
}

TEST_F(MoeBackward, RefusesAShortWorkspace) {
  const MoeStep step({.tokens = 9});
  const DeviceArray<uint8_t> memory(step.bytes);
  const MoeBackwardArgs args = step.args_at(memory.data(), 0);
  const DeviceArray<uint8_t> scratch(moe_backward_workspace_bytes(args));
  const Workspace workspace{.data = scratch.data(),
                            .bytes = moe_backward_workspace_bytes(args) - 1};
  EXPECT_THROW(moe_backward(args, workspace), std::invalid_argument);
}

}  // namespace
}  // namespace pagewarp::test
