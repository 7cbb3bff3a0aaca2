#include "attention/sm90/decode/kernel.cuh"

namespace pagewarp::gpu::fwd::decode {

void launch_bfloat16(const Call& call, const Cascade& cascade) {
  launch<__nv_bfloat16>(call, cascade);
}

}  // namespace pagewarp::gpu::fwd::decode
