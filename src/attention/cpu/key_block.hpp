// What the attention loop asks of a source of tiles.
#pragma once

#include <concepts>

#include "attention/schedule/work_item.hpp"
#include "runtime/cpu/elements.hpp"
#include "runtime/cpu/tile_product.hpp"
#include "runtime/widths.hpp"

namespace pagewarp::cpu {

/// Multiples of the product's patch on every machine.
inline constexpr int kTileRows = 96;
inline constexpr int kBlockKeys = 96;

/// The columns of the problem's `k`, or of its `v`.
enum class Operand { keys, values };

template <class Source>
concept KeySource = requires(Source source, Operand operand, int key, float* row, Tile logits) {
  // Moves to the next block, and returns its keys: up to `kBlockKeys`, and 0 after the last.
  { source.advance() } -> std::same_as<int>;
  // Widens one of them.
  source.read(operand, key, row);
  // Sets to -inf the block's logits, [key][row], that a row does not see.
  source.mask(logits);
};

/// Widens the key at `position` of the item's sequence, from dense, packed or paged storage.
inline void read_sequence_key(const Problem& problem, const WorkItem& item, Operand operand,
                              int position, float* row) {
  const PagedTensor& tensor = operand == Operand::keys ? problem.k : problem.v;
  const Sequence& sequence = item.sequence;
  const Slot slot = problem.page_table.locate(sequence.cache_row, sequence.key_offset + position);
  const int padding = operand == Operand::keys ? problem.padding.keys : problem.padding.values;
  read_padded_row(row, tensor.row(slot, item.kv_head),
                  problem.fp8_cache ? DType::float8_e4m3 : problem.dtype, tensor.width - padding,
                  kWidthStep);
}

}  // namespace pagewarp::cpu
