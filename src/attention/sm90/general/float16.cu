#include "attention/sm90/general/kernel.cuh"

namespace pagewarp::gpu::fwd::general {

void launch_float16(const Call& call) { launch<__half, Unit::ordinary>(call); }

}  // namespace pagewarp::gpu::fwd::general
