// The general kernel's main loop. A consumer warpgroup takes 64 query rows through a stream of key
// and value tiles.
//
// The softmax must not leave the tensor cores idle. So each step issues two products, the scores of
// block n and the output of block n - 1, and then takes exponentials while the other consumers
// multiply. That is FlashAttention-3's ping-pong:
//
//   tensor cores   | S0(n)  O0(n-1) | S1(n)  O1(n-1) | S0(n+1)  O0(n) |
//   consumer 0     |                | weights(n)     |                |
//   consumer 1     | weights(n-1)   |                | weights(n)     |
//
// The stream does not drain between items: an item's first scores share a step with the last
// output product of the item before.
#pragma once

#include <type_traits>

#include "attention/sm90/common/earlier_segments.cuh"
#include "attention/sm90/common/output.cuh"
#include "attention/sm90/common/scores.cuh"
#include "attention/sm90/common/softmax.cuh"
#include "attention/sm90/general/config.cuh"
#include "attention/sm90/general/fitted_queries.cuh"
#include "attention/sm90/general/flex_block.cuh"
#include "attention/sm90/general/loop_edits.cuh"
#include "attention/sm90/general/scales.cuh"
#include "attention/sm90/general/tile_source.cuh"
#include "attention/sm90/producer/work_queue.cuh"
#include "pagewarp/device/mma.cuh"
#include "runtime/sm90/ping_pong.cuh"

namespace pagewarp::gpu::fwd::general {

template <class Config>
class Consumer {
  static constexpr Shape kShape = Config::kShape;
  static constexpr bool kQueryInRegisters = Config::kQueryInRegisters;
  /// With 16-bit queries beside a widener, `take_plain_blocks` would spill.
  static constexpr bool kHasPlainLoop = !Config::kWidensKeys;
  /// Short items are bound by the fetching of code, and would lose 4% to jumping over the code that
  /// folds. So they have a copy of the loop without it, unless their blocks take long anyway.
  static constexpr bool kAlwaysFolds =
      Config::kFlex || Config::kWidensKeys || kShape.value_dim > 128;
  static constexpr bool kCanDrop = kShape.has_dropout();
  using Flex = MemberIf<Config::kFlex, FlexBlock<kShape.block_keys>>;
  using Earlier = EarlierSegments<kShape.value_dim>;
  /// With FP8 queries the softmax is the limit, and ping-pong would only hold it up.
  using MaybePingPong = std::conditional_t<std::is_same_v<typename Config::Query, Fp8>, NoPingPong,
                                           PingPong<kShape.consumers>>;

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
        ping_pong_(index),
        scales_(scales),
        softmax_(scales.logits()) {}

  PAGEWARP_DEVICE void run() {
    ping_pong_.open();
    for (int current = items_.wait(); item(current).is_work();) {
      if (!has_rows(item(current))) {
        current = stand_by(current);
      } else if constexpr (kAlwaysFolds) {
        current = attend</*kFolds=*/true>(current);
      } else if (folds(item(current))) [[unlikely]] {
        current = attend</*kFolds=*/true>(current);
      } else {
        current = attend</*kFolds=*/false>(current);
      }
    }
    ping_pong_.close();
    row_stage().drain();
  }

 private:
  /// A segment whose output lacks only the product of its last block. Most are a whole item.
  struct Finishing {
    int item;  ///< Its stage in the queue, or -1 for none.
    bool opens_item;
    bool closes_item;
    PerRow<RowTotal> totals;
    float descale;
  };

  /// Works through items for as long as one can run into the next. Takes the queue's stage
  /// of the first, and returns that of the one after the last.
  ///
  /// Each kind of step stands here once, to keep the code short.
  template <bool kFolds>
  PAGEWARP_DEVICE int attend(int current) {
    Earlier earlier;
    Finishing finishing{.item = -1};
    forget_block();
    begin<kFolds>(item(current));
#pragma unroll 1
    for (;;) {
      const bool drains = block_ == blocks_.end;
      if (drains) {
        drain();
        forget_block();
      } else {
        Trial trial;
        Flex flex;
        if (kHasPlainLoop && plain_blocks_.contains(block_)) {
          if constexpr (Config::kFlex) {
            trial = take_flex_blocks(item(current), flex);
          } else {
            trial = take_plain_blocks(plain_blocks_.end - 1, NoEdits{});
          }
          finishing = {.item = -1};  // As it is already. This frees its registers for that loop.
        } else {
          trial = take_block(item(current), block_ != blocks_.begin || finishing.item >= 0, flex);
        }
        softmax_.settle(trial, scores_, weights_).apply(output_);
        if constexpr (Config::kFlex) {
          if (drops()) flex.drop(weights_);
          flex.clear_dead_values(values_);
        }
      }

      if (finishing.item >= 0) {
        finish<kFolds>(finishing, earlier);
        if (drains) return current;
        finishing.item = -1;
      }

      if (++block_ < blocks_.end) continue;
      finishing = {current, blocks_.begin == item(current).blocks.begin, block_ > last_block_,
                   softmax_.totals(), scales_.of_output()};
      if (!kFolds || finishing.closes_item) {
        current = items_.wait();
        if (has_rows(item(current)) & (kFolds || !folds(item(current))))
          begin<kFolds>(item(current));
      } else {
        begin_segment(item(current), segment_from_here());
      }
    }
  }

  /// Steps through later blocks that need no mask or softcap, until one fails its trial. A long
  /// item spends nearly all its time here, and each jump or wait between two products would cost 1%
  /// of its speed. So whatever is rare ends the loop, and the next keys are waited for under a
  /// product.
  template <class Edits>
  PAGEWARP_DEVICE Trial take_plain_blocks(int last, Edits edits) {
#pragma unroll 1
    for (int key_stage = keys_.wait();; ++block_) {
      Trial trial;
      edits.before_products(block_);
      step(
          key_stage, /*has_weights=*/true,
          [&] {
            edits.on_scores(scores_, block_);
            if (block_ != last) key_stage = keys_.wait();
          },
          [&] { trial = softmax_.try_block(scores_, weights_); });
      accumulate_ = Accumulate::yes;
      if (trial.failed | (block_ == last)) {
        if (block_ != last) keys_.put_back();
        return trial;
      }
      softmax_.accept(trial);
      edits.on_weights(weights_, values_);
    }
  }

  /// That loop has a copy for the partial blocks of a custom mask, and one for dropout.
  PAGEWARP_DEVICE Trial take_flex_blocks(const QueuedItem& item, auto& flex) {
    const Problem& problem = params_.problem;
    const FlexLoop<kShape.block_keys> loop{flex, problem, item, blocks_of_items(params_, shared_)};
    const int last = plain_blocks_.end - 1;
    if (drops()) return take_plain_blocks(last, DropoutEdits(loop, first_row()));
    if (block_ < item.unmasked_blocks.begin) {
      return take_plain_blocks(lesser(item.unmasked_blocks.begin - 1, last),
                               MaskEdits(loop, first_row()));
    }
    return take_plain_blocks(last, NoEdits{});
  }

  /// A step for any block.
  PAGEWARP_DEVICE Trial take_block(const QueuedItem& item, bool has_weights, auto& flex) {
    const bool opens = block_ == blocks_.begin;
    Trial trial;
    step(
        keys_.wait(), has_weights,
        [&] {
          finish_scores(item, flex);
          if (opens) softmax_.start(scores_);
        },
        [&] { trial = softmax_.try_block(scores_, weights_); });
    accumulate_ = opens ? Accumulate::no : Accumulate::yes;
    return trial;
  }

  /// Adds the block before to the output, and makes the weights of this one. `meanwhile` runs when
  /// the scores are there, under the output's product.
  ///
  /// With no block before, that product is of zeros and of whatever a stage holds. Its result is
  /// dropped: a product under a branch would make ptxas wait for each one.
  template <class Meanwhile, class Weigh>
  PAGEWARP_DEVICE void step(int key_stage, bool has_weights, Meanwhile meanwhile, Weigh weigh) {
    ping_pong_.take_turn();
    auto scores_done = multiply_keys(key_stage);
    const int value_stage = has_weights ? values_.wait() : 0;
    auto output_done = multiply_values(value_stage);
    ping_pong_.pass_turn();

    scores_done.wait(ExceptNewest<kShape.value_dim / Config::kProductColumns>{});
    release_keys(key_stage);
    // The new weights take the registers of the old, so they wait for the output.
    meanwhile();
    output_done.wait();
    if (has_weights) values_.release(value_stage);
    weigh();
  }

  /// Starts the stream anew. It also tells the compiler that these registers were free.
  PAGEWARP_DEVICE void forget_block() {
    weights_ = {};
    query_ = {};
    softmax_.clear();
  }

  /// An item's last product, with no scores beside it.
  PAGEWARP_DEVICE void drain() {
    if constexpr (Config::kFlex) sync_consumer(index_);  // For dead values, as a turn does.
    const int value_stage = values_.wait();
    multiply_values(value_stage).wait();
    values_.release(value_stage);
  }

  /// Once a segment's last product is done.
  template <bool kFolds>
  PAGEWARP_DEVICE void finish(Finishing& finishing, Earlier& earlier) {
    const Problem& problem = params_.problem;
    const WorkItem& finished = item(finishing.item);
    const float scale = finishing.descale * (kCanDrop ? problem.dropout.scale() : 1);
    Rescale{Config::kFp8Cache || drops(), {scale, scale}}.apply(output_);
    if constexpr (kFolds) {
      earlier.template join<0>(problem, params_.states, finished, first_row(),
                               {finishing.opens_item, finishing.closes_item}, output_,
                               finishing.totals);
      if (!finishing.closes_item) return;
    }
    write_output<typename Config::Out>(problem, params_.states, finished, first_row(), output_,
                                       finishing.totals, row_stage());
    items_.release(finishing.item);
  }

  /// Lets an item's tiles and ping-pong turns go by, which leaves the tensor cores to the others.
  PAGEWARP_DEVICE int stand_by(int current) {
#pragma unroll 1
    for (int blocks = item(current).blocks.size(); blocks > 0; --blocks) {
      keys_.release(keys_.wait());
      ping_pong_.take_turn();
      ping_pong_.pass_turn();
      values_.release(values_.wait());
    }
    items_.release(current);
    return items_.wait();
  }

  PAGEWARP_DEVICE auto row_stage() const {
    if constexpr (Config::kStagesRows) {
      return RowStage(params_, shared_.out);
    } else {
      return NoRowStage{};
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

  PAGEWARP_DEVICE auto multiply_values(int stage) {
    constexpr int kColumns = Config::kProductColumns;
    PAGEWARP_UNROLL
    for (int first = 0; first < kShape.value_dim; first += kColumns) {
      const auto values = transposed(transposed(values_[stage]).template rows<kColumns>(first));
      static_cast<void>(
          mma_async(output_.template columns<kColumns>(first), weights_, values, accumulate_));
    }
    return PendingMma(output_);
  }

  /// Hands back the tiles that the scores were made from.
  PAGEWARP_DEVICE void release_keys(int key_stage) {
    keys_.release(key_stage);
    if (!kQueryInRegisters && block_ == last_block_) queries_.release(0);
  }

  /// Applies the softcap and the masks.
  PAGEWARP_DEVICE void finish_scores(const QueuedItem& item, auto& flex) {
    const LogitMap& logits = scales_.logits();
    if (logits.shape != LogitMap::Shape::none) [[unlikely]] {
      shape_scores(scores_, logits, scales_.query_divisors());
    }
    const bool is_masked = !unmasked_of(item).contains(block_);
    if constexpr (Config::kFlex) {
      const int block = blocks_of_items(params_, shared_).block_at(item, block_);
      flex.edit(scores_, params_.problem, logits, item, first_row(), block, is_masked);
      if (drops()) flex.draw(params_.problem, item, first_row(), block);
    } else if (is_masked) {
      mask_block(scores_, params_.problem, item, first_row(), block_);
    }
  }

  template <bool kFolds>
  PAGEWARP_DEVICE void begin(const QueuedItem& item) {
    block_ = item.blocks.begin;
    last_block_ = item.blocks.end - 1;
    if constexpr (!Config::kFlex) unmasked_blocks_ = item.unmasked_blocks;
    queries_.wait();
    scales_.begin(shared_, index_);
    const bool fits = Config::kFitsQueries && params_.problem.dtype == DType::bfloat16;
    if constexpr (Config::kFitsQueries) {
      if (fits) scales_.undo(fit_queries(shared_.queries[index_]));
    }
    begin_segment(item, kFolds ? segment_from_here() : item.blocks);
    if constexpr (kQueryInRegisters) {
      query_.load(shared_.queries[index_]);
      queries_.release(0);
    } else {
      fence_tile_writes();
      if (fits) sync_consumer(index_);
    }
  }

  PAGEWARP_DEVICE Range segment_from_here() const {
    return params_.schedule.segments.front_of({block_, last_block_ + 1});
  }

  PAGEWARP_DEVICE void begin_segment(const QueuedItem& item, Range blocks) {
    blocks_ = blocks;
    // Where stream-K keeps memory busy, keys come late. Waiting early would hold back the weights.
    const bool keys_are_prompt =
        item.source == Source::tile_queue &&
        !params_.schedule.is_mostly_stream_k(shared_.queue.range.stream_k_clusters);
    const Problem& problem = params_.problem;
    const bool plain = keys_are_prompt && !(Config::kFlex && problem.alibi) &&
                       scales_.logits().shape == LogitMap::Shape::none;
    // Without dropout, the loop also takes a custom mask's partial blocks, which come first.
    const bool edits = Config::kFlex && problem.custom && !drops();
    const int first = edits ? 0 : unmasked_of(item).begin;
    plain_blocks_ = {greater(first, blocks_.begin + 1),
                     plain ? lesser(unmasked_of(item).end, blocks_.end) : 0};
  }

  PAGEWARP_DEVICE const QueuedItem& item(int stage) const { return shared_.queue.items[stage]; }
  PAGEWARP_DEVICE bool has_rows(const QueuedItem& item) const {
    return item.has_rows_for(params_.problem, index_);
  }
  /// Whether an item has several segments, or goes on from earlier keys.
  PAGEWARP_DEVICE bool folds(const WorkItem& item) const {
    return !params_.schedule.segments.are_in_one(item.blocks) | (item.prior_state != kNoState);
  }
  PAGEWARP_DEVICE bool drops() const { return kCanDrop && params_.problem.dropout; }
  /// A kernel for flex has no registers for the copy.
  PAGEWARP_DEVICE Range unmasked_of(const WorkItem& item) const {
    return Config::kFlex ? item.unmasked_blocks : unmasked_blocks_;
  }
  PAGEWARP_DEVICE int first_row() const { return index_ * kFragmentRows; }

  const Params& params_;
  SharedMemory<Config>& shared_;
  const int index_;

  PipelineReader<WorkQueue::kStages> items_;
  PipelineReader<1> queries_;
  KeySource<Config> keys_;
  ValueSource<Config> values_;
  MaybePingPong ping_pong_;

  // Copies from the item being scored, so that the loop does not wait on shared memory for them.
  Range blocks_;  ///< Those in the current segment.
  int last_block_;
  Range unmasked_blocks_;
  Range plain_blocks_;
  int block_;                               ///< The one to score.
  Accumulate accumulate_ = Accumulate::no;  ///< For the product of the block before it.

  /// Unused if the queries stay in shared memory.
  RegisterTile<typename Config::Query, kShape.head_dim> query_;
  Accumulator<kShape.block_keys> scores_;
  RegisterTile<typename Config::Weight, kShape.block_keys> weights_;
  Accumulator<kShape.value_dim> output_{};  ///< Left undefined, ptxas 12.8 serialises its products.
  /// Not a member: one that `softmax_` pointed to would pin this object to memory.
  Scales<Config>& scales_;
  Softmax<Config::kSumming> softmax_;
};

}  // namespace pagewarp::gpu::fwd::general
