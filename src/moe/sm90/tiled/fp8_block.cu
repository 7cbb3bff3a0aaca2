#include "moe/sm90/tiled/kernel.cuh"

namespace pagewarp::experts::tiled {

void launch_fp8_block(const Product& product, const Places& places, const Site& site) {
  launch_config<Config<__nv_bfloat16, WeightFormat::fp8_block>>(product, places, site);
}

}  // namespace pagewarp::experts::tiled
