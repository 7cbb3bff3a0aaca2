// The online softmax of a thread's two rows.
//
// Weights are taken relative to a reference score, which starts as the first block's maximum. A
// later block is weighed against it with no look at its own maximum, and only if its weights come
// out too large does the reference move and the block get weighed again. That is rare, so most
// blocks need no comparison, no shuffle and no rescaling of the output. Each row decides for
// itself, and the warp votes only to skip work, so a row's bits never depend on its neighbours.
#pragma once

#include <cmath>

#include "attention/sm90/common/logits.hpp"
#include "attention/sm90/common/row_state.cuh"
#include "pagewarp/device/fragment.cuh"

namespace pagewarp::gpu {

/// A value for each of a thread's rows.
template <class T>
struct PerRow {
  T of[kRowsPerThread];
};

/// The largest of this thread's own scores in each row.
template <int kKeys>
PAGEWARP_DEVICE PerRow<float> own_peaks(const Accumulator<kKeys>& scores) {
  PerRow<float> peaks;
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    float chains[]{scores(r, 0), scores(r, 1)};  // Two, to cover the instruction's latency.
    PAGEWARP_UNROLL
    for (int c = 2; c < scores.kColumnsPerThread; ++c) {
      chains[c % 2] = fmaxf(chains[c % 2], scores(r, c));
    }
    peaks.of[r] = fmaxf(chains[0], chains[1]);
  }
  return peaks;
}

/// What the output has to be multiplied by after references moved.
struct Rescale {
  bool needed = false;  ///< By any row of the warp.
  PerRow<float> factors{1, 1};

  template <int kWidth>
  PAGEWARP_DEVICE void apply(Accumulator<kWidth>& output) const {
    if (!needed) [[likely]]
      return;
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      PAGEWARP_UNROLL
      for (int c = 0; c < output.kColumnsPerThread; ++c) output(r, c) *= factors.of[r];
    }
  }
};

/// How a thread adds up its weights within one block. Across blocks it is always float32. float16
/// takes half the instructions and errs by about 2^-11, which only FP8 queries can afford.
enum class Summing { float32, float16 };

/// The sum of the thread's row `r`, added as a tree.
template <int kKeys>
PAGEWARP_DEVICE float sum_in_float16(const RegisterTile<__half, kKeys>& weights, int r) {
  constexpr int kPairs = kKeys / kQuadThreads / kRowsPerThread;
  __half2 sums[kPairs];
  PAGEWARP_UNROLL
  for (int i = 0; i < kPairs; ++i)
    sums[i] = reinterpret_cast<const __half2&>(weights.pairs[2 * i + r]);
  PAGEWARP_UNROLL
  for (int distance = 1; distance < kPairs; distance *= 2) {
    PAGEWARP_UNROLL
    for (int i = 0; i + distance < kPairs; i += 2 * distance)
      sums[i] = __hadd2(sums[i], sums[i + distance]);
  }
  return __low2float(sums[0]) + __high2float(sums[0]);
}

/// How the softmax writes its weights, in order. A kernel may overload it for another home.
template <class T, int kKeys>
PAGEWARP_DEVICE void put_pair(RegisterTile<T, kKeys>& weights, int index, uint32_t pair) {
  weights.pairs[index] = pair;
  // Or the compiler puts the rounding off past the vote, and keeps every weight for it.
  ptx::pin(weights.pairs[index]);
}

/// A block that has been weighed against the old references.
struct Trial {
  PerRow<float> sums;  ///< Of the thread's weights.
  bool failed;         ///< In some row of the warp.
};

/// The whole warp makes each call.
template <Summing kSumming>
class Softmax {
 public:
  PAGEWARP_DEVICE explicit Softmax(const LogitMap& map) : map_(map) {}

  /// Begins new rows, with the references that their first block gives.
  template <int kKeys>
  PAGEWARP_DEVICE void start(const Accumulator<kKeys>& scores) {
    const PerRow<float> peaks = own_peaks(scores);
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      reference_[r] = quad_max(peaks.of[r]);
      sum_[r] = 0;
    }
    set_biases();
  }

  /// Begins new rows without a block. The first `settle` then asks to multiply the output by 0.
  PAGEWARP_DEVICE void clear() {
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      reference_[r] = -INFINITY;
      bias_[r] = kBiasOfNoKeys;
      sum_[r] = 0;
    }
    any_far_ = false;
  }

  /// Weighs a block against the references as they are. `accept` or `settle` must follow.
  template <int kKeys, class Weights>
  PAGEWARP_DEVICE Trial try_block(const Accumulator<kKeys>& scores, Weights& weights) const {
    const PerRow<float> sums = weigh(scores, weights);
    return {sums, __any_sync(kWholeWarp,
                             any_far_ | (sums.of[0] > kMaxSum) | (sums.of[1] > kMaxSum)) != 0};
  }

  /// For a trial that has not failed.
  PAGEWARP_DEVICE void accept(const Trial& trial) { add(trial.sums); }

  /// Weighs the block again if its trial failed. It may change the scores.
  template <int kKeys, class Weights>
  [[nodiscard]] PAGEWARP_DEVICE Rescale settle(const Trial& trial, Accumulator<kKeys>& scores,
                                               Weights& weights) {
    PerRow<float> sums = trial.sums;
    Rescale rescale{.needed = trial.failed};
    if (trial.failed) [[unlikely]] {
      const PerRow<float> peaks = own_peaks(scores);
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        const float peak = quad_max(peaks.of[r]);
        if (((quad_max(sums.of[r]) > kMaxSum) | is_far(r)) && peak > reference_[r]) {
          rescale.factors.of[r] = ptx::exp2((reference_[r] - peak) * map_.outer_log2);
          reference_[r] = peak;
        }
        sum_[r] = __fmul_rn(sum_[r], rescale.factors.of[r]);
      }
      sums = weigh_anew(scores, weights);
    }
    add(sums);
    return rescale;
  }

  PAGEWARP_DEVICE PerRow<RowTotal> totals() const {
    return {{{__fmul_rn(reference_[0], map_.outer), quad_sum(sum_[0])},
             {__fmul_rn(reference_[1], map_.outer), quad_sum(sum_[1])}}};
  }

 private:
  /// Of a thread's weights in one row of a block. So each also fits float16.
  static constexpr float kMaxSum = 4096;
  static constexpr float kMaxBias = 1024;
  /// For a row that has seen no key. The first that it does see gets an infinite weight.
  static constexpr float kBiasOfNoKeys = 1e38;

  /// Returns the sums of the thread's weights.
  template <int kKeys, class Weights>
  PAGEWARP_DEVICE PerRow<float> weigh(const Accumulator<kKeys>& scores, Weights& weights) const {
    PerRow<float> sums;
    PAGEWARP_UNROLL
    for (int c = 0; c < scores.kColumnsPerThread; c += 2) {
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        const float low = ptx::exp2(fmaf(scores(r, c), map_.outer_log2, bias_[r]));
        const float high = ptx::exp2(fmaf(scores(r, c + 1), map_.outer_log2, bias_[r]));
        sums.of[r] = c == 0 ? low + high : sums.of[r] + low + high;
        put_pair(weights, c + r, ptx::pack<typename Weights::Element>(low, high));
      }
    }
    if constexpr (kSumming == Summing::float16)
      sums = {sum_in_float16(weights, 0), sum_in_float16(weights, 1)};
    return sums;
  }

  PAGEWARP_DEVICE void set_biases() {
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      const float bias =
          reference_[r] == -INFINITY ? kBiasOfNoKeys : -reference_[r] * map_.outer_log2;
      bias_[r] = is_far(r) ? 0 : bias;
    }
    any_far_ = __any_sync(kWholeWarp, is_far(0) || is_far(1));
  }

  /// As `weigh`, after references have moved.
  template <int kKeys, class Weights>
  PAGEWARP_DEVICE PerRow<float> weigh_anew(Accumulator<kKeys>& scores, Weights& weights) {
    set_biases();
    if (any_far_) [[unlikely]] {
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        const float shift = is_far(r) ? reference_[r] : 0;
        PAGEWARP_UNROLL
        for (int c = 0; c < scores.kColumnsPerThread; ++c) scores(r, c) -= shift;
      }
    }
    return weigh(scores, weights);
  }

  PAGEWARP_DEVICE void add(const PerRow<float>& sums) {
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      sum_[r] += sums.of[r];
      ptx::pin(sum_[r]);  // Or the additions are put off until the sum is used.
    }
  }

  /// The bias is rounded, and its error enters every exponent: 2^-14 at `kMaxBias`, but an overflow
  /// for logits near 10^9. A row that far from 0 subtracts its reference first, which is exact.
  PAGEWARP_DEVICE bool is_far(int r) const {
    return (reference_[r] != -INFINITY) & (fabsf(reference_[r] * map_.outer_log2) > kMaxBias);
  }

  const LogitMap& map_;
  float reference_[kRowsPerThread];
  float bias_[kRowsPerThread];
  float sum_[kRowsPerThread];  ///< Over this thread's columns only.
  bool any_far_;
};

}  // namespace pagewarp::gpu
