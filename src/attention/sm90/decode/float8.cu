#include "attention/sm90/decode/kernel.cuh"

namespace pagewarp::gpu::fwd::decode {

void launch_float8(const Call& call, const Cascade& cascade) { launch<Fp8>(call, cascade); }

}  // namespace pagewarp::gpu::fwd::decode
