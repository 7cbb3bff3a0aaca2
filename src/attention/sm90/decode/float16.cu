#include "attention/sm90/decode/kernel.cuh"

namespace pagewarp::gpu::fwd::decode {

void launch_float16(const Call& call, const Cascade& cascade) { launch<__half>(call, cascade); }

}  // namespace pagewarp::gpu::fwd::decode
