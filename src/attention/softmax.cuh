// The online softmax of a thread's two rows.
//
// Weights are taken relative to a reference score that follows the row's maximum lazily: it moves
// only when a weight would pass 2^8. After the first block that is rare, so most blocks need no
// shuffle and no rescaling of the output. Each row decides for itself, and the warp votes only to
// skip work, so a row's bits never depend on its neighbours.
#pragma once

#include <cmath>

#include "attention/logits.hpp"
#include "attention/row_state.cuh"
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
    if (!needed) return;
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      PAGEWARP_UNROLL
      for (int c = 0; c < output.kColumnsPerThread; ++c) output(r, c) *= factors.of[r];
    }
  }
};

/// The whole warp makes each call.
class Softmax {
 public:
  PAGEWARP_DEVICE explicit Softmax(const LogitMap& map) : map_(map) {}

  /// Begins new rows: turns the scores of their first block into weights, in place.
  template <int kKeys>
  PAGEWARP_DEVICE void start(Accumulator<kKeys>& scores) {
    const PerRow<float> peaks = own_peaks(scores);
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      reference_[r] = quad_max(peaks.of[r]);
      sum_[r] = 0;
    }
    derive_biases();
    weigh(scores);
  }

  /// The same for a later block.
  template <int kKeys>
  [[nodiscard]] PAGEWARP_DEVICE Rescale update(Accumulator<kKeys>& scores) {
    const PerRow<float> peaks = own_peaks(scores);
    Rescale rescale;
    rescale.needed = __any_sync(kWholeWarp, outgrows(0, peaks.of[0]) || outgrows(1, peaks.of[1]));
    if (rescale.needed) {
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        const float peak = quad_max(peaks.of[r]);
        if (outgrows(r, peak)) {
          rescale.factors.of[r] = ptx::exp2((reference_[r] - peak) * map_.outer_log2);
          reference_[r] = peak;
        }
        sum_[r] *= rescale.factors.of[r];
      }
      derive_biases();
    }
    weigh(scores);
    return rescale;
  }

  PAGEWARP_DEVICE PerRow<RowTotal> totals() const {
    return {{{__fmul_rn(reference_[0], map_.outer), quad_sum(sum_[0])},
             {__fmul_rn(reference_[1], map_.outer), quad_sum(sum_[1])}}};
  }

 private:
  static constexpr float kMaxWeightLog2 = 8;
  static constexpr float kMaxBias = 1024;

  template <int kKeys>
  PAGEWARP_DEVICE void weigh(Accumulator<kKeys>& scores) {
    if (any_far_) {
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        const float shift = is_far(r) ? reference_[r] : 0;
        PAGEWARP_UNROLL
        for (int c = 0; c < scores.kColumnsPerThread; ++c) scores(r, c) -= shift;
      }
    }
    PAGEWARP_UNROLL
    for (int c = 0; c < scores.kColumnsPerThread; ++c) {
      PAGEWARP_UNROLL
      for (int r = 0; r < kRowsPerThread; ++r) {
        scores(r, c) = ptx::exp2(fmaf(scores(r, c), map_.outer_log2, bias_[r]));
        sum_[r] += scores(r, c);
      }
    }
    // Or the compiler puts the additions off until the sum is used, and keeps every weight for
    // them.
    ptx::pin(sum_[0]);
    ptx::pin(sum_[1]);
  }

  /// False when both are -inf, as in a row that has seen no key yet.
  PAGEWARP_DEVICE bool outgrows(int r, float peak) const {
    return (peak - reference_[r]) * map_.outer_log2 > kMaxWeightLog2;
  }

  /// The bias is rounded, and its error enters every exponent: 2^-14 at `kMaxBias`, but an overflow
  /// for logits near 10^9. A row that far from 0 subtracts its reference first, which is exact.
  PAGEWARP_DEVICE bool is_far(int r) const {
    return (reference_[r] != -INFINITY) & (fabsf(reference_[r] * map_.outer_log2) > kMaxBias);
  }

  PAGEWARP_DEVICE void derive_biases() {
    PAGEWARP_UNROLL
    for (int r = 0; r < kRowsPerThread; ++r) {
      const float bias = -reference_[r] * map_.outer_log2;
      bias_[r] = fabsf(bias) > kMaxBias ? 0 : bias;
    }
    any_far_ = __any_sync(kWholeWarp, is_far(0) || is_far(1));
  }

  const LogitMap& map_;
  float reference_[kRowsPerThread];
  float bias_[kRowsPerThread];
  float sum_[kRowsPerThread];  ///< Over this thread's columns only.
  bool any_far_;
};

}  // namespace pagewarp::gpu
