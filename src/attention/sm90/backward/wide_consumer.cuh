// Past a width of 128, one consumer cannot hold both dK and dV. A CTA then has only 64 keys: its
// first consumer makes P and keeps dV, and its second makes dS from that P and keeps dK.
//
// Adding a tile of dQ for so few keys would take longer in L2 than the products do. So two CTAs
// share a block. They send each other their dS, and each of the four consumers makes one slab of dQ
// over all 128 keys. It does so a step late, which hides the trip:
//
//   tensor cores   | S(n) | dP(n) | dV(n) dQ0(n-1) | dK(n) dQ1(n-1) | S(n+1) |
//   consumer 0     |      | P(n)  |                | write dQ0      |        |
//   consumer 1     | write|       | dS(n), send    |                | write  |
#pragma once

#include <cstdint>

#include "attention/sm90/backward/consumer.cuh"
#include "attention/sm90/backward/elementwise.cuh"
#include "attention/sm90/backward/key_sums.cuh"
#include "runtime/sm90/named_barriers.cuh"
#include "runtime/sm90/partner.cuh"

namespace pagewarp::gpu::bwd {

/// The gradient that a consumer keeps. It is also the consumer's index.
enum Keeps { kKeepsValues, kKeepsKeys };

template <class Config, Keeps kKeeps>
class WideConsumer : Consumer<Config> {
  using Base = Consumer<Config>;
  using Base::kShape, Base::params_, Base::shared_, Base::logits_, Base::ping_pong_;
  using Scores = typename Base::Scores;
  static constexpr int kColumns =
      kKeeps == kKeepsValues ? kShape.value_columns() : kShape.key_columns();
  static_assert(kShape.logit_stages > 1);

 public:
  PAGEWARP_DEVICE WideConsumer(const Params& params, SharedMemory<Config>& shared)
      : Base(params, shared, kKeeps, cluster_rank() * kSlab) {}

  PAGEWARP_DEVICE void run() {
    ping_pong_.open();
    shared_.queue.for_each([&](const BackwardItem& item) {
      gradient_ = {};
      this->wait_for_keys(item);
      this->walk(item, [&](const Step& step) {
        differentiate(step);
        logits_.advance();
        accumulate(step);
      });
      Scores grad_queries;
      write_queries(multiply_queries(grad_queries), grad_queries);
      this->keys_.release(0);

      const KeySums<Config> sums(params_, item, kKeeps, this->first_row_);
      if constexpr (kKeeps == kKeepsValues) {
        sums.write_values(gradient_);
      } else {
        sums.write_keys(gradient_);
      }
      sums.hand_on();
    });
    ping_pong_.close();
  }

 private:
  /// Makes P, and hands it on in the place of dS, with the softcap's slope.
  PAGEWARP_DEVICE void differentiate(const Step& step)
    requires(kKeeps == kKeepsValues)
  {
    Scores scores;
    const auto bits = this->make_bits(step);
    ping_pong_.take_turn();
    auto scores_done = this->multiply_keys(scores, step);
    ping_pong_.pass_turn();

    scores_done.wait();
    this->finish_scores(scores, step, bits);
    Scores weights = scores;
    if (this->is_capped()) this->add_bias(weights, step);
    exponentiate(weights, params_.logits, shared_.statistics[step.stage].lse_log2);
    left_.round_from(weights);
    typename Base::Rounded handed = left_;
    this->drop(left_, bits);
    if (this->is_capped()) {
      apply_tanh_slope(weights, scores);
      handed.round_from(weights);
    }
    this->wait_for_vacant_logits();
    handed.store(this->own_logits());
    shared_.weights_handed[logits_.stage].arrive_as_warp();
  }

  /// Makes dS, for both CTAs.
  PAGEWARP_DEVICE void differentiate(const Step& step)
    requires(kKeeps == kKeepsKeys)
  {
    Scores gradient;
    const auto bits = this->make_bits(step, /*masks=*/false);
    ping_pong_.take_turn();
    auto gradient_done = this->multiply_values(gradient, step);
    ping_pong_.pass_turn();

    shared_.weights_handed[logits_.stage].wait(logits_.parity);
    typename Base::Rounded weights;
    weights.load(this->own_logits());
    gradient_done.wait();
    this->subtract_delta(gradient, step, bits);
    multiply_by(gradient, weights);
    left_.round_from(gradient);
    left_.store(this->own_logits());
    send_logits();
  }

  /// A stage is full when this CTA has written its half and the other's has come.
  PAGEWARP_DEVICE void send_logits() {
    constexpr uint32_t kBytes = Config::LogitTile::Layout::kPanelBytes;
    fence_tile_writes();
    ptx::named_barrier_sync(NamedBarriers<kConsumers>::kConsumerSync, kWarpgroupThreads);
    if (warp_index() % kWarpgroupWarps == 0 && ptx::elect_one()) {
      Barrier& full = shared_.logit_pipeline.full[logits_.stage];
      full.arrive_expecting(kBytes);
      send_to_partner(this->own_logits().address, kBytes, full);
    }
    __syncwarp();
  }

  /// Adds to this consumer's gradient, and writes its slab of the dQ of the step before.
  PAGEWARP_DEVICE void accumulate(const Step& step) {
    ping_pong_.take_turn();
    auto own_done = mma_async(gradient_, left_, right(step), Accumulate::yes);
    if (step.is_first) {
      ping_pong_.pass_turn();
      own_done.wait();
      this->queries_.release_to_cluster(step.stage, Config::kClusterSize);
      return;
    }
    Scores grad_queries;
    auto queries_done = multiply_queries(grad_queries);
    ping_pong_.pass_turn();

    own_done.wait(ExceptNewest<2>{});
    this->queries_.release_to_cluster(step.stage, Config::kClusterSize);
    write_queries(queries_done, grad_queries);
  }

  PAGEWARP_DEVICE auto right(const Step& step) const {
    const auto columns_of = [&](auto tile) {
      return transposed(transposed(tile).template rows<kColumns>(first_column<Config>(params_)));
    };
    if constexpr (kKeeps == kKeepsValues) {
      return columns_of(shared_.grad_outs[step.stage]);
    } else {
      return columns_of(shared_.queries[step.stage]);
    }
  }

  /// Two products, for the keys of each CTA. Where dQ has three slabs, nobody reads the fourth.
  PAGEWARP_DEVICE auto multiply_queries(Scores& grad_queries) {
    const int column =
        first_column<Config>(params_) +
        lesser((cluster_rank() * kConsumers + kKeeps) * kSlab, kShape.head_dim - kSlab);
    const auto own_keys = transposed(shared_.keys[0]).template rows<kSlab>(column);
    const auto other_keys =
        transposed(shared_.partner_keys[0]).template rows<kSlab>(kKeeps * kSlab);
    const auto logits = shared_.grad_logits[delayed_.stage];

    shared_.logit_pipeline.full[delayed_.stage].wait(delayed_.parity);
    static_cast<void>(mma_async(grad_queries, own_keys,
                                logits.template rows<kSlab>(this->first_row_), Accumulate::no));
    return mma_async(grad_queries, other_keys,
                     logits.template rows<kSlab>(kSlab - this->first_row_), Accumulate::yes);
  }

  PAGEWARP_DEVICE void write_queries(PendingMma<Config::kQueries> pending,
                                     const Scores& grad_queries) {
    pending.wait();
    shared_.logit_pipeline.empty[delayed_.stage].arrive_as_warp_in_cluster(Config::kClusterSize);
    delayed_.advance();
    this->query_sums_.write(grad_queries, kKeeps, 0);
  }

  RingPosition<kShape.logit_stages> delayed_;  ///< The stage of dS that is next to be read.
  typename Base::Rounded left_;                ///< P or dS.
  Accumulator<kColumns> gradient_;
};

}  // namespace pagewarp::gpu::bwd
