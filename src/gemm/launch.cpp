// Stands where the grouped product's kernel will: it refuses every call.
#include "gemm/launch.hpp"

#include "runtime/refuse.hpp"

namespace pagewarp::gpu {

size_t grouped_mm_workspace_bytes() { return 0; }

void grouped_mm(const gemm::Problem& /*problem*/, const Launch& /*launch*/) {
  refuse("a is on a CUDA device, where the grouped product has no kernel yet; expected the CPU");
}

}  // namespace pagewarp::gpu
