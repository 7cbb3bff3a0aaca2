// What the consumer's tight loop does to each block beside the softmax. A row is located once for
// the whole loop. Whoever ends the loop finishes its last block, from the same `FlexBlock`.
#pragma once

#include <cstdint>

#include "attention/sm90/general/flex_block.cuh"
#include "attention/sm90/producer/block_lists.cuh"

namespace pagewarp::gpu::fwd::general {

struct NoEdits {
  PAGEWARP_DEVICE void before_products(int /*place*/) {}
  PAGEWARP_DEVICE void on_scores(auto& /*scores*/, int /*place*/) {}
  PAGEWARP_DEVICE void on_weights(auto& /*weights*/, auto& /*values*/) {}
};

/// A warp is held up while it issues its products, so a bitmap's trip to L2 goes under those.
template <int kKeys>
class MaskEdits {
 public:
  PAGEWARP_DEVICE MaskEdits(FlexBlock<kKeys>& flex, const Problem& problem, const QueuedItem& item,
                            int first_row, ListedBlocks<kKeys> blocks)
      : flex_(flex),
        problem_(problem),
        item_(item),
        blocks_(blocks),
        row_(FlexRow::of_lane(problem, item, first_row).mask(problem, item)) {}

  PAGEWARP_DEVICE void before_products(int place) {
    fetched_ = flex_.fetch(problem_, item_.sequence, row_, blocks_.partial_block(item_, place));
  }
  PAGEWARP_DEVICE void on_scores(auto& scores, int /*place*/) {
    flex_.hide(scores, problem_, item_.sequence, row_, fetched_);
  }
  PAGEWARP_DEVICE void on_weights(auto& /*weights*/, auto& values) {
    flex_.clear_dead_values(values);
  }

 private:
  FlexBlock<kKeys>& flex_;
  const Problem& problem_;
  const QueuedItem& item_;
  const ListedBlocks<kKeys> blocks_;
  const MaskRow row_;
  typename FlexBlock<kKeys>::Fetched fetched_;
};

template <int kKeys>
class DropoutEdits : public NoEdits {
 public:
  PAGEWARP_DEVICE DropoutEdits(FlexBlock<kKeys>& flex, const Problem& problem,
                               const QueuedItem& item, int first_row, ListedBlocks<kKeys> blocks)
      : flex_(flex),
        problem_(problem),
        item_(item),
        blocks_(blocks),
        row_(FlexRow::of_lane(problem, item, first_row)),
        seed_(problem.dropout.seed()) {}

  PAGEWARP_DEVICE void on_scores(auto& /*scores*/, int place) {
    flex_.draw(problem_, seed_, item_.sequence, row_, blocks_.block_at(item_, place));
  }
  PAGEWARP_DEVICE void on_weights(auto& weights, auto& /*values*/) { flex_.drop(weights); }

 private:
  FlexBlock<kKeys>& flex_;
  const Problem& problem_;
  const QueuedItem& item_;
  const ListedBlocks<kKeys> blocks_;
  const FlexRow row_;
  const uint64_t seed_;
};

}  // namespace pagewarp::gpu::fwd::general
