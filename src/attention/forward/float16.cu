#include "attention/forward/kernel.cuh"

namespace pagewarp::gpu::fwd {

void launch_float16(const Problem& problem, const Choice& choice, const DevicePlan& plan,
                    cudaStream_t stream) {
  launch<__half>(problem, choice, plan, stream);
}

}  // namespace pagewarp::gpu::fwd
