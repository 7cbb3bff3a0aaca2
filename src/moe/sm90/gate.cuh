// The activation between the two products, and its derivative. `Gate` has the formula.
#pragma once

#include "moe/problem/problem.hpp"
#include "pagewarp/device/ptx.cuh"

namespace pagewarp::experts {

/// A gate at one pair of sums.
class GateAt {
 public:
  PAGEWARP_DEVICE GateAt(const Gate& gate, float g, float u)
      : gate_(gate),
        clamps_g_(g > gate.limit),
        clamps_u_(fabsf(u) > gate.limit),
        g_(ptx::min_or_nan(g, gate.limit)),
        up_(ptx::limit_magnitude(u, gate.limit) + gate.offset),
        // One special function, where an exponential and a reciprocal are two.
        tanh_(ptx::tanh(0.5F * g_ * fmaf(gate.cubic * g_, g_, gate.slope))) {}

  PAGEWARP_DEVICE float value() const { return gated() * up_; }

  PAGEWARP_DEVICE float by_g() const {
    const float sigmoid = fmaf(0.5F, tanh_, 0.5F);
    const float slope = fmaf(3 * gate_.cubic * g_, g_, gate_.slope);
    return clamps_g_ ? 0 : fmaf(gated() * (1 - sigmoid), slope, sigmoid) * up_;
  }

  PAGEWARP_DEVICE float by_u() const { return clamps_u_ ? 0 : gated(); }

 private:
  PAGEWARP_DEVICE float gated() const { return fmaf(0.5F * g_, tanh_, 0.5F * g_); }

  const Gate& gate_;
  bool clamps_g_;
  bool clamps_u_;
  float g_;
  float up_;
  float tanh_;
};

}  // namespace pagewarp::experts
