#include "moe/sm90/tiled/kernel.cuh"

namespace pagewarp::experts::tiled {

void launch_4_bits(const Product& product, const Places& places, const Site& site) {
  product.format == WeightFormat::mxfp4
      ? launch_config<Config<__nv_bfloat16, WeightFormat::mxfp4>>(product, places, site)
      : launch_config<Config<__nv_bfloat16, WeightFormat::int4>>(product, places, site);
}

}  // namespace pagewarp::experts::tiled
