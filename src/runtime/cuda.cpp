#include "runtime/cuda.hpp"

#include <cudaTypedefs.h>

#include <array>
#include <map>
#include <stdexcept>
#include <string>

#include "runtime/refuse.hpp"

namespace pagewarp::gpu {
namespace {

int attribute(cudaDeviceAttr name, Device device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "reading the device's properties");
  return value;
}

/// Found through the runtime, so that nothing links to the driver's library.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;  // NOLINT(misc-const-correctness): written through its address
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "looking for a function of the driver");
  return reinterpret_cast<Function>(function);
}

/// The runtime knows devices only.
struct Contexts {
  PFN_cuCtxGetCurrent_v4000 get_current = driver_function<decltype(get_current)>("cuCtxGetCurrent");
  PFN_cuCtxSetCurrent_v4000 set_current = driver_function<decltype(set_current)>("cuCtxSetCurrent");
  PFN_cuCtxGetId_v12000 get_id = driver_function<decltype(get_id)>("cuCtxGetId");
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

}  // namespace

void check(cudaError_t result, const char* doing) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Reported here, so that it does not surface again in the caller's code.
  throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " +
                           cudaGetErrorString(result));
}

CurrentDevice::CurrentDevice(Device device) {
  Device current = 0;
  check(cudaGetDevice(&current), "reading the current device");
  CUcontext context = nullptr;
  contexts().get_current(&context);
  // Selecting a device makes its primary context current, in place of any that the caller chose.
  if (context != nullptr && current == device) return;
  check(cudaSetDevice(device), "selecting the device");
  if (current != device) earlier_ = {.device = current, .context = context};
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has already found the functions
CurrentDevice::~CurrentDevice() {
  if (earlier_.context != nullptr) {
    contexts().set_current(earlier_.context);
  } else if (earlier_.device != kCpu) {
    cudaSetDevice(earlier_.device);
  }
}

Hardware hopper_hardware(Device device) {
  thread_local std::map<Device, Hardware> known;  // Asking for a clock can take a millisecond.
  if (const auto found = known.find(device); found != known.end()) return found->second;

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
  const int transfers_per_us = 2 * attribute(cudaDevAttrMemoryClockRate, device) / 1000;
  const int bus_bytes = attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8;
  return known[device] = {.sms = attribute(cudaDevAttrMultiProcessorCount, device),
                          .l2_bytes = attribute(cudaDevAttrL2CacheSize, device),
                          .hbm_gb_per_s = transfers_per_us * bus_bytes / 1000};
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

void zero_rows(void* target, size_t row_bytes, size_t rows, size_t stride_bytes,
               const Launch& launch) {
  hardware_for(launch);
  const CurrentDevice current(launch.device);
  auto* stream = static_cast<cudaStream_t>(launch.stream);
  check(rows == 1 || stride_bytes == row_bytes
            ? cudaMemsetAsync(target, 0, rows * row_bytes, stream)
            : cudaMemset2DAsync(target, stride_bytes, 0, row_bytes, rows, stream),
        "writing zeros");
}

void SharedMemoryLimit::raise(const void* kernel, size_t bytes) {
  unsigned long long context = 0;  // Unlike its address, a context's id is never used again.
  const bool known = contexts().get_id(nullptr, &context) == CUDA_SUCCESS;
  std::atomic<uint64_t>& slot = raised_in_[context % raised_in_.size()];
  if (known && slot.load(std::memory_order_acquire) == context + 1) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(bytes)),
        "reserving shared memory");
  slot.store(context + 1, std::memory_order_release);
}

void detail::launch_dependent(const void* kernel, const Grid& grid, void** arguments,
                              cudaStream_t stream) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.ctas),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = grid.cluster_size > 1 ? 2U : 1U};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace pagewarp::gpu
