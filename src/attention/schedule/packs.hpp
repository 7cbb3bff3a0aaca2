// Sequence packing. A short sequence would leave most of a tile of its own empty. But where
// sequences lie end to end in memory, their queries are one long axis, and so are their keys. Such
// a run of sequences is a *pack*. Tiles are cut from it with no regard to where a sequence ends,
// and the mask is block diagonal:
//
//                 keys ──►
//   tile 0      | a a a         |
//               | a a a         |
//               | a a a         |
//               |       b b     |
//   tile 1      |       b b     |
//               |           c c |
//
// A batch is one pack. Only a dense one with padding, or whose entries lie apart, has a pack for
// each entry.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "attention/problem/joined_pages.hpp"
#include "attention/problem/sequence.hpp"

namespace pagewarp {

/// What a query has to do with the keys of its pack, or a key with the queries.
struct Reach {
  Range meets;  ///< Those that the mask pairs it with.
  Range live;   ///< Those that it pairs with any of its sequence, or none if it meets none.
};

class Packs {
 public:
  /// The queries of a pack, or its keys.
  struct Axis {
    int tokens;
    Divisor page_size;

    PAGEWARP_HOST_DEVICE Slot slot(int pack, int token) const {
      return {pack + page_size.quotient(token), page_size.remainder(token)};
    }
  };

  /// Whether the keys lie in the order of the queries.
  static bool exist_in(const Problem& problem) {
    return problem.page_table.ids == nullptr && problem.cache_batch_idx == nullptr &&
           problem.queries.packing == problem.keys.packing && problem.q.has_rows() &&
           problem.k.has_rows() && problem.k.tokens() <= kMaxTokens;
  }

  Packs() = default;

  /// `boxed` are the tensors that will be read in boxes of neighbouring tokens.
  Packs(const Problem& problem, std::initializer_list<PagedTensor> boxed) {
    const auto is_full = [](const SequenceExtents& extents) {
      return extents.offsets == nullptr && extents.used == nullptr && extents.left_pad == nullptr;
    };
    joins_pages_ = is_full(problem.queries) && is_full(problem.keys) &&
                   std::ranges::all_of(boxed, pages_run_on);
    count = joins_pages_ ? 1 : problem.q.pages;
    queries = {as_packs(problem.q).page_size, Divisor(problem.q.page_size)};
    keys = {as_packs(problem.k).page_size, Divisor(problem.k.page_size)};
  }

  /// One of `boxed`, with a page for each pack.
  PagedTensor as_packs(const PagedTensor& tensor) const {
    return joins_pages_ ? as_one_page(tensor) : tensor;
  }

  PAGEWARP_HOST_DEVICE Reach of_query(const Problem& problem, int pack, int token) const {
    if (token >= queries.tokens) return {};
    const Slot slot = queries.slot(pack, token);
    const Sequence sequence = sequence_at(problem, problem.queries, slot);
    const int query = slot.token - sequence.queries.offset;
    if (!Range{0, sequence.queries.length}.contains(query)) return {};
    return from((slot.page - pack) * problem.k.page_size + sequence.key_offset,
                {problem.mask.visible(query, sequence.queries.length, sequence.keys),
                 sequence.live_keys(problem)});
  }

  PAGEWARP_HOST_DEVICE Reach of_key(const Problem& problem, int pack, int token) const {
    if (token >= keys.tokens) return {};
    const Slot slot = keys.slot(pack, token);
    const Sequence sequence = sequence_at(problem, problem.keys, slot);
    const int key = slot.token - sequence.key_offset;
    if (!Range{0, sequence.keys}.contains(key)) return {};
    const int length = sequence.queries.length;
    return from((slot.page - pack) * problem.q.page_size + sequence.queries.offset,
                {problem.mask.viewers(key, length, sequence.keys),
                 {problem.mask.viewers(0, length, sequence.keys).begin, length}});
  }

  int count = 0;
  Axis queries{};
  Axis keys{};

 private:
  PAGEWARP_HOST_DEVICE static Reach from(int origin, Reach reach) {
    if (reach.meets.empty()) return {};
    return {{origin + reach.meets.begin, origin + reach.meets.end},
            {origin + reach.live.begin, origin + reach.live.end}};
  }

  bool joins_pages_ = false;
};

}  // namespace pagewarp
