// A row's attention over some of its keys: how two such states fold into one, and how one finishes.
//
// A consumer that folds as it goes and a merge must round alike here, or a row's bits would depend
// on which of them folded it. So no product is left for the compiler to fuse or not.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "attention/problem/problem.hpp"
#include "attention/schedule/schedule.hpp"
#include "attention/sm90/common/either_16.cuh"
#include "pagewarp/device/ptx.cuh"

namespace pagewarp::gpu {

PAGEWARP_DEVICE float natural_exp(float x) { return ptx::exp2(x * std::numbers::log2e_v<float>); }

PAGEWARP_DEVICE float plus_natural_log(float addend, float x) {
  return fmaf(ptx::log2(x), std::numbers::ln2_v<float>, addend);
}

/// Joins the sums of some keys with those of later ones, at the greater of their references.
class Fold {
 public:
  PAGEWARP_DEVICE Fold(float earlier_reference, float later_reference) {
    const float reference = fmaxf(earlier_reference, later_reference);
    // The test also covers two references of -inf.
    const auto weight = [&](float own) {
      return own == reference ? 1 : natural_exp(own - reference);
    };
    earlier_weight_ = weight(earlier_reference);
    later_weight_ = weight(later_reference);
  }

  PAGEWARP_DEVICE float operator()(float earlier, float later) const {
    return fmaf(earlier, earlier_weight_, __fmul_rn(later, later_weight_));
  }

  PAGEWARP_DEVICE float4 operator()(float4 earlier, float4 later) const {
    const Fold& fold = *this;
    return {fold(earlier.x, later.x), fold(earlier.y, later.y), fold(earlier.z, later.z),
            fold(earlier.w, later.w)};
  }

 private:
  float earlier_weight_;
  float later_weight_;
};

/// A row's sum of exp(logit), as `sum * exp(reference)`. The sum is 0 if the row saw no key.
struct alignas(8) RowTotal {
  float reference;
  float sum;

  PAGEWARP_DEVICE static RowTotal of_no_keys() { return {-INFINITY, 0}; }

  /// Takes in the total of earlier keys, and returns what does the same for the row's sums.
  PAGEWARP_DEVICE Fold follow(RowTotal earlier) {
    const Fold fold(earlier.reference, reference);
    *this = {fmaxf(earlier.reference, reference), fold(earlier.sum, sum)};
    return fold;
  }
};

/// The array of states: a row's unnormalised sums, then its total.
struct States {
  float* data;
  int stride;
  int width;

  static States of(const Problem& problem, float* data) {
    return {data, state_floats(problem), problem.v.width};
  }

  PAGEWARP_DEVICE float* sums(int state) const { return data + int64_t{state} * stride; }
  PAGEWARP_DEVICE float2* total(int state) const {
    return reinterpret_cast<float2*>(sums(state) + width);
  }
  PAGEWARP_DEVICE RowTotal read_total(int state) const {
    const float2 pair = *total(state);
    return {pair.x, pair.y};
  }
};

template <class T>
PAGEWARP_DEVICE float sink_of(const Problem& problem, int head) {
  return problem.sinks_dtype == DType::float32
             ? static_cast<const float*>(problem.sinks)[head]
             : to_float(problem.dtype, static_cast<const T*>(problem.sinks)[head]);
}

struct RowResult {
  float factor;  ///< What normalises the row's sums; 0 for a row that comes out as zeros.
  float lse;
};

template <class T>
PAGEWARP_DEVICE RowResult finish_row(const Problem& problem, RowTotal total, int head) {
  const bool empty = total.sum == 0;
  float lse = plus_natural_log(total.reference, total.sum);
  if (problem.sinks != nullptr) {
    const float sink = sink_of<T>(problem, head);
    total.sum += natural_exp(sink - total.reference);
    const float both = plus_natural_log(fmaxf(lse, sink), 1 + natural_exp(-fabsf(lse - sink)));
    lse = empty ? sink : both;
  }
  return {empty ? 0 : ptx::reciprocal(total.sum), lse};
}

}  // namespace pagewarp::gpu
