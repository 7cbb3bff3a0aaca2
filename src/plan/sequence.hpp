// One batch entry with its lengths read and clamped, so that nothing later can leave a tensor.
#pragma once

#include "pagewarp/device/sequence_extents.hpp"
#include "plan/problem.hpp"

namespace pagewarp {

struct Sequence {
  int q_page;  ///< Index on the first axis of q, out and lse.
  Extent queries;
  int cache_row;  ///< The `sequence` to look up in the page table.
  int key_offset;
  int keys;

  /// The keys that some query sees. No other key, nor its table entry, is ever read.
  PAGEWARP_HOST_DEVICE Range live_keys(const Mask& mask) const {
    if (queries.length == 0) return {0, 0};
    return {mask.visible(0, queries.length, keys).begin, keys};
  }
};

/// Packed queries count two sequences more than the batch: the rows before the first offset and
/// those after the last. They see no key, so the ordinary path writes their zeros.
PAGEWARP_HOST_DEVICE int sequence_count(const Problem& problem) {
  return problem.batch + (problem.queries.packing == Packing::packed ? 2 : 0);
}

PAGEWARP_HOST_DEVICE Sequence read_sequence(const Problem& problem, int index) {
  Sequence sequence{};
  if (index >= problem.batch) {
    const int total = problem.queries.capacity;
    const bool leading = index == problem.batch;
    const int edge = clamped(problem.queries.offsets[leading ? 0 : problem.batch], 0, total);
    sequence.queries = leading ? Extent{0, 0, edge} : Extent{edge, 0, total - edge};
    return sequence;
  }

  sequence.q_page = problem.queries.packing == Packing::packed ? 0 : index;
  sequence.queries = problem.queries[index];

  int cache_row = problem.keys.packing == Packing::packed ? 0 : index;
  if (problem.cache_batch_idx != nullptr) cache_row = problem.cache_batch_idx[index];
  if (Range{0, problem.cache_rows}.contains(cache_row)) {
    const Extent keys = problem.keys[index];
    sequence.cache_row = cache_row;
    sequence.key_offset = keys.offset;
    sequence.keys = keys.length;
  }
  return sequence;
}

}  // namespace pagewarp
