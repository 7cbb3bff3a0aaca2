// A consumer warpgroup with the weights on wgmma's M axis: a slab of 64 features from each half.
//
// Under ping-pong one consumer multiplies while the other writes. Cooperative ones multiply at
// once, so that each has the tensor cores while the other widens its weights.
#pragma once

#include <type_traits>

#include "moe/sm90/tiled/epilogue.cuh"
#include "moe/sm90/tiled/gate_backward.cuh"
#include "moe/sm90/widen.cuh"
#include "pagewarp/device/mma.cuh"
#include "runtime/sm90/ping_pong.cuh"

namespace pagewarp::experts::tiled {

template <class Config>
class Consumer {
  using Sums = typename Epilogue<Config>::Sums;

 public:
  PAGEWARP_DEVICE Consumer(const Params& params, SharedMemory<Config>& shared, int index)
      : params_(params),
        shared_(shared),
        index_(index),
        ping_pong_(index),
        blocks_(shared.pipeline),
        epilogue_(params, shared, index) {}

  PAGEWARP_DEVICE void run() {
    int owner = 0;
    ping_pong_.open();
    shared_.queue.for_each([&](const Tile& tile) {
      const int blocks = uniform(tile.blocks);
      owner ^= 1;
      if (Config::kPingPong && owner == index_) return blocks_.skip(blocks);

      const auto biases = epilogue_.read_biases(tile);
      Sums sums = {};
      // Left as constants, those past a tile's height make ptxas serialise products from registers.
      for (auto& of_half : sums) pagewarp::detail::pin(of_half);
      ping_pong_.take_turn();
      if (Config::kSumsPlaces && blocks == 0) {
        ping_pong_.pass_turn();
      } else {
        multiply_at_height<Config::kCutStep, Config::kTileTokens>(uniform(tile.height), sums,
                                                                  blocks);
      }
      if constexpr (Config::kPass == Pass::input_gradient) {
        if (params_.product.halves.data == nullptr) {
          return GateBackwardEpilogue<Config>(params_, shared_, index_).run(tile, sums);
        }
      }
      epilogue_.run(tile, sums, biases);
    });
    ping_pong_.close(owner);
    epilogue_.finish();
  }

 private:
  /// wgmma's N is part of the instruction, so each height has a loop of its own.
  template <int kLeast, int kMost>
  PAGEWARP_DEVICE void multiply_at_height(int height, Sums& sums, int blocks) {
    constexpr int kMiddle = (kLeast + kMost) / 2 / Config::kCutStep * Config::kCutStep;
    if constexpr (kLeast == kMost) {
      multiply<kMost>(sums, blocks);
    } else if (height <= kMiddle) {
      multiply_at_height<kLeast, kMiddle>(height, sums, blocks);
    } else {
      multiply_at_height<kMiddle + Config::kCutStep, kMost>(height, sums, blocks);
    }
  }

  /// A block's products are issued before those of the one before it are waited for, so the tensor
  /// cores always have the next in hand.
  template <int kHeight>
    requires(Config::kFeed == Feed::direct)
  PAGEWARP_DEVICE void multiply(Sums& sums, int blocks) {
    int earlier = -1;
#pragma unroll 1
    do {
      const int stage = blocks_.wait();
      if (--blocks == 0) ping_pong_.pass_turn();
      issue<kHeight>(sums[0], slab(stage, 0), stage);
      ptx::wgmma_wait<1>();
      if (earlier >= 0) blocks_.release_to_cluster(earlier, params_.cluster_size);
      issue<kHeight>(sums[1], slab(stage, 1), stage);
      earlier = stage;
    } while (blocks > 0);
    wait_and_release<kHeight>(sums, earlier);
  }

  /// Each slab is widened while the product of the one before is in flight. Were that still so at
  /// the loop's end, ptxas would serialise them all.
  template <int kHeight>
    requires(Config::kFeed == Feed::widened)
  PAGEWARP_DEVICE void multiply(Sums& sums, int blocks) {
    int stage = blocks_.wait();
    Widened first = widen_slab(stage, 0);
#pragma unroll 1
    do {
      issue<kHeight>(sums[0], first, stage);
      issue<kHeight>(sums[1], widen_slab(stage, 1), stage);
      const int next = --blocks > 0 ? blocks_.wait() : stage;
      ptx::wgmma_wait<1>();
      first = widen_slab(next, 0);
      wait_and_release<kHeight>(sums, stage);
      stage = next;
    } while (blocks > 0);
  }

  template <int kHeight, class Weights>
  PAGEWARP_DEVICE void issue(Accumulator<Config::kTileTokens>& sums, const Weights& weights,
                             int stage) const {
    const auto tokens = transposed(shared_.tokens[stage][0].template rows<kHeight>(0));
    static_cast<void>(
        mma_async(sums.template columns<kHeight>(0), weights, tokens, Accumulate::yes));
  }

  template <int kHeight>
  PAGEWARP_DEVICE void wait_and_release(Sums& sums, int stage) {
    PAGEWARP_UNROLL
    for (auto& of_half : sums) PendingMma(of_half.template columns<kHeight>(0)).wait();
    blocks_.release_to_cluster(stage, params_.cluster_size);
  }

  PAGEWARP_DEVICE auto slab(int stage, int half) const {
    return shared_.weights[stage][half][0].template rows<kFragmentRows>(
        Config::kPingPong ? 0 : index_ * kFragmentRows);
  }

  PAGEWARP_DEVICE Widened widen_slab(int stage, int half) const {
    const auto* rows = shared_.weights[stage][half].words +
                       (index_ * kFragmentRows + warp_first_row()) / kChunkRows;
    Widened wide = widen<Config::kFormat>({rows[0], rows[1]});
    // All of it is ready before the first instruction, or ptxas would wait for each.
    PAGEWARP_UNROLL
    for (uint32_t& pair : wide.pairs) ptx::pin(pair);
    return wide;
  }

  const Params& params_;
  SharedMemory<Config>& shared_;
  const int index_;
  std::conditional_t<Config::kPingPong, gpu::PingPong<kConsumers>, gpu::NoPingPong> ping_pong_;
  PipelineReader<Config::kStages> blocks_;
  Epilogue<Config> epilogue_;
};

}  // namespace pagewarp::experts::tiled
