#include "attention/sm90/general/kernel.cuh"

namespace pagewarp::gpu::fwd::general {

void launch_flex_float16(const Call& call) { launch<__half, Unit::flex>(call); }

}  // namespace pagewarp::gpu::fwd::general
