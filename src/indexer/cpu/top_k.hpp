// An exact top-k over a stream, in memory that does not grow with it.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <span>

#include "indexer/problem/problem.hpp"
#include "indexer/problem/rank.hpp"

namespace pagewarp::cpu {

/// Holds up to twice `top` candidates. When that is full it drops the worse half, and the worst of
/// the rest becomes a threshold, which most later keys fail.
class StreamingTopK {
 public:
  using Rank = indexer::Rank;
  using Storage = std::array<Rank, 2 * size_t{indexer::kMaxTop}>;

  StreamingTopK(Storage& storage, int top) : candidates_(storage.data()), top_(top) {}

  void offer(Rank rank) {
    if (rank < threshold_) return;
    candidates_[count_++] = rank;
    if (count_ == 2 * top_) keep_best();
  }

  /// The best of all that were offered, in no order.
  std::span<Rank> best() {
    if (count_ > top_) keep_best();
    return {candidates_, candidates_ + count_};
  }

 private:
  void keep_best() {
    std::nth_element(candidates_, candidates_ + top_ - 1, candidates_ + count_, std::greater{});
    threshold_ = candidates_[top_ - 1];
    count_ = top_;
  }

  Rank* candidates_;
  int top_;
  int count_ = 0;
  Rank threshold_ = 0;
};

}  // namespace pagewarp::cpu
