// A consumer warpgroup: 64 query rows against a stream of key and value tiles.
//
// Each step issues two products, the scores of block n and the output of block n - 1, and then
// takes exponentials while the other consumers use the tensor cores:
//
//   tensor cores   | S0(n)  O0(n-1) | S1(n)  O1(n-1) | S0(n+1)  O0(n) |
//   consumer 0     |                | weights(n)     |                |
//   consumer 1     | weights(n-1)   |                | weights(n)     |
//
// The stream does not drain between items: an item's first scores share a step with the last
// output product of the item before.
#pragma once

#include <type_traits>

#include "attention/forward/params.cuh"
#include "attention/forward/scales.cuh"
#include "attention/forward/tile_source.cuh"
#include "attention/forward/work_queue.cuh"
#include "attention/output.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
#include "pagewarp/device/mma.cuh"
#include "runtime/turn.cuh"

namespace pagewarp::gpu::fwd {

template <class Config>
class Consumer {
  static constexpr Shape kShape = Config::kShape;
  static constexpr bool kQueryInRegisters = kShape.query_home == QueryHome::registers;
  /// ptxas fits each instruction into the registers that a thread starts with: 128 beside a
  /// widener.
  static constexpr int kOutputProducts = Config::kFp8Cache ? ceil_div(kShape.value_dim, 128) : 1;

 public:
  PAGEWARP_DEVICE Consumer(const Params& params, SharedMemory<Config>& shared,
                           Scales<Config>& scales, int index)
      : params_(params),
        shared_(shared),
        index_(index),
        items_(shared.queue.pipeline),
        queries_(shared.query_pipelines[index]),
        keys_(key_source(params, shared)),
        values_(value_source(params, shared)),
        turn_(index),
        scales_(scales),
        softmax_(scales.logits()) {}

  PAGEWARP_DEVICE void run() {
    turn_.open();
    for (int current = items_.wait(); item(current).is_work();) {
      current = has_rows(item(current)) ? attend(current) : stand_by(current);
    }
    turn_.close();
  }

 private:
  /// Works through items for as long as one can run into the next. Takes the queue's stage
  /// of the first, and returns that of the one after the last.
  PAGEWARP_DEVICE int attend(int current) {
    // The first block has no output product to share its step with.
    begin(item(current));
    const int key_stage = keys_.wait();
    turn_.take();
    auto scores_done = multiply_keys(key_stage);
    turn_.pass();
    scores_done.wait();
    release_keys(blocks_.begin, key_stage);
    finish_scores(item(current), blocks_.begin);
    softmax_.start(scores_, weights_);

    for (;;) {
      Accumulate accumulate = Accumulate::no;
#pragma unroll 1
      for (int block = blocks_.begin + 1; block < blocks_.end; ++block) {
        Rescale rescale;
        step(item(current), block, accumulate,
             [&] { rescale = softmax_.update(scores_, weights_); });
        rescale.apply(output_);
        accumulate = Accumulate::yes;
      }

      PerRow<RowTotal> totals = softmax_.totals();
      const Rescale descale = scales_.of_output();
      const int next = items_.wait();
      // Folding takes registers that the next item's scores would hold.
      const bool folds = item(current).prior_state != kNoState;
      if (folds || !has_rows(item(next))) {
        const int value_stage = values_.wait();
        multiply_values(value_stage, accumulate).wait();
        values_.release(value_stage);
        descale.apply(output_);
        if (folds) [[unlikely]] {
          const auto prior = [&](int r) {
            return prior_total(params_.problem, params_.states, item(current),
                               first_row() + fragment_row(r));
          };
          fold_prior_states(params_.problem, params_.states, item(current), first_row(), prior,
                            output_, totals);
        }
        finish(current, totals);
        return next;
      }
      begin(item(next));
      step(item(next), blocks_.begin, accumulate, [&] { softmax_.start(scores_, weights_); });
      descale.apply(output_);
      finish(current, totals);
      current = next;
    }
  }

  /// Lets an item's tiles and turns go by, which leaves the tensor cores to the others.
  PAGEWARP_DEVICE int stand_by(int current) {
#pragma unroll 1
    for (int blocks = item(current).blocks.size(); blocks > 0; --blocks) {
      keys_.release(keys_.wait());
      turn_.take();
      turn_.pass();
      values_.release(values_.wait());
    }
    items_.release(current);
    return items_.wait();
  }

  PAGEWARP_DEVICE void finish(int current, const PerRow<RowTotal>& totals) {
    write_output<typename Config::Out>(params_.problem, params_.states, item(current), first_row(),
                                       output_, totals);
    items_.release(current);
  }

  /// Adds the block before to the output, and makes the weights of `block`.
  template <class Weigh>
  PAGEWARP_DEVICE void step(const WorkItem& item, int block, Accumulate accumulate, Weigh weigh) {
    const int key_stage = keys_.wait();
    turn_.take();
    auto scores_done = multiply_keys(key_stage);
    const int value_stage = values_.wait();
    auto output_done = multiply_values(value_stage, accumulate);
    turn_.pass();

    scores_done.wait(ExceptNewest<kOutputProducts>{});
    release_keys(block, key_stage);
    // The new weights take the registers of the old, so they wait for the output. Waiting after the
    // masks lets ptxas start the exponentials under that product, which spills with 16-bit
    // queries beside a widener.
    if constexpr (Config::kWidensKeys) {
      output_done.wait();
      values_.release(value_stage);
      finish_scores(item, block);
      weigh();
    } else {
      finish_scores(item, block);
      output_done.wait();
      weigh();
      values_.release(value_stage);
    }
  }

  PAGEWARP_DEVICE auto multiply_keys(int stage) {
    const auto keys = transposed(keys_[stage]);
    if constexpr (kQueryInRegisters) {
      return mma_async(scores_, query_, keys, Accumulate::no);
    } else {
      return mma_async(scores_, shared_.queries[index_], keys, Accumulate::no);
    }
  }

  PAGEWARP_DEVICE auto multiply_values(int stage, Accumulate accumulate) {
    constexpr int kColumns = kShape.value_dim / kOutputProducts;
    PAGEWARP_UNROLL
    for (int first = 0; first < kShape.value_dim; first += kColumns) {
      const auto values = transposed(transposed(values_[stage]).template rows<kColumns>(first));
      static_cast<void>(
          mma_async(output_.template columns<kColumns>(first), weights_, values, accumulate));
    }
    return PendingMma(output_);
  }

  /// Hands back the tiles that the scores were made from.
  PAGEWARP_DEVICE void release_keys(int block, int key_stage) {
    keys_.release(key_stage);
    if (!kQueryInRegisters && block == blocks_.end - 1) queries_.release(0);
  }

  /// Applies the softcap and the masks.
  PAGEWARP_DEVICE void finish_scores(const WorkItem& item, int block) {
    const LogitMap& logits = scales_.logits();
    if (logits.shape != LogitMap::Shape::none) [[unlikely]] {
      shape_scores(scores_, logits);
    }
    if (!unmasked_blocks_.contains(block)) {
      mask_block(scores_, params_.problem, item, first_row(), block);
    }
  }

  PAGEWARP_DEVICE void begin(const WorkItem& item) {
    blocks_ = item.blocks;
    unmasked_blocks_ = item.unmasked_blocks;
    queries_.wait();
    scales_.begin(shared_, index_);
    if constexpr (kQueryInRegisters) {
      query_.load(shared_.queries[index_]);
      queries_.release(0);
    } else {
      fence_tile_writes();
    }
  }

  PAGEWARP_DEVICE const QueuedItem& item(int stage) const { return shared_.queue.items[stage]; }
  PAGEWARP_DEVICE bool has_rows(const QueuedItem& item) const {
    return item.has_rows_for(params_.problem, index_);
  }
  PAGEWARP_DEVICE int first_row() const { return index_ * kFragmentRows; }

  const Params& params_;
  SharedMemory<Config>& shared_;
  const int index_;

  PipelineReader<WorkQueue::kStages> items_;
  PipelineReader<1> queries_;
  KeySource<Config> keys_;
  ValueSource<Config> values_;
  std::conditional_t<kShape.turns == Turns::rotating, RotatingTurn<kShape.consumers>, FreeTurn>
      turn_;

  // Copies from the item being scored, so that the loop does not wait on shared memory for them.
  Range blocks_;
  Range unmasked_blocks_;

  RegisterTile<typename Config::Query, kShape.head_dim>
      query_;  ///< Unused if the queries stay in shared memory.
  Accumulator<kShape.block_keys> scores_;
  RegisterTile<typename Config::Weight, kShape.block_keys> weights_;
  Accumulator<kShape.value_dim> output_;
  Scales<Config>&
      scales_;  ///< Not a member: one that `softmax_` pointed to would pin this object to memory.
  Softmax<Config::kSumming> softmax_;
};

}  // namespace pagewarp::gpu::fwd
