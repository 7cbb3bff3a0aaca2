#include "attention/sm90/general/kernel.cuh"

namespace pagewarp::gpu::fwd::general {

void launch_bfloat16(const Call& call) { launch<__nv_bfloat16, Unit::ordinary>(call); }

}  // namespace pagewarp::gpu::fwd::general
