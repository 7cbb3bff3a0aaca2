// What every GPU test needs: a reason to skip, device arrays, and a launch that cannot hang the
// run.
#pragma once

#include <cuda_runtime.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "pagewarp/device/warp.cuh"

namespace pagewarp::test {

/// NaN in both bf16 and fp16.
inline constexpr uint16_t kPoison = 0xFFFF;

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

class HopperTest : public testing::Test {
 protected:
  void SetUp() override {
    int major = 0;
    const cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
    if (error != cudaSuccess) GTEST_SKIP() << "needs a Hopper GPU: " << cudaGetErrorString(error);
    if (major != 9) GTEST_SKIP() << "needs a Hopper GPU, not compute capability " << major;
  }
};

template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(const std::vector<T>& host) : DeviceArray(host.size()) {
    if (size_ == 0) return;
    check(cudaMemcpy(data_, host.data(), size_ * sizeof(T), cudaMemcpyHostToDevice));
  }

  /// Every bit is set: NaN, or -1.
  explicit DeviceArray(size_t size) : size_(size) {
    if (size == 0) return;
    check(cudaMalloc(&data_, size * sizeof(T)));
    check(cudaMemset(data_, 0xFF, size * sizeof(T)));
  }

  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  /// Null if the array is empty.
  T* data() const { return data_; }

  std::vector<T> to_host() const {
    std::vector<T> host(size_);
    check(cudaMemcpy(host.data(), data_, size_ * sizeof(T), cudaMemcpyDeviceToHost));
    return host;
  }

 private:
  T* data_ = nullptr;
  size_t size_;
};

/// A barrier that never completes spins for ever, and only the end of the process stops it.
inline void finish_or_exit() {
  constexpr int kPatienceMilliseconds = 10'000;
  for (int waited = 0; waited < kPatienceMilliseconds; ++waited) {
    const cudaError_t state = cudaStreamQuery(nullptr);
    if (state != cudaErrorNotReady) return check(state);
    usleep(1000);
  }
  ADD_FAILURE() << "the kernel hangs";
  std::fflush(stdout);
  std::_Exit(EXIT_FAILURE);
}

/// A grid of one cluster.
struct Cluster {
  int ctas = 1;
  int threads = kWarpThreads;
  int shared_bytes = 0;
};

/// Launches `kernel`, and waits for it.
template <class... Parameters, class... Arguments>
void run(void (*kernel)(Parameters...), Cluster cluster, const Arguments&... arguments) {
  cudaLaunchAttribute dimension{};
  dimension.id = cudaLaunchAttributeClusterDimension;
  dimension.val.clusterDim = {static_cast<unsigned>(cluster.ctas), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = cluster.ctas;
  config.blockDim = cluster.threads;
  config.dynamicSmemBytes = cluster.shared_bytes;
  config.attrs = &dimension;
  config.numAttrs = 1;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             cluster.shared_bytes));
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
  finish_or_exit();
}

/// The CTA's dynamic shared memory, every byte of it poisoned. The whole CTA must call it.
template <class Shared>
PAGEWARP_DEVICE Shared& poisoned_shared_memory() {
  extern __shared__ __align__(1024) uint16_t shared_words[];
#pragma unroll 1
  for (size_t i = threadIdx.x; i < sizeof(Shared) / sizeof(uint16_t); i += blockDim.x) {
    shared_words[i] = kPoison;
  }
  // Or these stores could land after what TMA writes to the same place.
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
  __syncthreads();
  return *reinterpret_cast<Shared*>(shared_words);
}

}  // namespace pagewarp::test
