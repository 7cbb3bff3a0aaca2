// ALiBi's bias, in the units of a shaped score. Both passes must round it alike.
#pragma once

#include <cmath>

#include "attention/problem/problem.hpp"
#include "attention/sm90/common/logits.hpp"

namespace pagewarp::gpu::flex {

class AlibiBias {
 public:
  PAGEWARP_DEVICE AlibiBias(const Problem& problem, const LogitMap& map, int entry, int head) {
    slope_ = __fdividef(-problem.alibi.slope(entry, head), map.outer);
  }

  PAGEWARP_DEVICE float added_to(float score, float distance) const {
    return fmaf(fabsf(distance), slope_, score);
  }

 private:
  float slope_;
};

}  // namespace pagewarp::gpu::flex
