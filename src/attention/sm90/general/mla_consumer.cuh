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
#include <type_traits>

#include "attention/sm90/common/output.cuh"
#include "attention/sm90/common/scores.cuh"
#include "attention/sm90/common/softmax.cuh"
#include "attention/sm90/general/config.cuh"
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

struct NoRuns {};

/// Calls `work(earlier)` with a place for the earlier runs of an item's output, if it has any. Each
/// case gets a loop of its own, so that the usual one need not jump over the code that ends a run.
template <class Config, class Work>
PAGEWARP_DEVICE void with_earlier_runs(Range blocks, Work work) {
  if (Config::LongOutput::has_runs({blocks.begin, blocks.end})) [[unlikely]] {
    typename Config::LongOutput earlier;
    work(earlier);
  } else {
    NoRuns none;
    work(none);
  }
}

/// One warpgroup's half of the output. `Earlier` is the config's `LongOutput`, or `NoRuns`.
template <class Config, int kHalf, class Earlier>
struct OutputHalf {
  static constexpr bool kHasRuns = !std::is_same_v<Earlier, NoRuns>;
  static constexpr int kFirstColumn = kHalf * Config::kValueColumns;

  Earlier& earlier;
  Range blocks;
  Accumulator<Config::kValueColumns> sums{};

  PAGEWARP_DEVICE void add(int block, const Rescale& rescale, const Weights<Config>& weights,
                           ValueSource<Config>& values, int stage) {
    const Steps steps{blocks.begin, block};
    if constexpr (!kHasRuns) {
      rescale.apply(sums);
    } else if (rescale.needed | earlier.ends_run(steps)) [[unlikely]] {
      rescale.apply(sums, earlier, steps);
      if (earlier.set_aside(steps, sums)) sums = {};
    }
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

  PAGEWARP_DEVICE void finish(const Params& params, const WorkItem& item, PerRow<RowTotal> totals,
                              const PerRow<RowTotal>& priors) {
    if constexpr (kHasRuns) earlier.finish(sums);
    if constexpr (Config::kFp8Cache) {
      const float descale = descale_of(params.problem.v_descale, item);
      PAGEWARP_UNROLL
      for (float& sum : sums.values) ptx::pin(sum *= descale);
    }
    if (item.prior_state != kNoState) {
      fold_prior_states<kFirstColumn>(
          params.problem, params.states, item, 0, [&](int r) { return priors.of[r]; }, sums,
          totals);
    }
    write_output<typename Config::Out, kFirstColumn>(params.problem, params.states, item, 0, sums,
                                                     totals);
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
      with_earlier_runs<Config>(blocks, [&](auto& earlier) { attend(item, blocks, earlier); });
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

  template <class Earlier>
  PAGEWARP_DEVICE void attend(const WorkItem& item, Range blocks, Earlier& earlier) {
    const Range unmasked{uniform(item.unmasked_blocks.begin), uniform(item.unmasked_blocks.end)};
    OutputHalf<Config, 0, Earlier> output{earlier, blocks};
    const ScoreDescales descales = descales_of(item);
    softmax_.clear();
    queries_.wait();
    fence_tile_writes();

#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) {
      Accumulator<kShape.block_keys> scores;
      int left = multiply_keys(scores, descales);
      if (block == blocks.end - 1) queries_.release(0);
      if (params_.logits.shape != LogitMap::Shape::none) shape_scores(scores, params_.logits);
      if (!unmasked.contains(block)) mask_block(scores, params_.problem, item, 0, block);

      Weights<Config> weights;
      const Rescale rescale = softmax_.settle(softmax_.try_block(scores, weights), scores, weights);
      hand_over(rescale, weights);
      if constexpr (!kLatent) {
        left = values_.wait();
        values_.skip();
      }
      output.add(block, rescale, weights, values_, left);
    }

    // Only this warpgroup reads the prior totals, because it may overwrite them.
    const PerRow<RowTotal> totals = softmax_.totals();
    PerRow<RowTotal> priors{};
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread && item.prior_state != kNoState; ++r) {
      priors.of[r] = prior_total(params_.problem, params_.states, item, fragment_row(r));
    }
    hand_over(totals, priors);
    output.finish(params_, item, totals, priors);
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

  PAGEWARP_DEVICE void hand_over(const PerRow<RowTotal>& totals, const PerRow<RowTotal>& priors) {
    Barrier& full = handovers_.acquire().full;
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      shared_.handover.totals[fragment_row(r)] = totals.of[r];
      shared_.handover.priors[fragment_row(r)] = priors.of[r];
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
      with_earlier_runs<Config>(blocks, [&](auto& earlier) { follow(item, blocks, earlier); });
    });
  }

 private:
  template <class Earlier>
  PAGEWARP_DEVICE void follow(const WorkItem& item, Range blocks, Earlier& earlier) {
    const auto& handover = shared_.handover;
    OutputHalf<Config, 1, Earlier> output{earlier, blocks};
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) {
      const int right = wait_for_right_half();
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
      output.add(block, {moved, factors}, weights, values_, right);
    }

    handovers_.wait();
    const PerRow<RowTotal> totals = own_rows(handover.totals);
    const PerRow<RowTotal> priors = own_rows(handover.priors);
    handovers_.release(0);
    output.finish(params_, item, totals, priors);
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
