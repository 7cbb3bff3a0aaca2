// The main loop for MLA (DeepSeek's multi-head latent attention) and for other wide heads. The sums
// of up to 512 columns of values do not fit one warpgroup's registers, so two consumers work on the
// same 64 rows. The scorer makes the weights and keeps the left half of the output, and the
// follower gets the weights from it and keeps the right half:
//
//   tensor cores   |      S(n)      |            | left(n) | right(n) |     S(n+1)     |
//   scorer         |                | weights(n) |
//
// A block's values come as two tiles, a half each. In MLA the scores read both too, so the cache's
// rows are loaded once and serve as keys and as values.
#pragma once

#include <cstring>

#include "attention/sm90/common/earlier_segments.cuh"
#include "attention/sm90/common/output.cuh"
#include "attention/sm90/common/scores.cuh"
#include "attention/sm90/common/softmax.cuh"
#include "attention/sm90/general/config.cuh"
#include "attention/sm90/general/flex_block.cuh"
#include "attention/sm90/general/tile_source.cuh"
#include "pagewarp/device/mma.cuh"

namespace pagewarp::gpu::fwd::general {

/// Left halves are the even stages of the values, and right halves the odd ones.
template <class Config, int kKeyStages, int kValueStages>
PAGEWARP_DEVICE void init_wide_pipelines(Pipeline<kKeyStages>& keys, Pipeline<kValueStages>& values,
                                         int fill_arrivals, int cluster_size) {
  keys.init(fill_arrivals, cluster_size * kWarpgroupWarps);
  PAGEWARP_UNROLL
  for (int stage = 0; stage < kValueStages; ++stage) {
    const bool both_read = stage % 2 == 1 && Config::kLatent;
    values.full[stage].init(fill_arrivals);
    values.empty[stage].init(cluster_size * (both_read ? Config::kConsumerWarps : kWarpgroupWarps));
  }
}

template <class Config>
using Weights = RegisterTile<typename Config::Weight, Config::kShape.block_keys>;

/// Calls `work(blocks)` for each of an item's segments.
template <class Work>
PAGEWARP_DEVICE void for_each_segment(const Params& params, Range blocks, Work work) {
#pragma unroll 1
  do {
    const Range segment = params.schedule.segments.front_of(blocks);
    work(segment);
    blocks.begin = segment.end;
  } while (!blocks.empty());
}

/// Of a consumer's half of a block.
template <class Config>
PAGEWARP_DEVICE void clear_dead_values(const Params& params, const SharedMemory<Config>& shared,
                                       const QueuedItem& item, int place, auto half, int consumer) {
  if constexpr (Config::kFlex) {
    if (!params.problem.custom) return;
    const int first_key = blocks_of_items(params, shared).block_at(item, place) * half.kRows;
    flex::clear_rows(half, flex::dead_rows(params.problem, item.sequence, first_key, half.kRows));
    sync_consumer(consumer);
  }
}

template <class Config>
using EarlierHalf = EarlierSegments<Config::kValueColumns>;

/// One warpgroup's half of a segment's output.
template <class Config, int kHalf>
struct OutputHalf {
  static constexpr int kFirstColumn = kHalf * Config::kValueColumns;

  Accumulator<Config::kValueColumns> sums{};

  PAGEWARP_DEVICE void add(const Rescale& rescale, const Weights<Config>& weights,
                           ValueSource<Config>& values, int stage) {
    rescale.apply(sums);
    constexpr int kColumns = Config::kProductColumns;
    PAGEWARP_UNROLL
    for (int first = 0; first < Config::kValueColumns; first += kColumns) {
      const auto part = transposed(transposed(values[stage]).template rows<kColumns>(first));
      static_cast<void>(
          mma_async(sums.template columns<kColumns>(first), weights, part, Accumulate::yes));
    }
    PendingMma(sums).wait();
    values.release(stage);
  }

  PAGEWARP_DEVICE void finish(const Params& params, const WorkItem& item, Range segment,
                              PerRow<RowTotal> totals, EarlierHalf<Config>& earlier) {
    if constexpr (Config::kFp8Cache || Config::kFlex) {
      const float descale = Config::kFlex ? params.problem.dropout.scale()
                                          : descale_of(params.problem.v_descale, item);
      PAGEWARP_UNROLL
      for (float& sum : sums.values) ptx::pin(sum *= descale);
    }
    const bool opens = segment.begin == item.blocks.begin;
    const bool closes = segment.end == item.blocks.end;
    // One jump over all that is rare, since a short call waits for each piece of code.
    if (!opens | !closes | (item.prior_state != kNoState)) [[unlikely]] {
      earlier.template join<kFirstColumn>(params.problem, params.states, item, 0, {opens, closes},
                                          sums, totals);
      if (!closes) return;
    }
    write_output<typename Config::Out, kFirstColumn>(params.problem, params.states, item, 0, sums,
                                                     totals);
    __syncwarp();
  }
};

template <class Config>
class Scorer {
  static constexpr Shape kShape = Config::kShape;
  static constexpr bool kLatent = Config::kLatent;

 public:
  PAGEWARP_DEVICE Scorer(const Params& params, SharedMemory<Config>& shared)
      : params_(params),
        shared_(shared),
        queries_(shared.query_pipelines[0]),
        keys_(key_source(params, shared)),
        values_(value_source(params, shared)),
        handovers_(shared.handover.pipeline),
        softmax_(params.logits) {}

  PAGEWARP_DEVICE void run() {
    shared_.queue.for_each([&](const QueuedItem& item) {
      const Range blocks{uniform(item.blocks.begin), uniform(item.blocks.end)};
      if (!uniform(item.has_rows_for(params_.problem, 0))) return stand_by(blocks.size());
      queries_.wait();
      fence_tile_writes();
      EarlierHalf<Config> earlier;
      for_each_segment(params_, blocks,
                       [&](Range segment) { attend(item, segment, blocks.end - 1, earlier); });
    });
  }

 private:
  /// Of the two terms of a score, over an FP8 cache.
  struct ScoreDescales {
    float keys;
    float values;
  };

  PAGEWARP_DEVICE ScoreDescales descales_of(const WorkItem& item) const {
    if constexpr (!Config::kFp8Cache) return {1, 1};
    const Problem& problem = params_.problem;
    const float queries = descale_of(problem.q_descale, item);
    return {queries * descale_of(problem.k_descale, item),
            queries *
                descale_of(problem.keys_hold_values ? problem.k_descale : problem.v_descale, item)};
  }

  PAGEWARP_DEVICE void attend(const QueuedItem& item, Range blocks, int last_block,
                              EarlierHalf<Config>& earlier) {
    const Range unmasked{uniform(item.unmasked_blocks.begin), uniform(item.unmasked_blocks.end)};
    OutputHalf<Config, 0> output;
    const ScoreDescales descales = descales_of(item);
    softmax_.clear();

#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) {
      Accumulator<kShape.block_keys> scores;
      int left = multiply_keys(scores, descales);
      if (block == last_block) queries_.release(0);
      if (params_.logits.shape != LogitMap::Shape::none) shape_scores(scores, params_.logits);
      MemberIf<Config::kFlex, FlexBlock<kShape.block_keys>> flex;
      if constexpr (Config::kFlex) {
        flex.edit(scores, params_.problem, params_.logits, item, 0,
                  blocks_of_items(params_, shared_).block_at(item, block),
                  !unmasked.contains(block));
      } else if (!unmasked.contains(block)) {
        mask_block(scores, params_.problem, item, 0, block);
      }

      Weights<Config> weights;
      const Rescale rescale = softmax_.settle(softmax_.try_block(scores, weights), scores, weights);
      if constexpr (Config::kFlex) {
        if (params_.problem.dropout) {
          flex.draw(params_.problem, item, 0,
                    blocks_of_items(params_, shared_).block_at(item, block));
          flex.drop(weights);
        }
      }
      hand_over(rescale, weights);
      if constexpr (!kLatent) {
        left = values_.wait();
        values_.skip();
      }
      clear_dead_values(params_, shared_, item, block, values_[left], 0);
      output.add(rescale, weights, values_, left);
    }

    const PerRow<RowTotal> totals = softmax_.totals();
    hand_over(totals);
    output.finish(params_, item, blocks, totals, earlier);
  }

  /// In MLA, returns the stage of the left values, which it still holds.
  PAGEWARP_DEVICE int multiply_keys(Accumulator<kShape.block_keys>& scores,
                                    ScoreDescales descales) {
    const int key_stage = keys_.wait();
    auto keys_done =
        mma_async(scores, shared_.queries[0], transposed(keys_[key_stage]), Accumulate::no);
    if constexpr (kLatent) {
      Accumulator<kShape.block_keys> apart;
      auto& of_values = Config::kFp8Cache ? apart : scores;
      const int left = values_.wait();
      static_cast<void>(mma_async(of_values, shared_.latent_queries[0], transposed(values_[left]),
                                  Accumulate{!Config::kFp8Cache}));
      const int right = values_.wait();
      mma(of_values, shared_.latent_queries[1], transposed(values_[right]), Accumulate::yes);
      keys_.release(key_stage);
      values_.release(right);
      if constexpr (Config::kFp8Cache) {
        keys_done.wait();
        PAGEWARP_UNROLL
        for (int i = 0; i < scores.kValues; ++i) {
          scores.values[i] =
              fmaf(scores.values[i], descales.keys, __fmul_rn(apart.values[i], descales.values));
        }
      }
      return left;
    } else {
      keys_done.wait();
      keys_.release(key_stage);
      return -1;
    }
  }

  PAGEWARP_DEVICE void hand_over(const Rescale& rescale, const Weights<Config>& weights) {
    auto& handover = shared_.handover;
    Barrier& full = handovers_.acquire().full;
    PAGEWARP_UNROLL
    for (int i = 0; i < kShape.block_keys / 16; ++i) {
      const uint32_t* four = &weights.pairs[4 * i];
      handover.weights[i][threadIdx.x % kWarpgroupThreads] = {four[0], four[1], four[2], four[3]};
    }
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r)
      handover.factors[fragment_row(r)] = rescale.factors.of[r];
    full.arrive_as_warp();
  }

  PAGEWARP_DEVICE void hand_over(const PerRow<RowTotal>& totals) {
    Barrier& full = handovers_.acquire().full;
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      shared_.handover.totals[fragment_row(r)] = totals.of[r];
    }
    full.arrive_as_warp();
  }

  /// Lets the tiles of a cluster's item go by.
  PAGEWARP_DEVICE void stand_by(int blocks) {
#pragma unroll 1
    for (; blocks > 0; --blocks) {
      keys_.release(keys_.wait());
      values_.release(values_.wait());
      kLatent ? values_.release(values_.wait()) : values_.skip();
    }
  }

  const Params& params_;
  SharedMemory<Config>& shared_;
  PipelineReader<1> queries_;
  KeySource<Config> keys_;
  ValueSource<Config> values_;
  PipelineWriter<1> handovers_;
  Softmax<Config::kSumming> softmax_;
};

template <class Config>
class Follower {
 public:
  PAGEWARP_DEVICE Follower(const Params& params, SharedMemory<Config>& shared)
      : params_(params),
        shared_(shared),
        values_(value_source(params, shared)),
        handovers_(shared.handover.pipeline) {}

  PAGEWARP_DEVICE void run() {
    shared_.queue.for_each([&](const QueuedItem& item) {
      const Range blocks{uniform(item.blocks.begin), uniform(item.blocks.end)};
      if (!uniform(item.has_rows_for(params_.problem, 0))) return stand_by(blocks.size());
      EarlierHalf<Config> earlier;
      for_each_segment(params_, blocks, [&](Range segment) { follow(item, segment, earlier); });
    });
  }

 private:
  PAGEWARP_DEVICE void follow(const QueuedItem& item, Range blocks, EarlierHalf<Config>& earlier) {
    const auto& handover = shared_.handover;
    OutputHalf<Config, 1> output;
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const int right = wait_for_right_half();
      clear_dead_values(params_, shared_, item, block, values_[right], 1);
      handovers_.wait();
      Weights<Config> weights;
      PAGEWARP_UNROLL
      for (int i = 0; i < Config::kShape.block_keys / 16; ++i) {
        const uint4 four = handover.weights[i][threadIdx.x % kWarpgroupThreads];
        std::memcpy(&weights.pairs[4 * i], &four, sizeof(four));
      }
      const PerRow<float> factors = own_rows(handover.factors);
      handovers_.release(0);
      const bool moved = __any_sync(kWholeWarp, factors.of[0] != 1 || factors.of[1] != 1) != 0;
      output.add({moved, factors}, weights, values_, right);
    }

    handovers_.wait();
    const PerRow<RowTotal> totals = own_rows(handover.totals);
    handovers_.release(0);
    output.finish(params_, item, blocks, totals, earlier);
  }

  PAGEWARP_DEVICE void stand_by(int blocks) {
#pragma unroll 1
    for (; blocks > 0; --blocks) values_.release(wait_for_right_half());
  }

  PAGEWARP_DEVICE int wait_for_right_half() {
    values_.skip();
    return values_.wait();
  }

  template <class T>
  PAGEWARP_DEVICE static PerRow<T> own_rows(const T* rows) {
    return {rows[fragment_row(0)], rows[fragment_row(1)]};
  }

  const Params& params_;
  SharedMemory<Config>& shared_;
  ValueSource<Config> values_;
  PipelineReader<1> handovers_;
};

}  // namespace pagewarp::gpu::fwd::general
