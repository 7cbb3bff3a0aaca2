// Dense attention's source of tiles: a work item's run of key blocks, with its mask.
#pragma once

#include <algorithm>

#include "attention/cpu/flex_row.hpp"
#include "attention/cpu/key_block.hpp"
#include "attention/cpu/row_state.hpp"
#include "attention/schedule/work_item.hpp"

namespace pagewarp::cpu {

class KeyRange {
 public:
  KeyRange(const Problem& problem, const WorkItem& item, Range blocks)
      : problem_(problem),
        item_(item),
        rows_(clamped(item.used_rows(problem), 0, kTileRows)),
        seen_{item.visible(problem, 0).begin, item.visible(problem, greater(rows_ - 1, 0)).end},
        block_(blocks.begin - 1),
        end_block_(blocks.end) {}

  int advance() {
    // Sums are sliced from the first key on. The slices must not move with the tile's other rows.
    const int first = seen_.begin / kSliceTerms * kSliceTerms;
    while (++block_ < end_block_ && !seen_.empty()) {
      keys_ = {greater(block_ * kBlockKeys, first), lesser((block_ + 1) * kBlockKeys, seen_.end)};
      if (!keys_.empty() && !is_hidden()) return keys_.size();
    }
    return 0;
  }

  void read(Operand operand, int key, float* row) const {
    if (keys_.begin + key < seen_.begin ||
        is_dead_key(problem_, item_.sequence, keys_.begin + key)) {
      std::fill_n(row, (operand == Operand::keys ? problem_.k : problem_.v).width, 0.F);
    } else {
      read_sequence_key(problem_, item_, operand, keys_.begin + key, row);
    }
  }

  void mask(Tile logits) const {
    for (int row = 0; (problem_.alibi || problem_.custom) && row < rows_; ++row) {
      flex(row).add_bias(slice(logits, row));
      flex(row).hide(slice(logits, row), kMinusInfinity);
    }
    if (item_.unmasked_blocks.contains(block_)) return;
    for (int row = 0; row < rows_; ++row) {
      const auto hide = [&](int begin, int end) {
        for (int key = begin; key < end; ++key) logits.row(key - keys_.begin)[row] = kMinusInfinity;
      };
      const Range seen = item_.visible(problem_, row);
      hide(keys_.begin, lesser(seen.begin, keys_.end));
      hide(greater(seen.end, keys_.begin), keys_.end);
    }
    if (problem_.tree.words != nullptr) mask_tree(logits);
  }

  void drop(Tile weights) const {
    for (int row = 0; problem_.dropout && row < rows_; ++row) flex(row).drop(slice(weights, row));
  }

 private:
  bool is_hidden() const {
    const Range rows{item_.first_row, item_.first_row + rows_};
    return hides_tile(problem_, item_.sequence, item_.kv_head, rows, keys_);
  }

  FlexRow flex(int row) const {
    return FlexRow::packed(problem_, item_.sequence, item_.kv_head, item_.first_row + row);
  }

  RowSlice slice(Tile tile, int row) const {
    return {.keys = keys_, .data = tile.data + row, .stride = tile.stride};
  }

  void mask_tree(Tile logits) const {
    const int first = problem_.tree.first_key(item_.sequence.queries.length, item_.sequence.keys);
    for (int row = 0; row < rows_; ++row) {
      const uint64_t word = problem_.tree.word(item_.locate(problem_, row).slot);
      for (int key = greater(first, keys_.begin); key < keys_.end; ++key) {
        if ((word >> (key - first) & 1) == 0) logits.row(key - keys_.begin)[row] = kMinusInfinity;
      }
    }
  }

  const Problem& problem_;
  const WorkItem& item_;
  int rows_;
  Range seen_;  ///< By any row.
  int block_;
  int end_block_;
  Range keys_{};
};

}  // namespace pagewarp::cpu
