// Where each new token goes, and how a strip of it gets there. Host and device.
//
// Whatever the index arrays hold, nothing here leaves a tensor.
#pragma once

#include <cstdint>

#include "rowwise/problem/append_problem.hpp"

namespace pagewarp {

/// A token's place in the batch.
struct NewToken {
  Slot slot;  ///< In the source tensor.
  int entry;  ///< -1 for padding: it lies between no two offsets, or its sequence's length is < 0.
  int index;  ///< Among its sequence's new tokens.
};

PAGEWARP_HOST_DEVICE NewToken find_token(const AppendProblem& problem, const Transfer& transfer,
                                         int number) {
  const Slot slot = transfer.grid.slot(number);
  const NewToken padding{.slot = slot, .entry = -1, .index = 0};
  NewToken token{.slot = slot, .entry = slot.page, .index = slot.token};
  if (transfer.extents.packing == Packing::packed) {
    if (problem.batch == 0) return padding;
    token.entry = transfer.extents.entry_at(number, problem.batch);
    const Extent extent = transfer.extents[token.entry];
    token.index = number - extent.offset;
    if (!Range{0, extent.length}.contains(token.index)) return padding;
  }
  return problem.lengths != nullptr && problem.lengths[token.entry] < 0 ? padding : token;
}

PAGEWARP_HOST_DEVICE int cache_row_of(const AppendProblem& problem, int entry) {
  return problem.cache_batch_idx != nullptr ? problem.cache_batch_idx[entry] : entry;
}

inline constexpr int kNoPage = -1;

/// The slot of a token that is not padding. Its page may lie outside the cache.
PAGEWARP_HOST_DEVICE Slot cache_slot_of(const AppendProblem& problem, const NewToken& token) {
  if (problem.lengths == nullptr) {
    const PagedTensor& cache = problem.keys.target;
    const int64_t slot = problem.slots[token.slot];
    if (slot < 0 || slot >= cache.tokens()) return {kNoPage, 0};
    return {static_cast<int>(slot / cache.page_size), static_cast<int>(slot % cache.page_size)};
  }
  const int row = cache_row_of(problem, token.entry);
  const int length = problem.lengths[token.entry];
  if (!Range{0, problem.cache_rows}.contains(row) || token.index >= problem.capacity - length) {
    return {kNoPage, 0};
  }
  return problem.page_table.locate(row, length + token.index);
}

/// The rotary position of a token that is not padding. It may lie outside the tables.
PAGEWARP_HOST_DEVICE int64_t position_of(const AppendProblem& problem, Operand operand,
                                         const NewToken& token) {
  if (problem.first_positions == nullptr) return problem.positions[token.slot];
  const bool advances = operand != Operand::queries || problem.queries_advance;
  return int64_t{problem.first_positions[token.entry]} + (advances ? token.index : 0);
}

struct Placement {
  Slot from;
  Slot to;       ///< On `kNoPage` if the token is skipped.
  int position;  ///< -1 if the token is not rotated.
  int entry;
};

/// A key without a slot or a position is skipped, and so is its value. A query is always written,
/// so that its copy holds nothing stale.
PAGEWARP_HOST_DEVICE Placement placement_of(const AppendProblem& problem, Operand operand,
                                            int number) {
  const Transfer& transfer = problem.transfer(operand);
  const NewToken token = find_token(problem, transfer, number);
  const bool is_query = operand == Operand::queries;
  const Placement unplaced{token.slot, is_query ? token.slot : Slot{kNoPage, 0}, -1, token.entry};
  if (token.entry < 0) return unplaced;

  Placement placement{token.slot, is_query ? token.slot : cache_slot_of(problem, token), -1,
                      token.entry};
  if (!transfer.target.holds(placement.to.page)) return unplaced;
  if (problem.rotary.pairs > 0) {
    const int64_t position = position_of(problem, operand, token);
    if (!problem.rotary.holds(position)) return unplaced;
    if (operand != Operand::values) placement.position = static_cast<int>(position);
  }
  return placement;
}

template <class Memory>
PAGEWARP_HOST_DEVICE void move_strip(const AppendProblem& problem, const Transfer& transfer,
                                     const Placement& placement, int strip) {
  if (placement.to.page == kNoPage) return;
  const DType dtype = transfer.dtype;
  const int head = transfer.grid.head(strip);
  const int column = transfer.grid.column(strip);
  const char* row = transfer.source.row(placement.from, head);
  const char* source = row + column_offset(column, dtype);
  char* target = transfer.target.row(placement.to, head) +
                 column_offset(column, transfer.quantises ? DType::float8_e4m3 : dtype);
  const bool rotates = placement.position >= 0 && column < 2 * problem.rotary.pairs;
  const bool is_odd = transfer.target.width != transfer.source.width;
  if (!rotates && !transfer.quantises && !is_odd) {
    Memory::copy(target, source, dtype);
    return;
  }

  Strip x = rotates ? problem.rotary.rotate<Memory>(row, dtype, column, placement.position)
                    : Memory::template read<kStripColumns>(source, dtype);
  if (is_odd) {
    Memory::write_first(target, dtype, x, lesser(kStripColumns, transfer.target.width - column));
    return;
  }
  if (!transfer.quantises) {
    Memory::write(target, dtype, x);
    return;
  }
  if (transfer.descale.data != nullptr) {
    // A product with the reciprocal would round twice, and move values that lie on a tie.
    const float descale = *transfer.descale.at(placement.entry, head);
    for (float& element : x.at) element /= descale;
  }
  Memory::write_fp8(target, x);
}

/// A negative length stays as it is, so that a row which pads a graph stays empty.
PAGEWARP_HOST_DEVICE int length_after_append(const AppendProblem& problem, int entry) {
  const int length = problem.lengths[entry];
  if (length < 0) return length;
  return length + lesser(problem.keys.extents[entry].length, INT32_MAX - length);
}

/// How much of a token one step moves. A CPU thread looks a token up once for all its strips. A GPU
/// thread takes one strip, so that even a decode step has all its loads in flight at once.
enum class Grain { strip, token };

template <Grain kGrain>
PAGEWARP_HOST_DEVICE int64_t step_count(const Transfer& transfer) {
  return kGrain == Grain::strip ? transfer.grid.strips() : transfer.grid.tokens();
}

/// The steps are independent: those of the keys, the values, the queries, and the new lengths.
template <Grain kGrain>
PAGEWARP_HOST_DEVICE int64_t step_count(const AppendProblem& problem) {
  return step_count<kGrain>(problem.keys) + step_count<kGrain>(problem.values) +
         step_count<kGrain>(problem.queries) + (problem.new_lengths != nullptr ? problem.batch : 0);
}

template <class Memory, Grain kGrain>
PAGEWARP_HOST_DEVICE void run_step(const AppendProblem& problem, int64_t step) {
  for (int i = 0; i <= static_cast<int>(Operand::queries); ++i) {
    const auto operand = static_cast<Operand>(i);
    const Transfer& transfer = problem.transfer(operand);
    if (step >= step_count<kGrain>(transfer)) {
      step -= step_count<kGrain>(transfer);
      continue;
    }
    const int strips = transfer.grid.token_strips();
    const int token_steps = kGrain == Grain::strip ? strips : 1;
    const Placement placement =
        placement_of(problem, operand, static_cast<int>(step / token_steps));
    for (auto strip = static_cast<int>(step % token_steps); strip < strips; strip += token_steps) {
      move_strip<Memory>(problem, transfer, placement, strip);
    }
    return;
  }
  problem.new_lengths[step] = length_after_append(problem, static_cast<int>(step));
}

}  // namespace pagewarp
