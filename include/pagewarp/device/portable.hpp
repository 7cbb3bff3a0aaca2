// What lets index arithmetic compile for both the host and the device.
#pragma once

#ifdef __CUDACC__
#define PAGEWARP_HOST_DEVICE __host__ __device__ __forceinline__
#define PAGEWARP_DEVICE __device__ __forceinline__
#define PAGEWARP_UNROLL _Pragma("unroll")
#else
#define PAGEWARP_HOST_DEVICE inline
#endif

namespace pagewarp {

// std::min and its kin are host functions unless the user passes --expt-relaxed-constexpr.
PAGEWARP_HOST_DEVICE constexpr int lesser(int a, int b) { return a < b ? a : b; }
PAGEWARP_HOST_DEVICE constexpr int greater(int a, int b) { return a < b ? b : a; }
PAGEWARP_HOST_DEVICE constexpr int clamped(int x, int low, int high) {
  return lesser(greater(x, low), high);
}
PAGEWARP_HOST_DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

/// The integers from `begin` up to, and not including, `end`.
struct Range {
  int begin;
  int end;

  PAGEWARP_HOST_DEVICE constexpr int size() const { return end - begin; }
  PAGEWARP_HOST_DEVICE constexpr bool empty() const { return end <= begin; }
  PAGEWARP_HOST_DEVICE constexpr bool contains(int i) const { return begin <= i && i < end; }
};

}  // namespace pagewarp
