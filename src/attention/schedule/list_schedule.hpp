// Sparse attention's static tile scheduler. A tile is the heads that share a list, and all lists
// have the same width, so the host can divide the work with no planner. Whole waves of tiles are
// dealt round robin, and the last, partial wave is shared out as in stream-K:
//
//   tiles   |0|1|2|3| |4|5|6|7| |    8    |    9    |   10    |
//   CTAs     0 1 2 3   0 1 2 3  |  0   |   1   |   2   |  3   |
//
// A CTA's share is a fraction of a list, however many of its entries turn out to be in use.
#pragma once

#include <cstddef>

#include "attention/schedule/work_item.hpp"

namespace pagewarp {

/// What one CTA does of one tile.
struct ListPart {
  int tile;
  Range share;       ///< Of its list, in units of 1 / `sharers`.
  int result_state;  ///< As a `WorkItem`'s.
};

struct ListSchedule {
  int tile_rows;
  int tile_tokens;
  Divisor row_tiles;  ///< For each KV head of a token.
  Divisor kv_heads;
  Divisor page_tokens;  ///< Of `q`.

  int ctas;
  int whole_tiles;
  int shared_tiles;  ///< They follow the whole ones. There are fewer than `sharers`.
  Divisor sharers;   ///< The first CTAs, or 1 if no tile is shared.
  int split_states;  ///< The rows of a split.

  PAGEWARP_HOST_DEVICE int parts(int cta) const {
    if (shared_tiles == 0 || cta >= sharers.value()) return whole_parts(cta);
    const int begin = cta * shared_tiles;
    return whole_parts(cta) + sharers.quotient_up(begin + shared_tiles) - sharers.quotient(begin);
  }

  PAGEWARP_HOST_DEVICE ListPart part(int cta, int index) const {
    const int whole = whole_parts(cta);
    if (index < whole) return {cta + index * ctas, {0, sharers.value()}, kNoState};
    const int shared = sharers.quotient(cta * shared_tiles) + index - whole;
    const int begin = cta * shared_tiles - shared * sharers.value();
    return {whole_tiles + shared,
            {greater(begin, 0), lesser(begin + shared_tiles, sharers.value())},
            first_state(cta, shared)};
  }

  /// A part's blocks, of a list that has `blocks`. If that is none, it gets one past the list's
  /// end.
  PAGEWARP_HOST_DEVICE Range blocks_of(const ListPart& part, int blocks) const {
    const Range own{sharers.quotient(blocks * part.share.begin),
                    sharers.quotient(blocks * part.share.end)};
    return own.empty() ? Range{blocks, blocks + 1} : own;
  }

  /// A tile's rows, with no keys.
  PAGEWARP_HOST_DEVICE WorkItem item(int tile, int result_state = kNoState) const {
    const int token_head = row_tiles.quotient(tile);
    const int token = kv_heads.quotient(token_head) * tile_tokens;
    const int offset = page_tokens.remainder(token);
    const int tokens = lesser(tile_tokens, page_tokens.value() - offset);
    WorkItem item{};
    item.sequence.entry = page_tokens.quotient(token);
    item.sequence.queries = {.offset = offset, .length = tokens, .reserved = tokens};
    item.kv_head = kv_heads.remainder(token_head);
    item.first_row = row_tiles.remainder(tile) * tile_rows;
    item.prior_state = kNoState;
    item.result_state = result_state;
    return item;
  }

  /// Of the `shared`-th shared tile.
  PAGEWARP_HOST_DEVICE Merge merge(const Problem& problem, int shared) const {
    const int first_cta = shared * sharers.value() / shared_tiles;
    const int end_cta = ceil_div((shared + 1) * sharers.value(), shared_tiles);
    const WorkItem tile = item(whole_tiles + shared);
    return {.splits = end_cta - first_cta,
            .first_state = first_state(first_cta, shared),
            .stride = split_states,
            .rows = {0, lesser(tile.reserved_rows(problem), tile_rows)},
            .item = tile};
  }

 private:
  PAGEWARP_HOST_DEVICE int whole_parts(int cta) const {
    return ceil_div(greater(whole_tiles - cta, 0), ctas);
  }

  /// From one split to the next either the CTA or the tile moves on, or both.
  PAGEWARP_HOST_DEVICE int first_state(int cta, int shared) const {
    return (cta + shared) * split_states;
  }
};

/// How a kernel cuts lists.
struct ListTiling {
  int rows;        ///< Of a tile.
  int blocks;      ///< Of a list whose entries are all in use.
  int ctas;        ///< That can run at once.
  int tokens = 1;  ///< Of a tile. More than 1 only for packed queries, with one KV head.
};

/// Under batch invariance no tile is split.
ListSchedule make_list_schedule(const Problem& problem, const ListTiling& tiling);

/// Enough states for every schedule of up to `tiling.ctas`.
int most_list_states(const Problem& problem, const ListTiling& tiling);

}  // namespace pagewarp
