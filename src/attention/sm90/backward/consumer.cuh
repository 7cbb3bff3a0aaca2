// What all consumer warpgroups do alike. Each has 64 keys, against a stream of query tiles.
//
// A step has five products, all transposed, so that the weights and their gradient are left
// operands and stay in registers. Only dQ needs dS in shared memory, since it sums over all of a
// block's keys:
//
//   S  = K Q^T       P  = exp(S - lse)        dV += P dO
//   dP = V dO^T      dS = P * (dP - delta)    dK += dS Q      dQ^T = K^T dS
//
// The two consumers of a CTA ping-pong, so that one has the tensor cores while the other does the
// rest.
#pragma once

#include "attention/sm90/backward/elementwise.cuh"
#include "attention/sm90/backward/flex_step.cuh"
#include "attention/sm90/backward/params.cuh"
#include "attention/sm90/backward/query_sums.cuh"
#include "attention/sm90/backward/steps.cuh"
#include "attention/sm90/common/scores.cuh"
#include "attention/sm90/flex/dead_keys.cuh"
#include "pagewarp/device/mma.cuh"
#include "runtime/sm90/ping_pong.cuh"

namespace pagewarp::gpu::bwd {

struct Step {
  const BackwardItem& item;
  int tile;
  int head;
  int stage;  ///< Of its queries.
  bool is_masked;
  bool is_first;
};

/// The calls that a loop serves. Plain logits are the scores times a positive scale, with no
/// softcap, ALiBi or far row. Their loop is spared a jump over the code for each of those, and only
/// the one for `dropped` has dropout.
enum class Logits { plain, dropped, any };

template <class Config, Logits kLogits = Logits::any>
class Consumer {
 protected:
  using T = typename Config::Element;
  using Scores = Accumulator<Config::kQueries>;
  using Rounded = RegisterTile<T, Config::kQueries>;
  static constexpr Shape kShape = Config::kShape;

  struct Bits {
    ScoreBits<Config::kQueries> visible;
    ScoreBits<Config::kQueries> kept;
  };

  /// `first_row` is the consumer's first key within a block.
  PAGEWARP_DEVICE Consumer(const Params& params, SharedMemory<Config>& shared, int index,
                           int first_row)
      : params_(params),
        shared_(shared),
        index_(index),
        first_row_(first_row),
        has_far_rows_(kLogits == Logits::any && uniform(params.scratch.has_far_rows())),
        keys_(shared.key_pipeline),
        queries_(shared.query_pipeline),
        query_sums_(shared),
        ping_pong_(index) {}

  PAGEWARP_DEVICE void wait_for_keys(const BackwardItem& item) {
    keys_.wait();
    if (Config::kFlex && params_.problem.custom) clear_dead_keys(item);
  }

  /// Calls `work(step)` as each step's queries come.
  template <class Work>
  PAGEWARP_DEVICE void walk(const BackwardItem& item, Work work) {
    bool is_first = true;
    for_each_step<Config>(params_, item, [&](const StepPlace& place) {
      const bool is_masked = !place.visit.is_full() || (Config::kFlex && has_far_rows_);
      work(Step{item, place.tile, place.head, queries_.wait(), is_masked, is_first});
      is_first = false;
    });
  }

  PAGEWARP_DEVICE auto multiply_keys(Scores& scores, const Step& step) const {
    return mma_async(scores, own_rows(shared_.keys[0]), transposed(shared_.queries[step.stage]),
                     Accumulate::no);
  }

  PAGEWARP_DEVICE auto multiply_values(Scores& gradient, const Step& step) const {
    return mma_async(gradient, own_rows(shared_.values[0]),
                     transposed(shared_.grad_outs[step.stage]), Accumulate::no);
  }

  /// Keys past the sequence are zeros, but are masked all the same: exp(0 - lse) may be infinite.
  PAGEWARP_DEVICE void finish_scores(Scores& scores, const Step& step, const Bits& bits) const {
    if (shape() != LogitMap::Shape::none) shape_scores(scores, params_.logits);
    if (!is_capped()) add_bias(scores, step);
    if (!step.is_masked) return;
    if (has_far_rows_) [[unlikely]] {
      subtract_by_column(scores, shared_.peaks[step.stage]);
    }
    if constexpr (Config::kFlex) {
      return bits.visible.select(scores, -INFINITY);
    }
    const int first_query = step.tile * Config::kQueries;
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      const Range queries = step.item.viewers(params_.problem, first_row_ + fragment_row(r));
      mask_row(scores, r, {queries.begin - first_query, queries.end - first_query});
    }
  }

  /// With a softcap it must wait until the slope has been taken from the scores.
  PAGEWARP_DEVICE void add_bias(Scores& scores, const Step& step) const {
    if (Config::kFlex && kLogits == Logits::any && params_.problem.alibi) {
      add_alibi(scores, params_.problem, params_.logits, place_of(step));
    }
  }

  static constexpr bool kMayDrop = Config::kFlex && kLogits != Logits::plain;

  /// Call it before the step's products, whose results would leave it no registers.
  PAGEWARP_DEVICE Bits make_bits(const Step& step, bool masks = true) const {
    Bits bits;
    if (Config::kFlex && masks && step.is_masked) {
      bits.visible = visible_scores<Config::kQueries>(params_.problem, place_of(step));
    }
    if (kMayDrop && (kLogits == Logits::dropped || params_.problem.dropout)) {
      bits.kept = kept_weights<Config::kQueries>(params_.problem, place_of(step));
    }
    return bits;
  }

  /// From the gradient of the weights after dropout to dP - delta. Under a branch on dropout,
  /// ptxas would keep two copies.
  PAGEWARP_DEVICE void subtract_delta(Scores& gradient, const Step& step, const Bits& bits) const {
    const float* delta = shared_.statistics[step.stage].delta;
    if constexpr (kMayDrop) {
      bits.kept.select(gradient, 0);
      change_by_column(gradient, delta, [&](float element, float own) {
        return fmaf(element, params_.problem.dropout.scale(), -own);
      });
    } else {
      subtract_by_column(gradient, delta);
    }
  }

  PAGEWARP_DEVICE void drop(Rounded& weights, const Bits& bits) const {
    if constexpr (kMayDrop) bits.kept.select(weights);
  }

  PAGEWARP_DEVICE WarpScores place_of(const Step& step) const {
    return {
        step.item.sequence, step.head, step.tile * Config::kQueries,
        step.item.first_key + first_row_ + static_cast<int>(warp_first_row(fresh_thread_index()))};
  }

  /// A consumer clears the rows that it multiplies first. The other reads them only in dQ's
  /// product, which waits for this one's part of the step.
  PAGEWARP_DEVICE void clear_dead_keys(const BackwardItem& item) const {
    const auto dead = [&](int first_row) {
      return flex::dead_rows(params_.problem, item.sequence, item.first_key + first_row, kSlab);
    };
    constexpr bool kIsNarrow = Config::kClusterSize == 1;
    const uint32_t own = dead(first_row_);
    if (kIsNarrow || index_ == 0) flex::clear_rows(own_rows(shared_.keys[0]), own);
    if (kIsNarrow || index_ == 1) flex::clear_rows(own_rows(shared_.values[0]), own);
    if constexpr (!kIsNarrow) {
      if (index_ == 0) flex::clear_rows(shared_.partner_keys[0], dead(kSlab - first_row_));
    }
  }

  PAGEWARP_DEVICE LogitMap::Shape shape() const {
    return kLogits == Logits::any ? params_.logits.shape : LogitMap::Shape::none;
  }

  PAGEWARP_DEVICE bool is_capped() const { return shape() == LogitMap::Shape::tanh; }

  /// Of a tile that holds the CTA's keys.
  PAGEWARP_DEVICE auto own_rows(auto tile) const {
    return tile.template rows<kSlab>(first_row_ % Config::kCtaKeys);
  }

  /// This consumer's part of the stage of dS that is next to be written.
  PAGEWARP_DEVICE auto own_logits() const {
    return shared_.grad_logits[logits_.stage].template rows<kSlab>(first_row_);
  }

  PAGEWARP_DEVICE void wait_for_vacant_logits() {
    shared_.logit_pipeline.empty[logits_.stage].wait(logits_.parity ^ 1);
  }

  const Params& params_;
  SharedMemory<Config>& shared_;
  const int index_;
  const int first_row_;
  const bool has_far_rows_;

  PipelineReader<1> keys_;
  PipelineReader<kShape.query_stages> queries_;
  RingPosition<kShape.logit_stages> logits_;
  QuerySumWriter<Config> query_sums_;
  PingPong<kConsumers> ping_pong_;
};

}  // namespace pagewarp::gpu::bwd
