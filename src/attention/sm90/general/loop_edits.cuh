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

/// The block, and the item whose blocks it stands for in turn.
template <int kKeys>
struct FlexLoop {
  FlexBlock<kKeys>& flex;
  const Problem& problem;
  const QueuedItem& item;
  ListedBlocks<kKeys> blocks;
};

/// A warp is held up while it issues its products, so a bitmap's trip to L2 goes under those.
template <int kKeys>
class MaskEdits {
 public:
  PAGEWARP_DEVICE MaskEdits(const FlexLoop<kKeys>& loop, int first_row)
      : loop_(loop),
        row_(FlexRow::of_lane(loop.problem, loop.item, first_row).mask(loop.problem, loop.item)) {}

  PAGEWARP_DEVICE void before_products(int place) {
    const auto& [flex, problem, item, blocks] = loop_;
    fetched_ = flex.fetch(problem, item.sequence, row_, blocks.partial_block(item, place));
  }
  PAGEWARP_DEVICE void on_scores(auto& scores, int /*place*/) {
    loop_.flex.hide(scores, loop_.problem, loop_.item.sequence, row_, fetched_);
  }
  PAGEWARP_DEVICE void on_weights(auto& /*weights*/, auto& values) {
    loop_.flex.clear_dead_values(values);
  }

 private:
  const FlexLoop<kKeys> loop_;
  const MaskRow row_;
  typename FlexBlock<kKeys>::Fetched fetched_;
};

template <int kKeys>
class DropoutEdits : public NoEdits {
 public:
  PAGEWARP_DEVICE DropoutEdits(const FlexLoop<kKeys>& loop, int first_row)
      : loop_(loop),
        row_(FlexRow::of_lane(loop.problem, loop.item, first_row)),
        seed_(loop.problem.dropout.seed()) {}

  PAGEWARP_DEVICE void on_scores(auto& /*scores*/, int place) {
    const auto& [flex, problem, item, blocks] = loop_;
    flex.draw(problem, seed_, item.sequence, row_, blocks.block_at(item, place));
  }
  PAGEWARP_DEVICE void on_weights(auto& weights, auto& /*values*/) { loop_.flex.drop(weights); }

 private:
  const FlexLoop<kKeys> loop_;
  const FlexRow row_;
  const uint64_t seed_;
};

}  // namespace pagewarp::gpu::fwd::general
