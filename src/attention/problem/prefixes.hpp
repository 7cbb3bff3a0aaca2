// What `pagewarp::find_prefixes` writes: the prefix tree of a batch, as in a radix cache. A node is
// a run of pages that several sequences have in common, after those of its ancestors.
//
//   sequence 0   | system prompt | document A | own |
//   sequence 1   | system prompt | document A | own ... |
//   sequence 2   | system prompt | own ...    |
//                  node 0          node 1
#pragma once

#include "attention/problem/sequence.hpp"

namespace pagewarp {

inline constexpr int kMaxPrefixBatch = 1024;
inline constexpr int kMaxPrefixDepth = 7;

struct PrefixHeader {
  /// Tells a tree from memory that was never one.
  static constexpr int kMark = 0x70726566;

  int mark;
  int batch;
  int page_size;
  int nodes;
  int depth;       ///< The most nodes on a path.
  int longest;     ///< The most pages on one.
  int saved_keys;  ///< The reads that sharing spares each KV head, up to `kMaxTokens`.
};

struct PrefixNode {
  int first_member;
  int members;
  int depth;  ///< Its ancestors.
  Range pages;
};

/// The nodes that one sequence is a member of.
struct PrefixPath {
  int ends[kMaxPrefixDepth];  ///< Of their pages. Past the last node, its end is repeated.

  PAGEWARP_HOST_DEVICE int pages() const { return ends[kMaxPrefixDepth - 1]; }
};

struct PrefixTree {
  PrefixHeader header;
  PrefixPath paths[kMaxPrefixBatch];
  PrefixNode nodes[kMaxPrefixBatch];               ///< There are fewer than sequences.
  int members[kMaxPrefixBatch * kMaxPrefixDepth];  ///< Batch entries, node by node.

  PAGEWARP_HOST_DEVICE bool is_for(const Problem& problem) const {
    const PrefixHeader found = header;
    return found.mark == PrefixHeader::kMark && found.batch == problem.batch &&
           found.page_size == problem.page_table.page_size.value();
  }
};

/// The pages of a sequence that lie wholly before its queries, and so may be shared.
PAGEWARP_HOST_DEVICE int earlier_pages(const Problem& problem, const Sequence& sequence) {
  const int earlier = sequence.keys - greater(sequence.queries.length, problem.tree.least_keys);
  return sequence.queries.length > 0 ? problem.page_table.page_size.quotient(greater(earlier, 0))
                                     : 0;
}

}  // namespace pagewarp
