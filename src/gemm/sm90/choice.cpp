#include "gemm/sm90/choice.hpp"

#include <algorithm>
#include <cstdint>

#include "gemm/sm90/workspace.hpp"
#include "runtime/max_sms.hpp"

namespace pagewarp::gemm {
namespace {

/// With groups no larger on average, nearly all fit one narrow tile, and the weights' bytes are the
/// whole cost.
constexpr int kMostNarrowTokens = 32;

/// From here on, the taller tile saves more in loads than its bare epilogue costs.
constexpr int kLeastCooperativeDepth = 6144;

/// The scheduler takes half a microsecond over each 32 groups, idle or not, and a survey about two.
constexpr int kLeastSurveyedGroups = 160;

/// A small mean may hide a few crowded groups, on which the narrow shape runs at half speed. From
/// here on, that would cost several times what a launch with nothing to do does.
constexpr double kLeastTwoLaunchOperations = 8e9;

/// The side of a square of the clusters that run at once.
constexpr int kBandTiles = 8;

ShapeIndex choose_shape(const Problem& problem) {
  if (problem.ragged == Ragged::everything) return kPingPong;
  const auto mean = [&](int total, Ragged axis) {
    return problem.ragged == axis ? total / std::max(problem.groups, 1) : total;
  };
  if (mean(problem.tokens, Ragged::tokens) <= kMostNarrowTokens) return kNarrow;
  // A gate meets its partner only in a consumer that has both slabs.
  const bool long_epilogue = problem.is_gated() || problem.accumulate;
  return !long_epilogue && mean(problem.depth, Ragged::depth) >= kLeastCooperativeDepth
             ? kCooperative
             : kPingPong;
}

/// The tiles of one band read a line of weights at nearly the same time, and nothing reads it
/// later. If L2 drops it too soon for one of them, it comes from HBM again. That costs nothing
/// where arithmetic is the limit, unless tiles are so deep that they drift apart.
int streaming_tiles(const Problem& problem, ShapeIndex shape) {
  constexpr int kRidgeTokens = 384;  // At 800 TFLOP/s and 3 TB/s, with the inputs and the results.
  const bool compute_bound =
      problem.ragged == Ragged::tokens && problem.tokens >= int64_t{kRidgeTokens} * problem.groups;
  return shape == kPingPong && compute_bound ? kBandTiles : 1;
}

/// A run is also what the last SM may finish late by, so it stays a small part of a cluster's work.
int run_depth(const Problem& problem, ShapeIndex shape, int sms) {
  constexpr double kMostDepth = 1024;
  constexpr int kLeastRuns = 32;
  if (shape != kPingPong || problem.ragged == Ragged::everything) return 0;
  const double tiles =
      1.0 * problem.tokens * problem.features / kTileFeatures / kShapes.at(shape).tile_tokens;
  return static_cast<int>(std::min(tiles * problem.depth / sms / kLeastRuns, kMostDepth));
}

Groups choose_groups(const Problem& problem, ShapeIndex shape) {
  // The tokens past the last offset take an entry too.
  const bool can_survey =
      problem.ragged == Ragged::tokens && Range{1, kMostSurveyedGroups}.contains(problem.groups);
  if (!can_survey) return Groups::all;
  const double operations = 2.0 * problem.tokens * problem.features * problem.depth;
  if (shape == kNarrow && operations >= kLeastTwoLaunchOperations) return Groups::if_sparse;
  return problem.groups >= kLeastSurveyedGroups ? Groups::live : Groups::all;
}

Choice choice_of(const Problem& problem, ShapeIndex shape, Groups groups, int sms) {
  const bool wide = problem.ragged == Ragged::everything || problem.features > kTileFeatures;
  const int cluster_size = shape != kNarrow && wide && sms > 1 ? 2 : 1;
  return {.shape = shape,
          .tiling = {.tile_tokens = kShapes.at(shape).tile_tokens,
                     .cluster_size = cluster_size,
                     .band_tiles = kBandTiles,
                     .streaming_tiles = streaming_tiles(problem, shape),
                     .run_depth = run_depth(problem, shape, sms)},
          .clusters = std::min(sms, kMaxSms) / cluster_size,
          .groups = groups};
}

}  // namespace

Choice choose(const Problem& problem, int sms) {
  const ShapeIndex shape = choose_shape(problem);
  return choice_of(problem, shape, choose_groups(problem, shape), sms);
}

Choice choose_for_crowded(const Problem& problem, int sms) {
  return choice_of(problem, kPingPong, Groups::if_crowded, sms);
}

}  // namespace pagewarp::gemm
