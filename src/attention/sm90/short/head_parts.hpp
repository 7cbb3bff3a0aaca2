// The grid of the forward pass over short sequences. A CTA takes one tile through a few KV heads,
// which spreads the cost of its start. But the SMs would then finish far apart, so the last tiles
// have a CTA for each head. Heads vary fastest, since a token's lie side by side.
#pragma once

#include "pagewarp/device/divisor.hpp"
#include "pagewarp/device/portable.hpp"

namespace pagewarp::gpu::short_seq {

class HeadParts {
 public:
  /// The GPU holds `resident_ctas` at once.
  HeadParts(int tiles, int heads, int resident_ctas) : tiles_(tiles), heads_(heads) {
    constexpr int kLeastRounds = 4;
    constexpr int kMostHeads = 4;
    const int most = clamped(tiles * heads / (kLeastRounds * resident_ctas), 1, kMostHeads);
    parts_ = Divisor(ceil_div(heads, most));
    part_heads_ = ceil_div(heads, parts_.value());
    early_tiles_ = tiles - resident_ctas * (part_heads_ - 1) / heads;
  }

  int ctas() const { return early_ctas() + (tiles_ - early_tiles_) * heads_.value(); }

  PAGEWARP_HOST_DEVICE int tile_of(int cta) const {
    const int late = cta - early_ctas();
    return late < 0 ? parts_.quotient(cta) : early_tiles_ + heads_.quotient(late);
  }

  PAGEWARP_HOST_DEVICE Range heads_of(int cta) const {
    const int late = cta - early_ctas();
    const int first = late < 0 ? parts_.remainder(cta) * part_heads_ : heads_.remainder(late);
    return {first, lesser(first + (late < 0 ? part_heads_ : 1), heads_.value())};
  }

 private:
  PAGEWARP_HOST_DEVICE int early_ctas() const { return early_tiles_ * parts_.value(); }

  int tiles_;
  Divisor heads_;
  Divisor parts_;  ///< Of an early tile's heads.
  int part_heads_;
  int early_tiles_;
};

}  // namespace pagewarp::gpu::short_seq
