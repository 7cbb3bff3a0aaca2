// The GPU back end of a build without the CUDA toolkit: it refuses every call.
#include "api/refuse.hpp"
#include "attention/forward.hpp"

namespace pagewarp::gpu {
namespace {

[[noreturn]] void refuse_cuda_tensor() {
  refuse(
      "q is on a CUDA device, but pagewarp was built without CUDA; expected a CPU tensor, or a "
      "build with the CUDA toolkit 13.0 or later");
}

}  // namespace

size_t forward_workspace_bytes(const Problem& /*problem*/) { refuse_cuda_tensor(); }

void forward(const Problem& /*problem*/, const Launch& /*launch*/) { refuse_cuda_tensor(); }

std::string describe_forward(const Problem& /*problem*/, const Launch& /*launch*/) {
  refuse_cuda_tensor();
}

void copy_to_host(void* /*host*/, const void* /*source*/, size_t /*row_bytes*/, size_t /*rows*/,
                  size_t /*stride_bytes*/, const Launch& /*launch*/) {
  refuse_cuda_tensor();
}

}  // namespace pagewarp::gpu
