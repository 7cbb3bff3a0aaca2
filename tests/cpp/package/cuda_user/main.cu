// A user's CUDA program: the installed headers compile in a kernel, and the C++ API links. It
// launches nothing, so it needs no GPU.
#include <pagewarp/attention.hpp>
#include <pagewarp/build_info.hpp>
#include <pagewarp/device/sequence_extents.hpp>

__global__ void read_lengths(pagewarp::SequenceExtents extents, int* lengths) {
  lengths[threadIdx.x] = extents[static_cast<int>(threadIdx.x)].length;
}

int main() {
  using namespace pagewarp;
  alignas(16) const float token[8] = {1, 2, 3, 4, 5, 6, 7, 8};
  alignas(16) float out[8] = {};
  const Tensor input = Tensor::contiguous(token, DType::float32, kCpu, {1, 1, 1, 8});
  attention({.q = input,
             .k = input,
             .v = input,
             .out = Tensor::contiguous(out, DType::float32, kCpu, {1, 1, 1, 8})});
  return built_with_cuda() && out[7] == token[7] ? 0 : 1;
}
