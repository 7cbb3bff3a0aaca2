// A consumer warpgroup for FP8: 64 tokens on wgmma's M axis, by 128 features of each half.
//
// It has DeepGEMM's promotion. The tensor cores sum one block, which is all that their FP8 adder is
// good for, and its scales are applied as it joins the float32 sums. While one consumer does that,
// the other has the tensor cores.
#pragma once

#include "moe/sm90/tiled/fp8_epilogue.cuh"
#include "pagewarp/device/mma.cuh"

namespace pagewarp::experts::tiled {

template <class Config>
class Fp8Consumer {
  using Sums = typename Fp8Epilogue<Config>::Sums;

 public:
  PAGEWARP_DEVICE Fp8Consumer(const Params& params, SharedMemory<Config>& shared, int index)
      : params_(params),
        shared_(shared),
        index_(index),
        blocks_(shared.pipeline),
        epilogue_(params, shared) {}

  PAGEWARP_DEVICE void run() {
    shared_.queue.for_each([&](const Tile& tile) {
      const int blocks = uniform(tile.blocks);
      if (uniform(tile.height) <= index_ * kFragmentRows) return pass_over(blocks);
      Sums sums = {};
      first_features() < Config::kTileFeatures ? multiply<true>(sums, blocks)
                                               : multiply<false>(sums, blocks);
      epilogue_.run(tile, sums);
    });
    epilogue_.finish();
  }

 private:
  /// Of a tile's second half: those under the first of its two scales.
  PAGEWARP_DEVICE int first_features() const {
    return kScaleBlock - params_.product.weights.half_rows % kScaleBlock;
  }

  /// What a block's sums are multiplied by: for each half, row and scale of the weights.
  struct Factors {
    float of[kHalves][kRowsPerThread][2];
  };

  PAGEWARP_DEVICE Factors read_factors(int stage) const {
    const auto& scales = shared_.scales[stage];
    Factors factors;
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      const float of_token = scales.of_token[index_ * kFragmentRows + fragment_row(r)];
      PAGEWARP_UNROLL
      for (int i = 0; i < 2 * kHalves; ++i) {
        factors.of[i / 2][r][i % 2] = of_token * scales.of_weights[i / 2][i % 2];
      }
    }
    return factors;
  }

  /// The next block's barrier and scales are read under this one's last product. Only the scaling
  /// then stands between one product and the next.
  template <bool kHasTwoScales>
  PAGEWARP_DEVICE void multiply(Sums& sums, int blocks) {
    int next = blocks_.wait();
    Factors coming = read_factors(next);
#pragma unroll 1
    do {
      const int stage = next;
      const Factors factors = coming;
      const auto tokens =
          shared_.tokens[stage][0].template rows<kFragmentRows>(index_ * kFragmentRows);
      PAGEWARP_UNROLL
      for (int half = 0; half < kHalves; ++half) {
        Accumulator<Config::kTileFeatures> block;
        auto pending =
            mma_async(block, tokens, transposed(shared_.weights[stage][half][0]), Accumulate::no);
        if (half == kHalves - 1) {
          if (--blocks > 0) next = blocks_.wait();
          coming = read_factors(next);
        }
        pending.wait();
        if (half == kHalves - 1) blocks_.release_to_cluster(stage, params_.cluster_size);

        PAGEWARP_UNROLL
        for (int c = 0; c < block.kColumnsPerThread; ++c) {
          // A half has a multiple of 16 features.
          const bool second = kHasTwoScales && half == 1 && c / 4 * 16 >= first_features();
          PAGEWARP_UNROLL
          for (int r = 0; r < kRowsPerThread; ++r) {
            float& sum = sums[half](r, c);
            sum = fmaf(block(r, c), second ? factors.of[half][r][1] : factors.of[half][r][0], sum);
            // Or the scaling is put off past the next product, which then needs more registers.
            ptx::pin(sum);
          }
        }
      }
    } while (blocks > 0);
  }

  /// For a tile whose tokens are all the other consumer's.
  PAGEWARP_DEVICE void pass_over(int blocks) {
#pragma unroll 1
    for (; blocks > 0; --blocks) blocks_.release_to_cluster(blocks_.wait(), params_.cluster_size);
  }

  const Params& params_;
  SharedMemory<Config>& shared_;
  const int index_;
  PipelineReader<Config::kStages> blocks_;
  Fp8Epilogue<Config> epilogue_;
};

}  // namespace pagewarp::experts::tiled
