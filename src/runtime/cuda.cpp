#include "runtime/cuda.hpp"

#include <array>
#include <stdexcept>
#include <string>
#include <utility>

#include "runtime/refuse.hpp"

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
  // A thread's first call also gives it the context that the driver's own functions need.
  thread_local bool has_context = false;
  if (earlier_ != wanted_ || !has_context) check(cudaSetDevice(wanted_), "selecting the device");
  has_context = earlier_ == wanted_;
}

CurrentDevice::~CurrentDevice() {
  if (earlier_ != wanted_) cudaSetDevice(earlier_);
}

Hardware hopper_hardware(Device device) {
  thread_local std::pair<Device, Hardware> last{kCpu, {}};
  if (last.first == device) return last.second;

  int devices = 0;
  check(cudaGetDeviceCount(&devices), "looking for a GPU");
  if (device >= devices) {
    refuse("the tensors are on cuda:", device, ", but the last GPU is cuda:", devices - 1);
  }

  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor, device);
  if (major != 9 || minor != 0) {
    refuse("the tensors are on cuda:", device, ", of compute capability ", major, ".", minor,
           "; pagewarp needs a Hopper GPU (9.0) or CPU tensors");
  }
  const Hardware hardware{.sms = attribute(cudaDevAttrMultiProcessorCount, device),
                          .l2_bytes = attribute(cudaDevAttrL2CacheSize, device)};
  last = {device, hardware};
  return hardware;
}

Hardware hardware_for(const Launch& launch) {
  const Hardware hardware = hopper_hardware(launch.device);
  if (launch.sm_margin >= hardware.sms) {
    refuse("sm_margin is ", launch.sm_margin, "; it must be less than the GPU's ", hardware.sms,
           " SMs");
  }
  return hardware;
}

Submission submission_to(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &capture), "asking about the stream");
  return capture == cudaStreamCaptureStatusNone ? Submission::eager : Submission::captured;
}

void copy_to_host(void* host, const void* source, size_t row_bytes, size_t rows,
                  size_t stride_bytes, const Launch& launch) {
  hopper_hardware(launch.device);
  const CurrentDevice current(launch.device);
  auto* stream = static_cast<cudaStream_t>(launch.stream);

  if (submission_to(stream) == Submission::captured) {
    refuse(
        "validate (or PAGEWARP_VALIDATE) is on while the stream captures a CUDA graph; validation "
        "synchronises, so it needs an eager call");
  }
  check(cudaMemcpy2DAsync(host, row_bytes, source, stride_bytes, row_bytes, rows,
                          cudaMemcpyDeviceToHost, stream),
        "copying indices to validate them");
  check(cudaStreamSynchronize(stream), "waiting for the indices to validate");
}

void SharedMemoryLimit::raise(const void* kernel, size_t bytes) {
  Device device = 0;
  check(cudaGetDevice(&device), "reading the current device");
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if ((devices_.load(std::memory_order_acquire) & bit) != 0) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(bytes)),
        "reserving shared memory");
  devices_.fetch_or(bit, std::memory_order_release);
}

void detail::launch_dependent(const void* kernel, const Grid& grid, void** arguments,
                              cudaStream_t stream) {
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
