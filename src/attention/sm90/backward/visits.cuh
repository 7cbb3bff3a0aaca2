// Under a custom mask, which tiles of queries a block of keys visits. An item needs a column of
// that matrix, while a mask is stored by rows, so a launch of its own transposes it.
#pragma once

#include "attention/sm90/backward/launch.hpp"
#include "pagewarp/device/warp.cuh"

namespace pagewarp::gpu::bwd {

/// The sequence's first tile in a column of the matrix. Each sequence has a tile to spare.
PAGEWARP_DEVICE int first_tile_of(const Call& call, const Sequence& sequence) {
  const Problem& problem = call.problem;
  const int token = sequence.q_page(problem) * problem.q.page_size + sequence.queries.offset;
  return token / call.tiling.queries + sequence.entry;
}

PAGEWARP_DEVICE Visit* column_of(const Call& call, int head, int block) {
  const VisitMatrix& matrix = call.scratch.visits;
  return matrix.cells +
         (int64_t{matrix.heads > 1 ? head : 0} * matrix.blocks + block) * matrix.tiles;
}

/// The batch entry that a row of the matrix belongs to.
PAGEWARP_DEVICE int owner_of(const Call& call, int row) {
  Range entries{0, call.problem.batch - 1};
  while (!entries.empty()) {
    const int middle = (entries.begin + entries.end + 1) / 2;
    const Sequence sequence{.entry = middle, .queries = call.problem.queries[middle]};
    entries = first_tile_of(call, sequence) <= row ? Range{middle, entries.end}
                                                   : Range{entries.begin, middle - 1};
  }
  return entries.begin;
}

/// An item's visits, by tile. Null if its keys lie past the mask's, or if bad offsets have given
/// its rows to another sequence, whose ranks it might wait for in vain.
PAGEWARP_DEVICE const Visit* visits_of(const Call& call, const BackwardItem& item) {
  const Sequence& sequence = item.sequence;
  const int first = first_tile_of(call, sequence);
  if (call.problem.queries.packing == Packing::packed) {
    const int last = first + (sequence.queries.length - 1) / call.tiling.queries;
    const bool owns = owner_of(call, lane_index() == 0 ? first : last) == sequence.entry;
    if (!__all_sync(kWholeWarp, owns)) return nullptr;
  }
  const int block = (item.first_key - sequence.live_keys(call.problem).begin) / kBlockKeys;
  if (block >= call.scratch.visits.blocks) return nullptr;
  return column_of(call, item.heads.begin, block) + first;
}

}  // namespace pagewarp::gpu::bwd
