// Strips in global memory, moved by the widest accesses that the contract's alignment allows.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "rowwise/problem/strip.hpp"

namespace pagewarp::gpu {

/// The `Memory` of strip.hpp.
class GlobalMemory {
 public:
  template <int N>
  static PAGEWARP_DEVICE Floats<N> read(const char* source, DType dtype) {
    if (dtype == DType::bfloat16) return read_as<__nv_bfloat16, N>(source);
    return dtype == DType::float16 ? read_as<__half, N>(source) : read_as<float, N>(source);
  }

  static PAGEWARP_DEVICE void write(char* target, DType dtype, const Strip& strip) {
    if (dtype == DType::bfloat16) {
      write_as<__nv_bfloat16>(target, strip);
    } else if (dtype == DType::float16) {
      write_as<__half>(target, strip);
    } else {
      write_as<float>(target, strip);
    }
  }

  /// Only to a cache, which on a GPU is never float32.
  static PAGEWARP_DEVICE void write_first(char* target, DType dtype, const Strip& strip,
                                          int columns) {
    PAGEWARP_UNROLL
    for (int i = 0; i < kStripColumns; ++i) {
      const uint16_t bits = dtype == DType::bfloat16
                                ? __bfloat16_as_ushort(__float2bfloat16(strip.at[i]))
                                : __half_as_ushort(__float2half(strip.at[i]));
      if (i < columns) reinterpret_cast<uint16_t*>(target)[i] = bits;
    }
  }

  static PAGEWARP_DEVICE void write_fp8(char* target, const Strip& strip) {
    using Pairs = Vector<__nv_fp8x2_storage_t, kStripColumns / 2>;
    Pairs pairs;
    PAGEWARP_UNROLL
    for (int i = 0; i < kStripColumns / 2; ++i) {
      const float2 pair{strip.at[2 * i], strip.at[2 * i + 1]};
      pairs.at[i] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
    }
    *reinterpret_cast<Pairs*>(target) = pairs;
  }

  /// Only new tokens are copied, and on a GPU they are never float32.
  static PAGEWARP_DEVICE void copy(char* target, const char* source, DType dtype) {
    if (dtype == DType::float8_e4m3) {
      *reinterpret_cast<uint2*>(target) = *reinterpret_cast<const uint2*>(source);
    } else {
      *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(source);
    }
  }

 private:
  template <class Element, int N>
  struct alignas(lesser(N * sizeof(Element), 16)) Vector {
    Element at[N];
  };

  template <class Element, int N>
  static PAGEWARP_DEVICE Floats<N> read_as(const char* source) {
    const auto vector = *reinterpret_cast<const Vector<Element, N>*>(source);
    Floats<N> floats;
    PAGEWARP_UNROLL
    for (int i = 0; i < N; ++i) floats.at[i] = static_cast<float>(vector.at[i]);
    return floats;
  }

  template <class Element>
  static PAGEWARP_DEVICE void write_as(char* target, const Strip& strip) {
    Vector<Element, kStripColumns> vector;
    PAGEWARP_UNROLL
    for (int i = 0; i < kStripColumns; ++i) vector.at[i] = static_cast<Element>(strip.at[i]);
    *reinterpret_cast<Vector<Element, kStripColumns>*>(target) = vector;
  }
};

}  // namespace pagewarp::gpu
