// The unit of work: one tile of query rows against the key blocks that it sees.
//
// The query heads of a KV head are packed into the rows: row r of a sequence is token r / group,
// head r % group. Tiles are consecutive rows, so no group size leaves a gap in them.
#pragma once

#include "plan/problem.hpp"
#include "plan/sequence.hpp"

namespace pagewarp {

/// How a back end cuts the problem.
struct Tiling {
  int rows;         ///< Query rows in a tile.
  int keys;         ///< Keys in a block. Block n starts at key n * keys.
  int team;         ///< Neighbouring tiles that walk the same key blocks together.
  int cached_keys;  ///< Keys, with their values, that stay in the back end's cache together.
};

/// Where a row lies in q, out and lse.
struct QueryRow {
  Slot slot;
  int head;
};

struct WorkItem {
  Sequence sequence;
  int kv_head;
  int first_row;
  /// Never empty for real work: a tile that sees no key gets one block, all masked.
  Range blocks;
  /// The blocks of which every row in use sees every key.
  Range unmasked_blocks;

  /// Rows of the tile below this hold queries. It may be negative, or more than the tile has.
  PAGEWARP_HOST_DEVICE int used_rows(const Problem& problem) const {
    return sequence.queries.length * problem.group.value() - first_row;
  }

  /// Rows of the tile below this are written. Those not in use get the result of an empty row.
  PAGEWARP_HOST_DEVICE int reserved_rows(const Problem& problem) const {
    return sequence.queries.reserved * problem.group.value() - first_row;
  }

  PAGEWARP_HOST_DEVICE QueryRow locate(const Problem& problem, int row) const {
    const int token = problem.group.quotient(first_row + row);
    return {{sequence.q_page, sequence.queries.offset + token},
            first_row + row + (kv_head - token) * problem.group.value()};
  }

  /// The keys that a row of the tile sees.
  PAGEWARP_HOST_DEVICE Range visible(const Problem& problem, int row) const {
    const int token = problem.group.quotient(first_row + row);
    // A row that is not in use counts as one of no keys, which keeps the kernel free of a branch.
    const bool used = token < sequence.queries.length;
    return problem.mask.visible(used ? token : -1, sequence.queries.length,
                                used ? sequence.keys : 0);
  }
};

/// The tile of `member` in the team whose rows start at `team_row`.
PAGEWARP_HOST_DEVICE WorkItem make_work_item(const Problem& problem, const Tiling& tiling,
                                             const Sequence& sequence, int kv_head, int team_row,
                                             int member) {
  WorkItem item{sequence, kv_head, team_row, {0, 1}, {0, 0}};
  const int rows = lesser(item.used_rows(problem), tiling.team * tiling.rows);
  if (rows > 0) {
    const Range top = item.visible(problem, 0);
    const Range bottom = item.visible(problem, rows - 1);
    item.blocks.begin = top.begin / tiling.keys;
    item.blocks.end = greater(ceil_div(bottom.end, tiling.keys), item.blocks.begin + 1);
    item.unmasked_blocks = {ceil_div(bottom.begin, tiling.keys), top.end / tiling.keys};
  }
  item.first_row += member * tiling.rows;
  return item;
}

}  // namespace pagewarp
