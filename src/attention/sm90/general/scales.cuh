// What a consumer's scores and output are multiplied by. With an FP8 cache that differs from item
// to item, and comes with the item's queries. Otherwise it stays in constant memory.
#pragma once

#include <type_traits>

#include "attention/sm90/common/params.cuh"
#include "attention/sm90/common/softmax.cuh"

namespace pagewarp::gpu::fwd::general {

class FixedScales {
 public:
  PAGEWARP_DEVICE explicit FixedScales(const Params& params) : logits_(params.logits) {}

  PAGEWARP_DEVICE void begin(const auto& /*shared*/, int /*consumer*/) {}
  PAGEWARP_DEVICE const LogitMap& logits() const { return logits_; }
  PAGEWARP_DEVICE float of_output() const { return 1; }
  PAGEWARP_DEVICE PerRow<float> query_divisors() const { return {1, 1}; }

 private:
  const LogitMap& logits_;
};

class Descales {
 public:
  PAGEWARP_DEVICE explicit Descales(const Params& /*params*/) {}

  /// Once an item's queries have come, and before they are released.
  PAGEWARP_DEVICE void begin(const auto& shared, int consumer) {
    scales_ = shared.scales[consumer];
  }

  /// After `begin`, if the rows' queries were divided. The whole warp makes the call.
  PAGEWARP_DEVICE void undo(PerRow<float> divisors) {
    divisors_ = divisors;
    const bool divided = __any_sync(kWholeWarp, (divisors.of[0] != 1) | (divisors.of[1] != 1));
    if (divided && scales_.logits.shape == LogitMap::Shape::none) {
      scales_.logits.shape = LogitMap::Shape::linear;
    }
  }

  PAGEWARP_DEVICE const LogitMap& logits() const { return scales_.logits; }
  PAGEWARP_DEVICE float of_output() const { return scales_.values; }
  PAGEWARP_DEVICE PerRow<float> query_divisors() const { return divisors_; }

 private:
  ItemScales scales_;
  PerRow<float> divisors_{1, 1};
};

template <class Config>
using Scales = std::conditional_t<Config::kFp8Cache, Descales, FixedScales>;

}  // namespace pagewarp::gpu::fwd::general
