// Where the GPU's expert layer puts its arrays in a workspace.
#include "moe/sm90/scratch.hpp"

#include <gtest/gtest.h>

#include <cstddef>
#include <vector>

namespace pagewarp::experts {
namespace {

TEST(MoeScratch, ARaggedDescriptorsBaseLiesInTheWorkspace) {
  constexpr int kRows = 18;
  for (const bool is_fp8 : {false, true}) {
    for (const int width : {16, 2080}) {
      const auto cut = [&](WorkspaceCutter& cutter) {
        take_routing(cutter, 3, kRows);
        return take_activations(cutter, kRows, width, Loads::ragged, is_fp8);
      };
      WorkspaceCutter measure(nullptr);
      cut(measure);
      std::vector<char> workspace(measure.bytes());
      WorkspaceCutter cutter(workspace.data());
      const Activations rows = cut(cutter);
      EXPECT_GE(rows.data - workspace.data(), kWindowRows * rows.stride);
      EXPECT_LE(rows[kRows] - workspace.data(), std::ssize(workspace));
    }
  }
}

TEST(MoeScratch, EarlierArraysCountTowardsTheWindow) {
  const auto bytes = [](Loads loads) {
    WorkspaceCutter cutter(nullptr);
    take_activations(cutter, kWindowRows, 64, Loads::other);
    take_activations(cutter, kWindowRows, 64, loads);
    return cutter.bytes();
  };
  EXPECT_EQ(bytes(Loads::ragged), bytes(Loads::other));
}

}  // namespace
}  // namespace pagewarp::experts
