// The state of the segments (schedule/segments.hpp) that a consumer has finished within one item.
// It lies in local memory, so it takes no registers and no workspace.
#pragma once

#include "attention/sm90/common/output.cuh"
#include "pagewarp/device/fragment.cuh"

namespace pagewarp::gpu {

struct SegmentPlace {
  bool opens_item;
  bool closes_item;
};

/// Make it a variable of its own. As a member it would take its whole object out of the registers.
/// No product may be in flight during a call.
template <int kWidth>
class EarlierSegments {
 public:
  /// Puts all that came before a segment in front of its state: the item's earlier segments, or the
  /// prior state. The result is set aside if the item goes on.
  template <int kFirstColumn>
  PAGEWARP_DEVICE void join(const Problem& problem, const States& states, const WorkItem& item,
                            int first_row, SegmentPlace place, Accumulator<kWidth>& sums,
                            PerRow<RowTotal>& totals) {
    if (first_row + fresh_fragment_row(0) < item.used_rows(problem)) {
      if (!place.opens_item) {
        fold_into(sums, totals);
      } else if (item.prior_state != kNoState) {
        fold_prior_states<kFirstColumn>(problem, states, item, first_row, sums, totals);
      }
      if (!place.closes_item) set_aside(sums, totals);
    }
    __syncwarp();
  }

  PAGEWARP_DEVICE void set_aside(const Accumulator<kWidth>& sums, const PerRow<RowTotal>& totals) {
    float4* quads = home();
    PAGEWARP_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      quads[i] = {sums(0, 2 * i), sums(0, 2 * i + 1), sums(1, 2 * i), sums(1, 2 * i + 1)};
    }
    const auto& [upper, lower] = totals.of;
    quads[kQuads] = {upper.reference, upper.sum, lower.reference, lower.sum};
  }

  /// Puts what was set aside in front of the next segment's state.
  PAGEWARP_DEVICE void fold_into(Accumulator<kWidth>& sums, PerRow<RowTotal>& totals) {
    const float4* quads = home();
    const float4 earlier_totals = quads[kQuads];
    const Fold upper = totals.of[0].follow({earlier_totals.x, earlier_totals.y});
    const Fold lower = totals.of[1].follow({earlier_totals.z, earlier_totals.w});
    FoldThrottle<kWidth> throttle;
    PAGEWARP_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      const auto [x, y, z, w] = (quads + throttle.zero())[i];
      throttle.note(sums(0, 2 * i) = upper(x, sums(0, 2 * i)));
      throttle.note(sums(0, 2 * i + 1) = upper(y, sums(0, 2 * i + 1)));
      throttle.note(sums(1, 2 * i) = lower(z, sums(1, 2 * i)));
      throttle.note(sums(1, 2 * i + 1) = lower(w, sums(1, 2 * i + 1)));
    }
  }

 private:
  static constexpr int kQuads = Accumulator<kWidth>::kValues / 4;

  /// The offset is 0. If the compiler knew that, it would move the array into registers.
  PAGEWARP_DEVICE float4* home() { return quads_ + blockIdx.z; }

  float4 quads_[kQuads + 1];
};

}  // namespace pagewarp::gpu
