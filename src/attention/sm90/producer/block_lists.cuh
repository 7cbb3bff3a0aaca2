// Where the blocks of a work item lie among its sequence's keys.
//
// Under a custom mask the tile scheduler lists the blocks that an item touches, and the item then
// counts places in that list. The partial blocks come first and the full ones after them, so the
// consumers' loops need not know: the item's unmasked blocks are still one range.
//
//   blocks   | full |      |      | part | full | full | part |      |
//   list       3 6 | 0 4 5
#pragma once

#include "attention/sm90/common/params.cuh"
#include "attention/sm90/flex/survey.cuh"
#include "attention/sm90/producer/work_queue.cuh"

namespace pagewarp::gpu::fwd {

/// For a kernel without custom masks.
struct BlockRanges {
  static constexpr bool kIsListed = false;

  PAGEWARP_DEVICE static void narrow(QueuedItem& /*item*/) {}
};

template <int kBlockKeys>
class ListedBlocks {
 public:
  static constexpr bool kIsListed = true;

  PAGEWARP_DEVICE ListedBlocks(const Params& params, const WorkQueue& queue)
      : params_(params), queue_(queue) {}

  /// The scheduler's whole warp calls it, before it publishes an item. Such a call has no clusters.
  PAGEWARP_DEVICE void narrow(QueuedItem& item) const {
    __syncwarp();
    if (!params_.problem.custom || !item.is_work()) return;
    // Without a list every block is masked.
    const Range full = has_lists() ? list_blocks(item) : Range{0, 0};
    __syncwarp();
    item.unmasked_blocks = full;
    if (has_lists()) item.blocks = {0, full.end};
  }

  /// The block that an item calls `place`.
  PAGEWARP_DEVICE int block_at(const QueuedItem& item, int place) const {
    if (!has_lists()) return place;
    const int partial = item.unmasked_blocks.begin;
    return list_of(item)[place < partial ? place : capacity() - 1 - (place - partial)];
  }

  /// The same for a place before the item's unmasked blocks, in a call with lists.
  PAGEWARP_DEVICE int partial_block(const QueuedItem& item, int place) const {
    return list_of(item)[place];
  }

 private:
  PAGEWARP_DEVICE int capacity() const { return params_.plan.list_capacity; }
  PAGEWARP_DEVICE bool has_lists() const { return capacity() > 0; }

  PAGEWARP_DEVICE int* list_of(const QueuedItem& item) const {
    const auto stage = static_cast<int>(&item - queue_.items);
    return params_.plan.lists + (blockIdx.x * WorkQueue::kStages + stage) * capacity();
  }

  PAGEWARP_DEVICE flex::TileRows rows_of(const WorkItem& item) const {
    const Problem& problem = params_.problem;
    const int end = problem.group.quotient_up(item.first_row + params_.schedule.tiling.rows);
    const int first_head = item.kv_head * problem.group.value();
    return {
        {problem.group.quotient(item.first_row), lesser(end, item.sequence.queries.length)},
        {first_head, first_head + (problem.custom.differs_by_head() ? problem.group.value() : 1)}};
  }

  /// Partial blocks fill the list from its front, and full ones from its back. Returns the places
  /// of the full ones. An item that sees no key keeps its first block.
  PAGEWARP_DEVICE Range list_blocks(const QueuedItem& item) const {
    int partial = 0;
    int full = 0;
#pragma unroll 1
    for (int first = item.blocks.begin; first < item.blocks.end;) {
      const flex::BlockWindow window = flex::survey_blocks<kBlockKeys>(
          params_.problem, item.sequence, rows_of(item), first * kBlockKeys);
      ptx::forget_memory();
      const uint32_t touched = window.touched & bits_of({0, item.blocks.end - first});
      const uint32_t partials = touched & ~window.full;
      const uint32_t fulls = touched & window.full;
      const uint32_t before = bits_of({0, lane_index()});
      if ((touched >> lane_index() & 1) != 0) {
        list_of(
            item)[(fulls >> lane_index() & 1) != 0 ? capacity() - 1 - full - __popc(fulls & before)
                                                   : partial + __popc(partials & before)] =
            first + lane_index();
      }
      partial += __popc(partials);
      full += __popc(fulls);
      first = static_cast<unsigned>(window.next_key) / kBlockKeys;
    }
    if (partial + full == 0) list_of(item)[partial++] = item.blocks.begin;
    return {partial, partial + full};
  }

  const Params& params_;
  const WorkQueue& queue_;
};

}  // namespace pagewarp::gpu::fwd
