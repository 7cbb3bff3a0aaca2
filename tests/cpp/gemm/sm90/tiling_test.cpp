// The tiles that the GPU cuts a group into, checked on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "gemm/sm90/tiling.hpp"

namespace pagewarp::gemm {
namespace {

/// How often each (token, slab of results) is written, from token 0 on.
std::vector<int> coverage(const Problem& problem, const Tiling& tiling, const Extents& extents) {
  const int slabs = ceil_div(problem.result_features(extents.features), kSlabFeatures);
  std::vector<int> counts(static_cast<size_t>(extents.tokens.end) * slabs);
  const GroupTiles tiles(problem, tiling, extents);
  for (int index = 0; index < tiles.count(); ++index) {
    for (int rank = 0; rank < tiling.cluster_size; ++rank) {
      Tile tile = tiles.at(index, rank);
      const auto& [origin, live] = tile.tokens;
      EXPECT_EQ(origin, tiles.at(index, 0).tokens.origin) << "a cluster shares its tokens";
      EXPECT_TRUE(!live.empty() && live.end <= tile.height && tile.height <= tiling.tile_tokens);
      EXPECT_EQ(tile.height % height_step(problem.inputs.major), 0);
      const bool contiguous =
          problem.inputs.major == Major::column || problem.out.major == Major::column;
      EXPECT_TRUE(!contiguous || origin % kAlignedElements == 0);

      for (; tile.later_in_run >= 0; GroupTiles::advance(problem, tiling, tile)) {
        const bool interleaved = problem.activation == Activation::swiglu_interleaved;
        EXPECT_EQ(tile.slab_features[0], tile.first_result * (interleaved ? 2 : 1));
        const int first = tile.first_result / kSlabFeatures;
        const int end = std::min(first + problem.result_features(kTileSlabs), slabs);
        for (int token = origin + live.begin; token < origin + live.end; ++token) {
          for (int slab = first; slab < end; ++slab) ++counts.at(token * slabs + slab);
        }
      }
    }
  }
  return counts;
}

TEST(GroupTiles, WriteEveryResultOfTheGroupOnceAndNoOther) {
  for (int n = 0; n < 3000; ++n) {
    Problem problem{.activation = static_cast<Activation>(n % 3)};
    problem.inputs.major = static_cast<Major>(n / 3 % 2);
    problem.out.major = static_cast<Major>(n / 6 % 2);
    const Tiling tiling{.tile_tokens = kShapes.at(n / 12 % kShapes.size()).tile_tokens,
                        .cluster_size = 1 + n / 36 % 2,
                        .band_tiles = 1 + n % 7,
                        .run_depth = n % 5 * 50};
    const int begin = n % 23;
    const Extents extents{{begin, begin + n * 7 % 1301}, 16 * (1 + n % 97), {0, 64}};

    const std::vector<int> counts = coverage(problem, tiling, extents);
    const int slabs = ceil_div(problem.result_features(extents.features), kSlabFeatures);
    std::vector<int> expected(counts.size(), 1);
    std::fill_n(expected.begin(), begin * slabs, 0);
    ASSERT_EQ(counts, expected) << "case " << n;
  }
}

TEST(GroupTiles, MultiplyUnderOneStepOfTokensThatAreNotThere) {
  const Problem problem{};
  const Tiling tiling{.tile_tokens = 192, .cluster_size = 1, .band_tiles = 8};
  for (int tokens = 1; tokens < 2000; ++tokens) {
    const GroupTiles tiles(problem, tiling, {{5, 5 + tokens}, kTileFeatures, {0, 64}});
    int multiplied = 0;
    for (int index = 0; index < tiles.count(); ++index) multiplied += tiles.at(index, 0).height;
    ASSERT_LT(multiplied - tokens, height_step(Major::row)) << tokens;
  }
}

TEST(GroupTiles, AlignTheDepthOnlyWhereItIsContiguous) {
  Problem problem{};
  const Tiling tiling{.tile_tokens = 192, .cluster_size = 1, .band_tiles = 8};
  const auto depth_of = [&](Range depth) {
    const Span span = GroupTiles(problem, tiling, {{0, 1}, 1, depth}).at(0, 0).depth;
    return std::vector{span.origin, span.live.begin, span.live.end};
  };
  EXPECT_EQ(depth_of({21, 30}), (std::vector{16, 5, 14}));
  EXPECT_EQ(depth_of({21, 21}), (std::vector{21, 0, 0}));
  problem.inputs.major = problem.weights.major = Major::column;
  EXPECT_EQ(depth_of({21, 30}), (std::vector{21, 0, 9}));
}

}  // namespace
}  // namespace pagewarp::gemm
