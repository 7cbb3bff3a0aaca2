#include "attention/cpu/flex_row.hpp"

#include <bit>
#include <cstdlib>

namespace pagewarp::cpu {
namespace {

/// Calls `visit(key)` for each of `keys` whose bit is clear. `word(first)` gives 32 of the bits.
void for_each_clear(Range keys, const auto& word, const auto& visit) {
  for (int first = keys.begin / kWordBits * kWordBits; first < keys.end; first += kWordBits) {
    uint32_t clear = ~word(first) & bits_of({keys.begin - first, keys.end - first});
    for (; clear != 0; clear &= clear - 1) visit(first + std::countr_zero(clear));
  }
}

}  // namespace

uint32_t FlexRow::shown(int first) const {
  return problem_.custom ? sequence_.mask_row(problem_, query_, head_).visible(first) : ~0U;
}

void FlexRow::hide(RowSlice slice, float filler) const {
  for_each_clear(
      slice.keys, [&](int first) { return shown(first); },
      [&](int key) { slice.at(key) = filler; });
}

void FlexRow::add_bias(RowSlice logits) const {
  if (!problem_.alibi) return;
  // In double the product is exact, whether or not the compiler fuses it with the difference.
  const double slope = problem_.alibi.slope(sequence_.entry, head_);
  const int position = sequence_.position_of(query_);
  for (int key = logits.keys.begin; key < logits.keys.end; ++key) {
    logits.at(key) = static_cast<float>(logits.at(key) - slope * std::abs(position - key));
  }
}

void FlexRow::drop(RowSlice slice) const {
  const Dropout& dropout = problem_.dropout;
  if (!dropout) return;
  const auto patch = [&](int first) {
    return Patch{
        .entry = sequence_.entry, .head = head_, .query = query_, .index = first / kPatchKeys};
  };
  for (int key = slice.keys.begin; key < slice.keys.end; ++key) slice.at(key) *= dropout.scale();
  for_each_clear(
      slice.keys,
      [&](int first) {
        return dropout.kept(dropout.seed(), patch(first), patch(first + kPatchKeys));
      },
      [&](int key) { slice.at(key) = 0; });
}

bool hides_tile(const Problem& problem, const Sequence& sequence, int kv_head, Range rows,
                Range keys) {
  if (!problem.custom) return false;
  for (int row = rows.begin; row < rows.end; ++row) {
    const auto flex = FlexRow::packed(problem, sequence, kv_head, row);
    for (int first = keys.begin; first < keys.end; first += kWordBits) {
      if ((flex.shown(first) & bits_of({0, keys.end - first})) != 0) return false;
    }
  }
  return true;
}

}  // namespace pagewarp::cpu
