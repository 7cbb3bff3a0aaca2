// The shared planner, run on one host thread.
#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "plan/schedule.hpp"

namespace pagewarp::cpu {

class Plan {
 public:
  Plan(const Problem& problem, const Tiling& tiling)
      : problem_(problem), tiling_(tiling), entries_(sequence_count(problem)) {
    const auto fetch_add = [](Planner::Tally* tally, Planner::Tally amount) {
      return std::exchange(*tally, *tally + amount);
    };
    std::array<Planner::Tally, Planner::kClasses> tallies{};
    const Planner planner(problem, tiling, tallies.data());
    const int sequences = sequence_count(problem);
    for (int i = 0; i < sequences; ++i) planner.count(read_sequence(problem, i), fetch_add);
    tickets_ = planner.turn_counts_into_starts();
    for (int i = 0; i < sequences; ++i) {
      planner.place(read_sequence(problem, i), entries_.data(), fetch_add);
    }
  }

  int64_t tickets() const { return tickets_; }

  WorkItem redeem(int64_t ticket, int member = 0) const {
    const auto entry = std::ranges::upper_bound(entries_, ticket, {}, &PlanEntry::end_ticket);
    return redeem_ticket(problem_, tiling_, *entry, ticket, member);
  }

 private:
  const Problem& problem_;
  Tiling tiling_;
  std::vector<PlanEntry> entries_;
  int64_t tickets_ = 0;
};

}  // namespace pagewarp::cpu
