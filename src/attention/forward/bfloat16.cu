#include "attention/forward/kernel.cuh"

namespace pagewarp::gpu::fwd {

void launch_bfloat16(const Problem& problem, const Choice& choice, const DevicePlan& plan,
                     cudaStream_t stream) {
  launch<__nv_bfloat16>(problem, choice, plan, stream);
}

}  // namespace pagewarp::gpu::fwd
