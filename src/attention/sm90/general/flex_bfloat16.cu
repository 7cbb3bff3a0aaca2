#include "attention/sm90/general/kernel.cuh"

namespace pagewarp::gpu::fwd::general {

void launch_flex_bfloat16(const Call& call) { launch<__nv_bfloat16, Unit::flex>(call); }

}  // namespace pagewarp::gpu::fwd::general
