// A row's attention over some of its keys, and how two such states fold into one.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>

namespace pagewarp::cpu {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

/// A row's sum of exp(logit), as `sum * exp(reference)`. The default is that of no keys.
struct RowTotal {
  float reference = kMinusInfinity;
  float sum = 0;

  /// Rounded once, since its error is in every weight that the backward pass makes from it.
  float logarithm() const { return static_cast<float>(reference + std::log(double{sum})); }
};

struct RowState {
  float* sums = nullptr;  ///< Of the weighted values, not normalised.
  RowTotal total{};
};

/// The array of states: a row's sums, then its total.
struct States {
  float* data;
  ptrdiff_t stride;
  int width;

  /// The sums stay where they are.
  RowState load(int index) const {
    float* sums = data + index * stride;
    return {sums, {sums[width], sums[width + 1]}};
  }

  void store(int index, const RowState& state) const {
    float* sums = data + index * stride;
    std::copy_n(state.sums, width, sums);
    sums[width] = state.total.reference;
    sums[width + 1] = state.total.sum;
  }
};

/// Joins the state of some keys with that of later ones, in the sums of the later.
///
/// An item and a merge must round alike here, or a row's bits would depend on which of them folded
/// it. Inlined copies might fuse different products, so there is only one.
[[gnu::noinline]] RowState fold(const RowState& earlier, const RowState& later, int width);

}  // namespace pagewarp::cpu
