// One batch entry with its lengths read and clamped, so that nothing later can leave a tensor.
#pragma once

#include "attention/problem/problem.hpp"
#include "pagewarp/device/sequence_extents.hpp"

namespace pagewarp {

struct Sequence {
  int entry;  ///< In the batch. 0 for padding and for the shared prefix.
  Extent queries;
  int cache_row;  ///< The `sequence` to look up in the page table.
  int key_offset;
  int keys;

  friend bool operator==(const Sequence&, const Sequence&) = default;

  /// The index on the first axis of q, out and lse.
  PAGEWARP_HOST_DEVICE int q_page(const Problem& problem) const {
    return problem.queries.packing == Packing::packed ? 0 : entry;
  }

  /// Those of one KV head that hold queries.
  PAGEWARP_HOST_DEVICE int used_rows(const Problem& problem) const {
    return queries.length * problem.group.value();
  }

  /// With a custom mask, and every other mask but a tree. A query that is not in use sees nothing.
  PAGEWARP_HOST_DEVICE MaskRow mask_row(const Problem& problem, int query, int head) const {
    const bool used = query < queries.length;
    return {problem.custom, entry,
            queries,        query,
            head,           used ? problem.mask.visible(query, queries.length, keys) : Range{0, 0}};
  }

  /// The key that `query` sits on. The last query sits on the last key.
  PAGEWARP_HOST_DEVICE int position_of(int query) const { return query + keys - queries.length; }

  /// Whether all its queries see the whole of the promised prefix.
  PAGEWARP_HOST_DEVICE bool holds_prefix(const Problem& problem) const {
    return queries.length > 0 &&
           keys - greater(queries.length, problem.tree.least_keys) >= problem.prefix.promised;
  }

  /// Whether the prefix's pass has done this sequence's first keys. Queries within the prefix, and
  /// the empty rows of a padded batch, do without it.
  PAGEWARP_HOST_DEVICE bool follows_prefix(const Problem& problem) const {
    return problem.prefix.keys > 0 && !problem.prefix.is_this_pass && holds_prefix(problem);
  }

  /// The keys that this pass needs. No other key, nor its table entry, is ever read.
  PAGEWARP_HOST_DEVICE Range live_keys(const Problem& problem) const {
    if (queries.length == 0) return {0, 0};
    if (follows_prefix(problem)) return {problem.prefix.keys, keys};
    return {problem.mask.visible(0, queries.length, keys).begin, keys};
  }
};

/// Packed queries count two sequences more than the batch: the rows before the first offset and
/// those after the last. They see no key, so the ordinary path writes their zeros.
PAGEWARP_HOST_DEVICE int sequence_count(const Problem& problem) {
  if (problem.prefix.is_this_pass) return 1;
  return problem.batch + (problem.queries.packing == Packing::packed ? 2 : 0);
}

PAGEWARP_HOST_DEVICE Sequence read_entry(const Problem& problem, int index) {
  int cache_row = problem.keys.packing == Packing::packed ? 0 : index;
  if (problem.cache_batch_idx != nullptr) cache_row = problem.cache_batch_idx[index];
  const Extent keys = problem.keys[index];
  const bool cached = Range{0, problem.cache_rows}.contains(cache_row);
  return {.entry = index,
          .queries = problem.queries[index],
          .cache_row = cached ? cache_row : 0,
          .key_offset = keys.offset,
          .keys = cached ? keys.length : 0};
}

namespace detail {

PAGEWARP_HOST_DEVICE Sequence read_padding(const Problem& problem, bool leading) {
  const int total = problem.queries.capacity;
  const int edge = clamped(problem.queries.offsets[leading ? 0 : problem.batch], 0, total);
  Sequence sequence{};
  sequence.queries = leading ? Extent{0, 0, edge} : Extent{edge, 0, total - edge};
  return sequence;
}

/// All query rows, against the prefix as the first sequence that follows it has it.
PAGEWARP_HOST_DEVICE Sequence read_prefix(const Problem& problem) {
  const int tokens = problem.q.pages * problem.q.page_size;
  Sequence prefix{};
  for (int index = 0; index < problem.batch; ++index) {
    const Sequence entry = read_entry(problem, index);
    if (entry.holds_prefix(problem)) {
      prefix.queries = {0, tokens, tokens};
      prefix.cache_row = entry.cache_row;
      prefix.keys = problem.prefix.keys;
      break;
    }
  }
  return prefix;
}

}  // namespace detail

PAGEWARP_HOST_DEVICE Sequence read_sequence(const Problem& problem, int index) {
  if (problem.prefix.is_this_pass) return detail::read_prefix(problem);
  return index < problem.batch ? read_entry(problem, index)
                               : detail::read_padding(problem, index == problem.batch);
}

/// The sequence that `slot` of the queries or keys lies in, or the nearest before it.
PAGEWARP_HOST_DEVICE Sequence sequence_at(const Problem& problem, const SequenceExtents& extents,
                                          Slot slot) {
  if (problem.batch == 0) return {};
  const bool packed = extents.packing == Packing::packed;
  const int entry = packed ? extents.entry_at(slot.token, problem.batch) : slot.page;
  return entry < problem.batch ? read_entry(problem, entry) : Sequence{};
}

}  // namespace pagewarp
