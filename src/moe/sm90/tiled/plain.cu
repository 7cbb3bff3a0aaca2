#include "moe/sm90/tiled/kernel.cuh"

namespace pagewarp::experts::tiled {

void launch_plain(const Product& product, const Places& places, const Site& site) {
  // A gather's small writes slow the products down, and the wider tile has half as many for each.
  // From this depth on, that gains more than a bare epilogue loses.
  constexpr int kLeastCooperativeDepth = 2048;
  using Wide = Config<__nv_bfloat16, WeightFormat::plain>;
  const bool cooperates = places.token_at != nullptr &&
                          product.weights.depth >= kLeastCooperativeDepth &&
                          product.weights.half_rows % Wide::kTileFeatures == 0;
  cooperates ? launch_16_bits<Pass::forward, Schedule::cooperative>(product, places, site)
             : launch_16_bits<Pass::forward>(product, places, site);
}

}  // namespace pagewarp::experts::tiled
