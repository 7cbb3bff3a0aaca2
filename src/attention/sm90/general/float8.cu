#include "attention/sm90/general/kernel.cuh"

namespace pagewarp::gpu::fwd::general {

void launch_float8(const Call& call) {
  call.problem.fp8_queries ? launch<Fp8, Unit::fp8>(call) : launch<__half, Unit::fp8>(call);
}

}  // namespace pagewarp::gpu::fwd::general
