#include "runtime/cuda.hpp"

#include <array>
#include <stdexcept>
#include <string>

namespace pagewarp::gpu {
namespace {

int attribute(cudaDeviceAttr name, Device device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "reading the device's properties");
  return value;
}

}  // namespace

void check(cudaError_t result, const char* doing) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so that it does not surface again in the caller's code.
  throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " +
                           cudaGetErrorString(result));
}

CurrentDevice::CurrentDevice(Device device) : wanted_(device) {
  check(cudaGetDevice(&earlier_), "reading the current device");
  // Also when it is current already: this gives a new thread the context that the driver needs.
  check(cudaSetDevice(wanted_), "selecting the device");
}

CurrentDevice::~CurrentDevice() {
  if (earlier_ != wanted_) cudaSetDevice(earlier_);
}

Hardware hopper_hardware(Device device) {
  int devices = 0;
  check(cudaGetDeviceCount(&devices), "looking for a GPU");
  const auto refuse = [device](const std::string& reason) {
    throw std::invalid_argument("the tensors are on cuda:" + std::to_string(device) + reason);
  };
  if (device >= devices) refuse(", but the last GPU is cuda:" + std::to_string(devices - 1));

  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor, device);
  if (major != 9 || minor != 0) {
    refuse(", of compute capability " + std::to_string(major) + "." + std::to_string(minor) +
           "; pagewarp needs a Hopper GPU (9.0) or CPU tensors");
  }
  return {.sms = attribute(cudaDevAttrMultiProcessorCount, device),
          .l2_bytes = attribute(cudaDevAttrL2CacheSize, device)};
}

void launch_dependent(const void* kernel, const Grid& grid, void** arguments, cudaStream_t stream) {
  if (grid.shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)),
          "reserving shared memory");
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster_ctas), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.ctas),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = grid.cluster_ctas > 1 ? 2U : 1U};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace pagewarp::gpu
