// The tile, cluster and grid that the host chooses for a grouped product. No GPU is needed.
#include "gemm/sm90/choice.hpp"

#include <gtest/gtest.h>

#include <array>
#include <tuple>

#include "runtime/max_sms.hpp"
#include "support/random.hpp"

namespace pagewarp::gemm {
namespace {

constexpr int kH100Sms = 132;

/// An MoE layer's product, with eight experts of `tokens` each.
Problem experts(int tokens, int depth = 4096, int features = 4096) {
  return {.ragged = Ragged::tokens,
          .groups = 8,
          .tokens = 8 * tokens,
          .features = features,
          .depth = depth};
}

/// The gradient of its weights, which sums over each expert's tokens.
Problem gradient(int tokens) {
  return {
      .ragged = Ragged::depth, .groups = 8, .tokens = 4096, .features = 4096, .depth = 8 * tokens};
}

Problem gated(Problem problem) {
  problem.activation = Activation::swiglu;
  return problem;
}

Problem accumulating(Problem problem) {
  problem.accumulate = true;
  return problem;
}

TEST(GroupedChoice, FollowsTheMeanGroup) {
  struct Case {
    Problem problem;
    int sms;
    ShapeIndex shape;
    int tile_tokens;
    int clusters;
    int cluster_size;
    int streaming_tiles;
  };
  const Problem batched{.groups = 8, .tokens = 32, .features = 4096, .depth = 4096};
  const Problem list{.ragged = Ragged::everything, .groups = 8};
  // clang-format off
  const auto cases = std::to_array<Case>({
      //                             SMs       shape        tokens   grid  streaming
      {experts(32),                  kH100Sms, kNarrow,        64,  132, 1,    1},
      {experts(32, 8192),            kH100Sms, kNarrow,        64,  132, 1,    1},
      {batched,                      kH100Sms, kNarrow,        64,  132, 1,    1},
      {experts(33),                  kH100Sms, kPingPong,     192,   66, 2,    1},
      {experts(383),                 kH100Sms, kPingPong,     192,   66, 2,    1},
      {experts(384),                 kH100Sms, kPingPong,     192,   66, 2,    8},
      {experts(512, 6136),           kH100Sms, kPingPong,     192,   66, 2,    8},
      {experts(512, 6144),           kH100Sms, kCooperative,  256,   66, 2,    1},
      {gated(experts(512, 6144)),    kH100Sms, kPingPong,     192,   66, 2,    8},
      {gradient(4096),               kH100Sms, kPingPong,     192,   66, 2,    1},
      {gradient(8192),               kH100Sms, kCooperative,  256,   66, 2,    1},
      {accumulating(gradient(8192)), kH100Sms, kPingPong,     192,   66, 2,    1},
      {list,                         kH100Sms, kPingPong,     192,   66, 2,    1},
      {experts(512, 4096, 128),      kH100Sms, kPingPong,     192,  132, 1,    8},
      {experts(512, 4096, 136),      kH100Sms, kPingPong,     192,   66, 2,    8},
      {experts(512),                 131,      kPingPong,     192,   65, 2,    8},
      {experts(512),                 1,        kPingPong,     192,    1, 1,    8},
  });
  // clang-format on
  for (const Case& one : cases) {
    const auto [shape, tiling, clusters, groups] = choose(one.problem, one.sms);
    EXPECT_EQ(
        std::tuple(shape, tiling.tile_tokens, clusters, tiling.cluster_size,
                   tiling.streaming_tiles),
        std::tuple(one.shape, one.tile_tokens, one.clusters, one.cluster_size, one.streaming_tiles))
        << "case " << &one - cases.data();
  }
}

TEST(GroupedChoice, AsksTheDeviceWhereTheMeanMayMislead) {
  const auto groups_for = [](int groups, int tokens) {
    Problem problem = experts(0, 2048, 2048);
    problem.groups = groups;
    problem.tokens = tokens;
    return choose(problem, kH100Sms).groups;
  };
  EXPECT_EQ(groups_for(128, 512), Groups::all);
  EXPECT_EQ(groups_for(128, 65536), Groups::all);
  EXPECT_EQ(groups_for(1024, 32), Groups::live);
  EXPECT_EQ(groups_for(256, 8192), Groups::if_sparse);
  EXPECT_EQ(groups_for(256, 8448), Groups::live);
  EXPECT_EQ(groups_for(4096, 8192), Groups::all);  // With the tokens past the last, one too many.
}

TEST(GroupedChoice, EveryChoiceCanBeLaunched) {
  for (int seed = 0; seed < 20'000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    const auto size = [&] { return random.between(0, random.pick({300, 100'000, kMaxSize})); };
    const Problem problem{
        .ragged = random.pick({Ragged::nothing, Ragged::tokens, Ragged::depth, Ragged::everything}),
        .groups = random.pick({0, 1, 8, kMaxGroups}),
        .tokens = size(),
        .features = size(),
        .depth = size(),
        .activation =
            random.pick({Activation::none, Activation::swiglu, Activation::swiglu_interleaved}),
        .accumulate = random.one_in(4)};
    const int sms = random.between(1, 200);
    const auto [shape, tiling, clusters, groups] = choose(problem, sms);

    EXPECT_GE(clusters, 1);
    EXPECT_LE(clusters * tiling.cluster_size, lesser(sms, kMaxSms));  // The workspace has no more.
    EXPECT_EQ(tiling.tile_tokens, kShapes.at(shape).tile_tokens);
    // A gate meets its partner only in a consumer that has both slabs.
    EXPECT_TRUE(!problem.is_gated() || kShapes.at(shape).consumer_slabs() == kTileSlabs);
  }
}

}  // namespace
}  // namespace pagewarp::gemm
