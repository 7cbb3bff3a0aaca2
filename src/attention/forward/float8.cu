#include "attention/forward/kernel.cuh"

namespace pagewarp::gpu::fwd {

void launch_float8(const Problem& problem, const Choice& choice, const DevicePlan& plan,
                   cudaStream_t stream) {
  launch<Fp8>(problem, choice, plan, stream);
}

}  // namespace pagewarp::gpu::fwd
