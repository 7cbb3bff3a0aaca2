// Finds the prefix tree of a batch from its page table, a level at a time. Each round sorts the
// sequences of every group into new groups by their next page, and follows each new group for as
// long as all its members agree with its first, the *leader*. That run is a node if sharing it
// pays.
//
// A `Team` runs the steps: one CTA on a GPU, and one thread on the CPU. It has
//
//   for_each(count, step)   calls step(i) for each i below count, in any order, and synchronises
//   lower(place, value)     an atomic minimum; `raise` and `add` are alike
#pragma once

#include <cstdint>

#include "attention/problem/prefixes.hpp"

namespace pagewarp {

/// What the team shares. All but `alive` and `found` have an entry for each sequence.
struct PrefixSearch {
  using PerSequence = int[kMaxPrefixBatch];

  PerSequence leader;  ///< `kAlone` once it shares nothing more.
  PerSequence earlier_pages;
  PerSequence cache_row;
  PerSequence column;   ///< Up to which it agrees with its group.
  PerSequence members;  ///< Of a leader's group.
  PerSequence end;      ///< Of a leader's run.
  PerSequence depth;    ///< The nodes that it has so far.
  PerSequence shared;   ///< Their pages.
  PerSequence is_node;  ///< Of a leader's run.
  struct alignas(8) {
    int group;
    int page;
  } next[kMaxPrefixBatch];

  int alive;  ///< Groups of several.
  struct {
    int nodes;
    int members;
    int depth;
    int longest;
    int saved_keys;
  } found;
};

template <class Team>
class PrefixFinder {
  static constexpr int kAlone = -1;
  static constexpr int kMaxRounds = 16;
  // A node costs each member a state to write and to merge, which shorter ones do not win back.
  static constexpr int kLeastKeys = 128;
  static constexpr int kLeastSavedKeys = 512;

 public:
  PAGEWARP_HOST_DEVICE PrefixFinder(const Problem& problem, PrefixTree& tree, PrefixSearch& search)
      : problem_(problem), batch_(problem.batch), tree_(tree), search_(search) {}

  PAGEWARP_HOST_DEVICE void run() const {
    Team::for_each(greater(batch_, 1), [&](int i) { start(i); });
    for (int round = 0; round < kMaxRounds; ++round) {
      Team::for_each(batch_, [&](int i) { read_next_page(i); });
      Team::for_each(batch_, [&](int i) { join_group(i); });
      if (search_.alive == 0) break;
      Team::for_each(batch_ * kLanes, [&](int i) { compare_with_leader(i / kLanes, i % kLanes); });
      Team::for_each(batch_, [&](int i) { list_member(i); });
      Team::for_each(batch_, [&](int i) { count_node(i); });
      Team::for_each(batch_, [&](int i) { advance(i); });
    }
    Team::for_each(1, [&](int) { write_header(); });
  }

 private:
  /// That compare one row: a warp.
  static constexpr int kLanes = 32;

  PAGEWARP_HOST_DEVICE int page_size() const { return problem_.page_table.page_size.value(); }

  PAGEWARP_HOST_DEVICE const int32_t* row_of(int i) const {
    return problem_.page_table.entry(search_.cache_row[i], 0);
  }

  PAGEWARP_HOST_DEVICE void start(int i) const {
    if (i == 0) {
      search_.found = {};
      search_.alive = 0;
    }
    if (i == batch_) return;
    const Sequence sequence = read_sequence(problem_, i);
    search_.earlier_pages[i] = earlier_pages(problem_, sequence);
    search_.cache_row[i] = sequence.cache_row;
    search_.leader[i] = search_.column[i] = search_.depth[i] = search_.shared[i] = 0;
    tree_.paths[i] = {};
  }

  PAGEWARP_HOST_DEVICE void read_next_page(int i) const {
    const bool goes_on = search_.leader[i] != kAlone && search_.depth[i] < kMaxPrefixDepth &&
                         search_.column[i] < search_.earlier_pages[i];
    search_.next[i] = {goes_on ? search_.leader[i] : kAlone,
                       goes_on ? row_of(i)[search_.column[i]] : 0};
    search_.members[i] = 0;
    search_.end[i] = search_.earlier_pages[i];
  }

  PAGEWARP_HOST_DEVICE void join_group(int i) const {
    const auto own = search_.next[i];
    int leader = kAlone;
    // No early exit, so that the reads do not wait for each other.
    for (int other = own.group == kAlone ? -1 : i; other >= 0; --other) {
      const auto theirs = search_.next[other];
      if (theirs.group == own.group && theirs.page == own.page) leader = other;
    }
    search_.leader[i] = leader;
    if (leader == kAlone) return;
    Team::add(search_.members[leader], 1);
    Team::lower(search_.end[leader], search_.earlier_pages[i]);
    if (leader != i) Team::raise(search_.alive, 1);
  }

  PAGEWARP_HOST_DEVICE void compare_with_leader(int i, int lane) const {
    constexpr int kLoadsInFlight = 8;
    const int leader = search_.leader[i];
    if (leader == kAlone || leader == i) return;
    const int32_t* own = row_of(i);
    const int32_t* theirs = row_of(leader);
    const int end = lesser(search_.earlier_pages[i], search_.earlier_pages[leader]);
    for (int first = search_.column[i] + lane; first < end; first += kLoadsInFlight * kLanes) {
      int differs = end;
      for (int load = kLoadsInFlight - 1; load >= 0; --load) {
        const int column = lesser(first + load * kLanes, end - 1);
        differs = own[column] != theirs[column] ? column : differs;
      }
      if (differs < end) return Team::lower(search_.end[leader], differs);
    }
  }

  /// A run that is no node is left to the nodes below it.
  PAGEWARP_HOST_DEVICE Range run_of(int leader) const {
    return {search_.shared[leader], search_.end[leader]};
  }

  PAGEWARP_HOST_DEVICE int64_t saved_keys(int leader) const {
    return int64_t{search_.members[leader] - 1} * run_of(leader).size() * page_size();
  }

  PAGEWARP_HOST_DEVICE bool makes_node(int leader) const {
    return leader != kAlone && run_of(leader).size() * page_size() >= kLeastKeys &&
           saved_keys(leader) >= kLeastSavedKeys;
  }

  /// Nodes and members are listed in the batch's order, so that the tree is the same on every run.
  PAGEWARP_HOST_DEVICE void list_member(int i) const {
    const int leader = search_.leader[i];
    if (!makes_node(leader)) return;
    int node = search_.found.nodes;
    int member = search_.found.members;
    for (int other = 0; other < leader; ++other) {
      if (search_.members[other] < 2 || !makes_node(other)) continue;
      ++node;
      member += search_.members[other];
    }
    if (i == leader) tree_.nodes[node] = {member, search_.members[i], search_.depth[i], run_of(i)};
    for (int other = leader; other < i; ++other) member += search_.leader[other] == leader ? 1 : 0;
    tree_.members[member] = i;
  }

  PAGEWARP_HOST_DEVICE void count_node(int i) const {
    const bool is_node = search_.leader[i] == i && makes_node(i);
    search_.is_node[i] = is_node ? 1 : 0;
    if (!is_node) return;
    auto& found = search_.found;
    Team::add(found.nodes, 1);
    Team::add(found.members, search_.members[i]);
    Team::raise(found.depth, search_.depth[i] + 1);
    Team::raise(found.longest, search_.end[i]);
    constexpr int kMostOfANode = kMaxTokens / kMaxPrefixBatch;
    Team::add(found.saved_keys,
              saved_keys(i) < kMostOfANode ? static_cast<int>(saved_keys(i)) : kMostOfANode);
  }

  PAGEWARP_HOST_DEVICE void advance(int i) const {
    if (i == 0) search_.alive = 0;
    const int leader = search_.leader[i];
    if (leader == kAlone) return;
    search_.column[i] = search_.end[leader];
    if (search_.members[leader] == 1) search_.leader[i] = kAlone;
    if (search_.is_node[leader] == 0) return;
    search_.shared[i] = search_.column[i];
    for (int depth = search_.depth[i]++; depth < kMaxPrefixDepth; ++depth) {
      tree_.paths[i].ends[depth] = search_.column[i];
    }
  }

  PAGEWARP_HOST_DEVICE void write_header() const {
    const auto& found = search_.found;
    tree_.header = {.mark = PrefixHeader::kMark,
                    .batch = batch_,
                    .page_size = page_size(),
                    .nodes = found.nodes,
                    .depth = found.depth,
                    .longest = found.longest,
                    .saved_keys = found.saved_keys};
  }

  const Problem& problem_;
  int batch_;
  PrefixTree& tree_;
  PrefixSearch& search_;
};

}  // namespace pagewarp
