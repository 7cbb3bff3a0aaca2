// The table of kernels for short sequences, and the calls that take them.
#pragma once

#include <array>
#include <cstdint>

#include "attention/schedule/packs.hpp"
#include "attention/sm90/common/narrowest_shape.hpp"

namespace pagewarp::gpu::short_seq {

/// The rows of a tile, and the tokens of each block that it meets.
inline constexpr int kSide = 64;

struct Shape {
  int width;  ///< Of the keys and of the values.
  int key_stages;
  int value_stages;
  int forward_ctas;  ///< On an SM.
  int backward_ctas;
  /// The forward pass's greatest `mean_reach`. Past it the general kernel's taller tiles, which
  /// read each key less often, make up for what it pays for an item.
  int most_reach;

  bool serves(const Problem& problem) const {
    return width >= problem.k.width && width >= problem.v.width;
  }
};

// clang-format off
inline constexpr std::array kShapes{
    //    width stages CTAs  reach
    Shape{  64,  2, 2,  4, 3,  384},
    Shape{ 128,  2, 1,  3, 2,  200},
};
// clang-format on

/// Whether the kernels can run the call, and it has a tile for each SM. Their CTAs go to any SM, so
/// they cannot leave a margin.
inline bool serves(const Problem& problem, int sms, int margin) {
  const int64_t rows = problem.q.tokens() * problem.q.heads;
  return Packs::exist_in(problem) && kShapes.back().serves(problem) && margin == 0 &&
         rows >= int64_t{kSide} * sms && rows <= kMaxTokens && !problem.fp8_cache &&
         !problem.is_latent() && !problem.is_flex() && problem.tree.words == nullptr &&
         problem.prefix.keys == 0;
}

/// The mean number of tokens that a tile of `tokens` meets: a sequence's, and those of the other
/// sequences in it.
inline double mean_reach(const Problem& problem, const PagedTensor& own, const PagedTensor& other,
                         double tokens) {
  const auto others = static_cast<double>(other.tokens());
  return others / greater(problem.batch, 1) + others / static_cast<double>(own.tokens()) * tokens;
}

/// A hint may tell that a long sequence hides behind a short mean.
inline bool suits_forward(const Problem& problem) {
  constexpr int kMostOverMean = 2048;
  const int64_t mean_queries = problem.q.tokens() / greater(problem.batch, 1);
  const double tokens = 1.0 * kSide / problem.group.value();
  return !problem.batch_invariant && problem.max_queries <= mean_queries + kMostOverMean &&
         mean_reach(problem, problem.q, problem.k, tokens) <=
             kShapes.at(narrowest_shape(kShapes, problem)).most_reach;
}

/// It makes the weights twice, which pays where the main kernel's blocks would be partly empty, or
/// a sequence has only one.
inline bool suits_backward(const Problem& problem) {
  constexpr int kMostReach = 224;
  return mean_reach(problem, problem.q, problem.k, kSide) <= kMostReach &&
         mean_reach(problem, problem.k, problem.q, kSide) <= kMostReach;
}

}  // namespace pagewarp::gpu::short_seq
