#include "gemm/choice.hpp"

#include <algorithm>

namespace pagewarp::gemm {
namespace {

/// With groups no larger on average, nearly all fit one narrow tile, and the weights' bytes are the
/// whole cost.
constexpr int kMostNarrowTokens = 32;

/// From here on, the taller tile saves more in loads than its bare epilogue costs.
constexpr int kLeastCooperativeDepth = 6144;

/// The side of a square of the teams that run at once.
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

}  // namespace

Choice choose(const Problem& problem, int sms) {
  const ShapeIndex shape = choose_shape(problem);
  const bool wide = problem.ragged == Ragged::everything || problem.features > kTileFeatures;
  const int team = shape != kNarrow && wide && sms > 1 ? 2 : 1;
  return {.shape = shape,
          .tiling = {.tile_tokens = kShapes.at(shape).tile_tokens,
                     .team = team,
                     .band_tiles = kBandTiles},
          .teams = std::min(sms, kMaxCtas) / team};
}

}  // namespace pagewarp::gemm
