// The order of the work. Workers draw numbered tickets from one counter, and a plan turns a ticket
// into a work item. The costly tickets come first, so that the cheap ones level the finish:
//
//   sequences     by falling cost class, since their lengths may differ without bound
//     sections    of as many KV heads as stay in the cache together
//       tiles     last rows first, since under a causal mask they see the most keys
//         heads
//
// The plan holds one entry for each sequence, however long it is. No result depends on the order.
#pragma once

#include <cstdint>

#include "plan/problem.hpp"
#include "plan/sequence.hpp"
#include "plan/work_item.hpp"

namespace pagewarp {

struct PlanEntry {
  int64_t end_ticket;  ///< One past this sequence's last ticket. It never falls along the plan.
  Sequence sequence;
};

/// The teams of tiles that cover a sequence's rows for one KV head.
PAGEWARP_HOST_DEVICE int team_count(const Problem& problem, const Tiling& tiling,
                                    const Sequence& sequence) {
  return ceil_div(sequence.queries.reserved * problem.group.value(), tiling.team * tiling.rows);
}

/// A counting sort of the sequences by cost class. Every sequence is counted, the counts are turned
/// into starts, and every sequence is placed. Counting and placing may run on many threads at once:
/// `fetch_add(tally, amount)` returns the old tally, atomically if they do.
class Planner {
 public:
  /// Entries in the low bits and teams above them, so that one addition reserves both.
  using Tally = unsigned long long;
  static constexpr int kClasses = 32;

  /// `tallies` has `kClasses` zeros.
  PAGEWARP_HOST_DEVICE Planner(const Problem& problem, const Tiling& tiling, Tally* tallies)
      : problem_(problem), tiling_(tiling), tallies_(tallies) {}

  template <class FetchAdd>
  PAGEWARP_HOST_DEVICE void count(const Sequence& sequence, FetchAdd fetch_add) const {
    fetch_add(&tallies_[cost_class(sequence)], amount(sequence));
  }

  /// Returns the number of tickets.
  PAGEWARP_HOST_DEVICE int64_t turn_counts_into_starts() const {
    Tally total = 0;
    for (int cost = kClasses - 1; cost >= 0; --cost) {
      const Tally count = tallies_[cost];
      tallies_[cost] = total;
      total += count;
    }
    return tickets(total);
  }

  template <class FetchAdd>
  PAGEWARP_HOST_DEVICE void place(const Sequence& sequence, PlanEntry* plan,
                                  FetchAdd fetch_add) const {
    const Tally own = amount(sequence);
    const Tally start = fetch_add(&tallies_[cost_class(sequence)], own);
    plan[start % kOneTeam] = {tickets(start + own), sequence};
  }

 private:
  static constexpr Tally kOneTeam = Tally{2} * kMaxSequences;

  /// The bit width of the most key blocks that one of the sequence's tiles can have.
  PAGEWARP_HOST_DEVICE int cost_class(const Sequence& sequence) const {
    int width = 0;
    for (int n = ceil_div(sequence.live_keys(problem_.mask).size(), tiling_.keys); n > 0; n /= 2) {
      ++width;
    }
    return width;
  }

  PAGEWARP_HOST_DEVICE Tally amount(const Sequence& sequence) const {
    return team_count(problem_, tiling_, sequence) * kOneTeam + 1;
  }

  PAGEWARP_HOST_DEVICE int64_t tickets(Tally tally) const {
    return static_cast<int64_t>(tally / kOneTeam) * problem_.k.heads;
  }

  const Problem& problem_;
  const Tiling& tiling_;
  Tally* tallies_;
};

/// The work of a team's `member` for `ticket`. `entry` is the first whose `end_ticket` is past it.
PAGEWARP_HOST_DEVICE WorkItem redeem_ticket(const Problem& problem, const Tiling& tiling,
                                            const PlanEntry& entry, int64_t ticket, int member) {
  const Sequence& sequence = entry.sequence;
  const int teams = team_count(problem, tiling, sequence);
  const int heads = problem.k.heads;
  const int live_keys = greater(sequence.live_keys(problem.mask).size(), 1);
  const int section_heads = clamped(tiling.cached_keys / live_keys, 1, heads);

  // Counting back from the end puts the one narrow section first and a full one last, where the
  // finish needs many tiles to choose from.
  const auto from_end = static_cast<int>(entry.end_ticket - 1 - ticket);
  const int first_head = from_end / (section_heads * teams) * section_heads;
  const int width = lesser(section_heads, heads - first_head);
  const int in_section = from_end - first_head * teams;
  return make_work_item(problem, tiling, sequence, first_head + in_section % width,
                        in_section / width * tiling.team * tiling.rows, member);
}

}  // namespace pagewarp
