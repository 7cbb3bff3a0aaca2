// 4-bit weights on their way from shared memory into the tensor cores' left operand, in registers.
// They become bfloat16 here, and are never stored that wide.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "moe/problem/packing.hpp"
#include "pagewarp/device/fragment.cuh"

namespace pagewarp::experts {

/// A warp has 16 rows by a chunk's columns. Register `4 * step + 2 * i + r` has pair i of the
/// thread's row r, in the step's 16 columns.
using Widened = RegisterTile<__nv_bfloat16, kChunkDepth>;

/// A small float's bits, put at the end of bfloat16's exponent, are its value times a tiny power of
/// two, subnormals included. For MXFP4, one product mends most of that and applies the scale. It
/// leaves the weights too small by 2 to this power, so that scales from 2^-61 to 2^65 fit, and the
/// epilogue makes up for it.
inline constexpr int kHeadroom = 64;

template <WeightFormat kFormat>
inline constexpr float kSumFactor =
    kFormat == WeightFormat::mxfp4 ? 2.0F * (1ULL << (kHeadroom - 1)) : 1;

namespace detail {

PAGEWARP_DEVICE __nv_bfloat162 as_pair(uint32_t bits) {
  return reinterpret_cast<const __nv_bfloat162&>(bits);
}

/// Pair `i` of a word of codes, without its scale.
template <WeightFormat kFormat>
PAGEWARP_DEVICE __nv_bfloat162 widen_codes(uint32_t word, int i) {
  constexpr uint32_t kBoth = 0x00010001;
  if constexpr (kFormat == WeightFormat::int4) {
    // Under the exponent of 128, the mantissa counts in ones.
    constexpr uint32_t k128 = 0x4300 * kBoth;
    constexpr uint32_t k136 = 0x4308 * kBoth;
    return __hsub2_rn(as_pair(ptx::and_or(word >> 4 * i, 0xF * kBoth, k128)), as_pair(k136));
  } else {
    // Three codes need only a shift. The fourth has the bits that are left, and one integer product
    // makes three copies of those, each of which puts some in their places.
    constexpr uint32_t kSignAndValue = 0x81C0 * kBoth;
    constexpr uint32_t kLeft = 0x1B * kBoth;
    constexpr uint32_t kCopies = 1 << 3 | 1 << 8 | 1 << 14;
    return as_pair((i < 3 ? word << 3 * i : (word >> 10 & kLeft) * kCopies) & kSignAndValue);
  }
}

/// A row's two scales of a chunk, as bfloat16.
template <WeightFormat kFormat>
PAGEWARP_DEVICE uint32_t read_scales(const uint32_t* chunk, int row) {
  if constexpr (kFormat == WeightFormat::int4) {
    return chunk[kCodeWords + row];
  } else {
    constexpr int kMantissaBits = 7;
    constexpr uint32_t kBoth = 0x00010001;
    constexpr uint32_t kRaise = 126 - kHeadroom;
    const uint32_t bytes = reinterpret_cast<const uint16_t*>(chunk + kCodeWords)[row];
    // One too large becomes infinite, and so does 255, which stands for NaN.
    return __viaddmin_u16x2(__byte_perm(bytes, 0, 0x4140), kRaise * kBoth, 255 * kBoth)
           << kMantissaBits;
  }
}

}  // namespace detail

/// From the chunks that hold the thread's two rows, with their scales applied.
template <WeightFormat kFormat>
PAGEWARP_DEVICE Widened widen(const uint32_t* const (&chunks)[kRowsPerThread]) {
  const int lane = lane_index();
  Widened wide;
  PAGEWARP_UNROLL
  for (int r = 0; r < kRowsPerThread; ++r) {
    const uint2 codes = reinterpret_cast<const uint2*>(chunks[r])[lane];
    const __nv_bfloat162 scales =
        detail::as_pair(detail::read_scales<kFormat>(chunks[r], lane / kQuadThreads));
    PAGEWARP_UNROLL
    for (int i = 0; i < 8; ++i) {
      const __nv_bfloat162 pair =
          __hmul2_rn(detail::widen_codes<kFormat>(i < 4 ? codes.x : codes.y, i % 4),
                     i < 4 ? __low2bfloat162(scales) : __high2bfloat162(scales));
      wide.pairs[2 * i + r] = reinterpret_cast<const uint32_t&>(pair);
    }
  }
  return wide;
}

}  // namespace pagewarp::experts
