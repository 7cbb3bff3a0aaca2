// A consumer warpgroup: 64 query rows against a stream of key and value tiles.
//
// Each step issues two products, the scores of block n and the output of block n - 1, and then
// takes exponentials while the other consumers use the tensor cores:
//
//   tensor cores   | S0(n)  O0(n-1) | S1(n)  O1(n-1) | S0(n+1)  O0(n) |
//   consumer 0     |        peaks   | weights(n)     |          peaks |
//   consumer 1     | weights(n-1)   |        peaks   | weights(n)     |
//
// The stream does not drain between items: an item's first scores share a step with the last
// output product of the item before.
#pragma once

#include <type_traits>

#include "attention/forward/params.cuh"
#include "attention/forward/work_queue.cuh"
#include "attention/output.cuh"
#include "attention/scores.cuh"
#include "attention/softmax.cuh"
#include "pagewarp/device/mma.cuh"
#include "runtime/turn.cuh"

namespace pagewarp::gpu::fwd {

template <class Config>
class Consumer {
  using T = typename Config::Element;
  static constexpr Shape kShape = Config::kShape;
  static constexpr bool kQueryInRegisters = kShape.query_home == QueryHome::registers;

 public:
  PAGEWARP_DEVICE Consumer(const Params& params, SharedMemory<Config>& shared, int index)
      : params_(params),
        shared_(shared),
        index_(index),
        items_(shared.queue.pipeline),
        queries_(shared.query_pipelines[index]),
        keys_(shared.key_pipeline),
        values_(shared.value_pipeline),
        turn_(index),
        softmax_(params.logits) {}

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
    const int key_stage = wait_for_tile(keys_);
    turn_.take();
    auto scores_done = multiply_keys(key_stage);
    turn_.pass();
    scores_done.wait();
    finish_scores(item(current), blocks_.begin, key_stage);
    softmax_.start(scores_);
    weights_.round_from(scores_);

    for (;;) {
      Accumulate accumulate = Accumulate::no;
#pragma unroll 1
      for (int block = blocks_.begin + 1; block < blocks_.end; ++block) {
        Rescale rescale;
        step(item(current), block, accumulate, [&] { rescale = softmax_.update(scores_); });
        rescale.apply(output_);
        accumulate = Accumulate::yes;
      }

      PerRow<RowTotal> totals = softmax_.totals();
      const int next = items_.wait();
      // Folding takes registers that the next item's scores would hold.
      const bool folds = item(current).prior_state != kNoState;
      if (folds || !has_rows(item(next))) {
        const int value_stage = wait_for_tile(values_);
        mma(output_, weights_, shared_.values[value_stage], accumulate);
        values_.release_to_cluster(value_stage, params_.schedule.tiling.team);
        if (folds) {
          fold_prior_states(params_.problem, params_.states, item(current), first_row(), output_,
                            totals);
        }
        finish(current, totals);
        return next;
      }
      begin(item(next));
      step(item(next), blocks_.begin, accumulate, [&] { softmax_.start(scores_); });
      finish(current, totals);
      current = next;
    }
  }

  /// Lets an item's tiles and turns go by, which leaves the tensor cores to the others.
  PAGEWARP_DEVICE int stand_by(int current) {
#pragma unroll 1
    for (int blocks = item(current).blocks.size(); blocks > 0; --blocks) {
      keys_.release_to_cluster(keys_.wait(), params_.schedule.tiling.team);
      turn_.take();
      turn_.pass();
      values_.release_to_cluster(values_.wait(), params_.schedule.tiling.team);
    }
    items_.release(current);
    return items_.wait();
  }

  PAGEWARP_DEVICE void finish(int current, const PerRow<RowTotal>& totals) {
    write_output<T>(params_.problem, params_.states, item(current), first_row(), output_, totals);
    items_.release(current);
  }

  /// Adds the block before to the output, and makes the weights of `block`.
  template <class Weigh>
  PAGEWARP_DEVICE void step(const WorkItem& item, int block, Accumulate accumulate, Weigh weigh) {
    const int key_stage = wait_for_tile(keys_);
    turn_.take();
    auto scores_done = multiply_keys(key_stage);
    const int value_stage = wait_for_tile(values_);
    auto output_done = mma_async(output_, weights_, shared_.values[value_stage], accumulate);
    turn_.pass();

    scores_done.wait(ExceptNewest<1>{});
    finish_scores(item, block, key_stage);
    weigh();

    output_done.wait();
    values_.release_to_cluster(value_stage, params_.schedule.tiling.team);
    weights_.round_from(scores_);
  }

  PAGEWARP_DEVICE auto multiply_keys(int stage) {
    const auto keys = transposed(shared_.keys[stage]);
    if constexpr (kQueryInRegisters) {
      return mma_async(scores_, query_, keys, Accumulate::no);
    } else {
      return mma_async(scores_, shared_.queries[index_], keys, Accumulate::no);
    }
  }

  /// Hands back the tiles that the scores were made from, and applies the softcap and the mask.
  PAGEWARP_DEVICE void finish_scores(const WorkItem& item, int block, int key_stage) {
    keys_.release_to_cluster(key_stage, params_.schedule.tiling.team);
    if (!kQueryInRegisters && block == blocks_.end - 1) queries_.release(0);

    if (params_.logits.shape != LogitMap::Shape::none) shape_scores(scores_, params_.logits);
    if (!unmasked_blocks_.contains(block)) {
      const int first_key = block * kShape.block_keys;
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        const Range keys = item.visible(params_.problem, first_row() + fragment_row(r));
        mask_row(scores_, r, {keys.begin - first_key, keys.end - first_key});
      }
    }
  }

  PAGEWARP_DEVICE void begin(const WorkItem& item) {
    blocks_ = item.blocks;
    unmasked_blocks_ = item.unmasked_blocks;
    queries_.wait();
    if constexpr (kQueryInRegisters) {
      query_.load(shared_.queries[index_]);
      queries_.release(0);
    } else {
      fence_tile_writes();
    }
  }

  template <int kStages>
  PAGEWARP_DEVICE int wait_for_tile(PipelineReader<kStages>& reader) {
    const int stage = reader.wait();
    if (params_.path == LoadPath::gather) fence_tile_writes();
    return stage;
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
  PipelineReader<kShape.key_stages> keys_;
  PipelineReader<kShape.value_stages> values_;
  std::conditional_t<kShape.turns == Turns::rotating, RotatingTurn<kShape.consumers>, FreeTurn>
      turn_;

  // Copies from the item being scored, so that the loop does not wait on shared memory for them.
  Range blocks_;
  Range unmasked_blocks_;

  RegisterTile<T, kShape.head_dim> query_;  ///< Unused if the queries stay in shared memory.
  Accumulator<kShape.block_keys> scores_;
  RegisterTile<T, kShape.block_keys> weights_;
  Accumulator<kShape.value_dim> output_;
  Softmax softmax_;
};

}  // namespace pagewarp::gpu::fwd
