// Up to a width of 128, each consumer takes half of a block's keys and keeps both their gradients.
//
//   tensor cores   | S0 dP0 | S1 dP1 | dV0 dK0 dQ0 | dV1 dK1 dQ1 | S0 dP0 |
//   consumer 0     |     P0 | dS0    |             | write dQ0   |     P0 |
//   consumer 1     | write  |     P1 | dS1         |             | write  |
#pragma once

#include "attention/sm90/backward/consumer.cuh"
#include "attention/sm90/backward/elementwise.cuh"
#include "attention/sm90/backward/key_sums.cuh"

namespace pagewarp::gpu::bwd {

template <class Config, Logits kLogits>
class NarrowConsumer : Consumer<Config, kLogits> {
  using Base = Consumer<Config, kLogits>;
  using Base::kShape, Base::params_, Base::shared_, Base::index_, Base::logits_, Base::ping_pong_;

  // The consumers divide dQ by its slabs of columns, or by its queries if it has only one.
  static constexpr bool kOneSlab = kShape.head_dim == kSlab;
  static constexpr int kOwnQueries = kOneSlab ? Config::kQueries / kConsumers : Config::kQueries;
  static constexpr int kHeld = kLogits == Logits::plain ? kShape.held_columns : 0;

 public:
  PAGEWARP_DEVICE NarrowConsumer(const Params& params, SharedMemory<Config>& shared, int index)
      : Base(params, shared, index, index * kSlab) {}

  PAGEWARP_DEVICE void run() {
    ping_pong_.open();
    shared_.queue.for_each([&](const BackwardItem& item) {
      grad_keys_ = {};
      grad_values_ = {};
      this->wait_for_keys(item);
      if constexpr (kHeld > 0) held_values_.load(value_columns<kHeld>(0));
      this->walk(item, [&](const Step& step) {
        differentiate(step);
        accumulate(step);
      });
      this->keys_.release(0);

      const KeySums<Config> sums(params_, item, index_, this->first_row_);
      sums.write_values(grad_values_);
      sums.write_keys(grad_keys_);
      sums.hand_on();
    });
    ping_pong_.close();
  }

 private:
  template <int kCount>
  PAGEWARP_DEVICE auto value_columns(int first) const {
    return transposed(transposed(this->own_rows(shared_.values[0])).template rows<kCount>(first));
  }

  PAGEWARP_DEVICE auto multiply_values(typename Base::Scores& gradient, const Step& step) const {
    if constexpr (kHeld == 0) {
      return Base::multiply_values(gradient, step);
    } else {
      constexpr int kRest = kShape.value_dim - kHeld;
      const auto grad_outs = transposed(shared_.grad_outs[step.stage]);
      static_cast<void>(
          mma_async(gradient, held_values_, grad_outs.template rows<kHeld>(0), Accumulate::no));
      return mma_async(gradient, value_columns<kRest>(kHeld), grad_outs.template rows<kRest>(kHeld),
                       Accumulate::yes);
    }
  }

  /// Makes P and dS.
  PAGEWARP_DEVICE void differentiate(const Step& step) {
    const auto& statistics = shared_.statistics[step.stage];
    typename Base::Scores weights;
    typename Base::Scores gradient;
    const auto bits = this->make_bits(step);
    ping_pong_.take_turn();
    auto scores_done = this->multiply_keys(weights, step);
    auto gradient_done = multiply_values(gradient, step);
    ping_pong_.pass_turn();

    scores_done.wait(ExceptNewest<(kHeld > 0 ? 2 : 1)>{});
    this->finish_scores(weights, step, bits);
    if (weighs_under_product()) exponentiate(weights, params_.logits, statistics.lse_log2);
    gradient_done.wait();
    this->subtract_delta(gradient, step, bits);
    if (this->is_capped()) apply_tanh_slope(gradient, weights);
    this->wait_for_vacant_logits();  // Here it also keeps ptxas from holding every slope at once.
    if (this->is_capped()) {
      this->add_bias(weights, step);
      exponentiate(weights, params_.logits, statistics.lse_log2);
    }
    multiply_by(gradient, weights);

    weights_.round_from(weights);
    this->drop(weights_, bits);
    grad_logits_.round_from(gradient);
    grad_logits_.store(this->own_logits());
    fence_tile_writes();
    shared_.logit_pipeline.full[logits_.stage].arrive_as_warp();
  }

  /// Not with a softcap: its slope needs the scores as they are, and there are no registers for a
  /// copy. For plain logits it is always true, but must stay a branch, or ptxas would move the wait
  /// for dP ahead of the exponentials.
  PAGEWARP_DEVICE bool weighs_under_product() const {
    return kLogits == Logits::any ? !this->is_capped() : params_.logits.outer_log2 > 0;
  }

  /// Adds to dV and dK, and writes this consumer's part of dQ.
  PAGEWARP_DEVICE void accumulate(const Step& step) {
    const int slab = kOneSlab ? 0 : index_;
    const int first_query = kOneSlab ? index_ * kOwnQueries : 0;
    const auto keys = transposed(shared_.keys[0]).template rows<kSlab>(slab * kSlab);
    const auto logits =
        transposed(shared_.grad_logits[logits_.stage]).template rows<kOwnQueries>(first_query);

    Accumulator<kOwnQueries> grad_queries;
    ping_pong_.take_turn();
    auto values_done =
        mma_async(grad_values_, weights_, shared_.grad_outs[step.stage], Accumulate::yes);
    auto keys_done =
        mma_async(grad_keys_, grad_logits_, shared_.queries[step.stage], Accumulate::yes);
    shared_.logit_pipeline.full[logits_.stage].wait(logits_.parity);
    auto queries_done = mma_async(grad_queries, keys, transposed(logits), Accumulate::no);
    ping_pong_.pass_turn();

    values_done.wait(ExceptNewest<2>{});
    keys_done.wait(ExceptNewest<1>{});
    this->queries_.release(step.stage);
    queries_done.wait();
    shared_.logit_pipeline.empty[logits_.stage].arrive_as_warp();
    logits_.advance();
    this->query_sums_.write(grad_queries, slab, first_query);
  }

  MemberIf<(kHeld > 0), RegisterTile<typename Base::T, kHeld>> held_values_;
  typename Base::Rounded weights_;
  typename Base::Rounded grad_logits_;
  Accumulator<kShape.head_dim> grad_keys_;
  Accumulator<kShape.value_dim> grad_values_;
};

}  // namespace pagewarp::gpu::bwd
