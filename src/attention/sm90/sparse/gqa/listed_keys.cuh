// A token's list of blocks as a source of tiles. The listed blocks count as laid end to end, so
// blocks of any size fill the tiles.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/problem/key_lists.hpp"
#include "attention/sm90/decode/softmax.cuh"
#include "attention/sm90/producer/kv_loader.cuh"

namespace pagewarp::gpu::fwd::sparse::gqa {

inline constexpr int kNoKey = -1;

struct ListedItem : WorkItem {
  KeyList list;
  Range visible_slots;
  Divisor block_size;

  PAGEWARP_DEVICE bool is_work() const { return !blocks.empty(); }

  /// The slot in the sequence of the list's `key`-th key, or `kNoKey` if the token does not see it.
  PAGEWARP_DEVICE int slot_of(int key) const {
    const int index = block_size.quotient(key);
    const int entry = index < list.size ? list.entries[index] : kNoKey;
    const int64_t slot = int64_t{entry - int64_t{index}} * block_size.value() + key;
    return visible_slots.begin <= slot && slot < visible_slots.end ? static_cast<int>(slot)
                                                                   : kNoKey;
  }
};

template <class Config, Operand kOperand, class Tile>
PAGEWARP_DEVICE void load_listed(const Problem& problem, Tile& tile,
                                 Pipeline<Tile::kStages>& pipeline, typename Config::Queue& queue) {
  using View = typename Tile::View;
  const PagedTensor& tensor = kOperand == Operand::keys ? problem.k : problem.v;
  PipelineWriter writer(pipeline);
  queue.for_each([&](const ListedItem& item) {
#pragma unroll 1
    for (int block = item.blocks.begin; block < item.blocks.end; ++block) {
      auto rows = PagedGather<View>::rows_at(tensor.width, [&](int row) -> const char* {
        const int slot = item.slot_of(block * View::kRows + row);
        if (slot == kNoKey) return nullptr;
        const Slot place =
            problem.page_table.locate(item.sequence.cache_row, item.sequence.key_offset + slot);
        return tensor.holds(place.page) ? tensor.row(place, item.kv_head) : nullptr;
      });
#pragma unroll 1
      for (int part = 0; part < Config::kParts; ++part) {
        const auto [stage, full] = writer.acquire();
        PagedGather<View>::load(tile[stage], rows, full);
        rows.width -= View::kColumns;
        PAGEWARP_UNROLL
        for (const char*& row : rows.addresses)
          row += row == nullptr ? 0 : View::Layout::kLineBytes;
      }
    }
  });
}

/// All of a tile's rows are one token's, so they see the same keys.
template <int kSlabs>
PAGEWARP_DEVICE void mask_listed(decode::Slab (&scores)[kSlabs], const ListedItem& item,
                                 int block) {
  decode::for_each_value<kSlabs>([&](int slab, int r, int c) {
    if (item.slot_of((block * kSlabs + slab) * kFragmentRows + fragment_row(r)) == kNoKey) {
      scores[slab](r, c) = -INFINITY;
    }
  });
}

}  // namespace pagewarp::gpu::fwd::sparse::gqa
