#include "moe/sm90/tiled/kernel.cuh"

namespace pagewarp::experts::tiled {

void launch_input_gradient(const Product& product, const GateBackward& gate, const Places& places,
                           const Site& site) {
  launch_16_bits<Pass::input_gradient>(product, places, site, gate);
}

void launch_weight_gradient(const Product& product, const Places& places, const Site& site) {
  launch_16_bits<Pass::weight_gradient>(product, places, site);
}

}  // namespace pagewarp::experts::tiled
