#include "attention/prefill/kernel.cuh"

namespace pagewarp::gpu::prefill {

void launch_float16(const Problem& problem, const Choice& choice, const DevicePlan& plan,
                    cudaStream_t stream) {
  launch<__half>(problem, choice, plan, stream);
}

}  // namespace pagewarp::gpu::prefill
