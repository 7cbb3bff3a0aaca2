// The instructions that CUDA 12.8's cuda::ptx lacks, one function each. wgmma has its own file.
//
// Those that end in _if are predicated. A C++ `if` on the lane may become a divergent branch, and
// one at the end of a loop makes ptxas move the whole loop's state out of the uniform registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cuda/ptx>
#include <type_traits>

#include "pagewarp/device/portable.hpp"

namespace pagewarp::ptx {

/// An address in the shared window. In a cluster its high bits hold the CTA's rank.
PAGEWARP_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// What lies at such an address of this CTA, for ordinary loads and stores.
template <class T>
PAGEWARP_DEVICE T& shared_at(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

/// The same place in the shared memory of the cluster's CTA `rank`.
PAGEWARP_DEVICE uint32_t map_to_rank(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

/// Spins inside one asm block, so that the compiler sees no divergent loop.
PAGEWARP_DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// Arrives on a barrier of this CTA.
PAGEWARP_DEVICE void mbarrier_arrive_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0;\n"
      "@p mbarrier.arrive.shared::cta.b64 _, [%1]; }" ::"r"(int{condition}),
      "r"(barrier)
      : "memory");
}

/// Arrives on a barrier of any CTA of the cluster. Unlike cuda::ptx's form it releases at CTA
/// scope, which needs no memory fence: enough to hand a buffer back, not to publish data.
PAGEWARP_DEVICE void mbarrier_arrive_in_cluster_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [%1]; }" ::"r"(int{condition}),
      "r"(barrier)
      : "memory");
}

/// Later loads see what the rest of the GPU has released, and nothing older from L1.
PAGEWARP_DEVICE void fence_acquire_gpu() { asm volatile("fence.acquire.gpu;" ::: "memory"); }

/// Copies 16 bytes, or writes 16 zeros and reads nothing.
PAGEWARP_DEVICE void cp_async_16(uint32_t destination, const void* source, bool zeros) {
  asm volatile(
      "{ .reg .pred zeros; setp.ne.b32 zeros, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros; }" ::"r"(destination),
      "l"(source), "r"(int{zeros})
      : "memory");
}

/// `start + row * stride` as one instruction, which the compiler neither splits nor hoists.
PAGEWARP_DEVICE const char* row_address(const char* start, uint32_t row, uint32_t stride) {
  const char* address;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(stride), "l"(start));
  return address;
}

/// As `cp_async_16`, for 4 bytes.
PAGEWARP_DEVICE void cp_async_4(uint32_t destination, const void* source, bool zeros) {
  asm volatile(
      "{ .reg .pred zeros; setp.ne.b32 zeros, %2, 0;\n"
      "cp.async.ca.shared.global [%0], [%1], 4, zeros; }" ::"r"(destination),
      "l"(source), "r"(int{zeros})
      : "memory");
}

/// For this thread's own copies.
PAGEWARP_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// One of the barrier's expected arrivals, made when this thread's copies have landed.
PAGEWARP_DEVICE void cp_async_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Reads global memory, or returns `otherwise` and reads nothing.
PAGEWARP_DEVICE float4 load_if(bool condition, const float4* address, float4 otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.v4.f32 {%0, %1, %2, %3}, [%5]; }"
               : "+f"(otherwise.x), "+f"(otherwise.y), "+f"(otherwise.z), "+f"(otherwise.w)
               : "r"(int{condition}), "l"(address));
  return otherwise;
}

/// The same from global or shared memory.
PAGEWARP_DEVICE float4 load_generic_if(bool condition, const float4* address, float4 otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.v4.f32 {%0, %1, %2, %3}, [%5]; }"
               : "+f"(otherwise.x), "+f"(otherwise.y), "+f"(otherwise.z), "+f"(otherwise.w)
               : "r"(int{condition}), "l"(address));
  return otherwise;
}

/// Writes a float to global memory, or does nothing.
PAGEWARP_DEVICE void store_if(bool condition, float* address, float value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(int{condition}),
      "l"(address), "f"(value));
}

/// The same for 2 bytes.
PAGEWARP_DEVICE void store_if(bool condition, uint16_t* address, uint16_t value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(int{condition}),
      "l"(address), "h"(value));
}

/// The same for 16 bytes.
PAGEWARP_DEVICE void store_if(bool condition, uint4* address, uint4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          int{condition}),
      "l"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

/// Has L2 add four floats in global memory, if `condition` holds. Subnormal values count as 0.
PAGEWARP_DEVICE void add_if(bool condition, float4* address, float4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.v4.f32 [%1], {%2, %3, %4, %5}; }" ::
          "r"(int{condition}),
      "l"(address), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

/// `store_if` for two floats.
PAGEWARP_DEVICE void store_if(bool condition, float2* address, float2 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(
                   int{condition}),
               "l"(address), "f"(value.x), "f"(value.y));
}

/// How L2 treats the lines that a load brings in.
struct L2Policy {
  uint64_t bits;  ///< As `createpolicy` makes them.

  /// No preference.
  PAGEWARP_DEVICE static L2Policy normal() {
    L2Policy policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy.bits));
    return policy;
  }

  /// For data that is read once, so that it does not push out what is read again.
  PAGEWARP_DEVICE static L2Policy evict_first() {
    L2Policy policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy.bits));
    return policy;
  }
};

/// As `cp_async_16`, under a policy.
PAGEWARP_DEVICE void cp_async_16(uint32_t destination, const void* source, bool zeros,
                                 L2Policy policy) {
  asm volatile(
      "{ .reg .pred zeros; setp.ne.b32 zeros, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, zeros, %3; }" ::"r"(
          destination),
      "l"(source), "r"(int{zeros}), "l"(policy.bits)
      : "memory");
}

/// Copies the box at `at` of a tensor of four axes to shared memory. Its bytes count towards
/// `barrier`.
PAGEWARP_DEVICE void tma_load(uint32_t destination, const void* map, const int32_t (&at)[4],
                              uint32_t barrier, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(barrier), "l"(policy.bits)
      : "memory");
}

/// To the same destination and barrier in each CTA that has a bit in `ranks`.
PAGEWARP_DEVICE void tma_multicast(uint32_t destination, const void* map, const int32_t (&at)[4],
                                   uint32_t barrier, uint16_t ranks, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(
          destination),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(barrier), "h"(ranks),
      "l"(policy.bits)
      : "memory");
}

/// Copies the box at `at` of a tensor of five axes to shared memory. Its bytes count towards
/// `barrier`.
PAGEWARP_DEVICE void tma_load(uint32_t destination, const void* map, const int32_t (&at)[5],
                              uint32_t barrier, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier),
      "l"(policy.bits)
      : "memory");
}

/// The same to each CTA that has a bit in `ranks`.
PAGEWARP_DEVICE void tma_multicast(uint32_t destination, const void* map, const int32_t (&at)[5],
                                   uint32_t barrier, uint16_t ranks, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;" ::"r"(
          destination),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier),
      "h"(ranks), "l"(policy.bits)
      : "memory");
}

/// Copies the box at `at` of a matrix to shared memory. Its bytes count towards `barrier`.
PAGEWARP_DEVICE void tma_load(uint32_t destination, const void* map, const int32_t (&at)[2],
                              uint32_t barrier, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(barrier), "l"(policy.bits)
      : "memory");
}

/// The same to each CTA that has a bit in `ranks`.
PAGEWARP_DEVICE void tma_multicast(uint32_t destination, const void* map, const int32_t (&at)[2],
                                   uint32_t barrier, uint16_t ranks, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(destination),
      "l"(map), "r"(at[0]), "r"(at[1]), "r"(barrier), "h"(ranks), "l"(policy.bits)
      : "memory");
}

/// Copies a box from shared memory to a matrix, as part of this thread's bulk group.
PAGEWARP_DEVICE void tma_store(const void* map, const int32_t (&at)[2], uint32_t source,
                               L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2}], [%3], %4;" ::"l"(map),
      "r"(at[0]), "r"(at[1]), "r"(source), "l"(policy.bits)
      : "memory");
}

/// The same to a tensor of four axes.
PAGEWARP_DEVICE void tma_store(const void* map, const int32_t (&at)[4], uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(source)
      : "memory");
}

/// The same to a tensor of five axes.
PAGEWARP_DEVICE void tma_store(const void* map, const int32_t (&at)[5], uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
      " [%0, {%1, %2, %3, %4, %5}], [%6];" ::"l"(map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(source)
      : "memory");
}

/// Adds the box to the tensor, in L2.
PAGEWARP_DEVICE void tma_add(const void* map, const int32_t (&at)[2], uint32_t source,
                             L2Policy policy) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group.L2::cache_hint"
      " [%0, {%1, %2}], [%3], %4;" ::"l"(map),
      "r"(at[0]), "r"(at[1]), "r"(source), "l"(policy.bits)
      : "memory");
}

/// From this CTA's shared memory to another's, which also holds the barrier.
PAGEWARP_DEVICE void copy_in_cluster(uint32_t destination, uint32_t source, uint32_t bytes,
                                     uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(destination),
      "r"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

/// From registers to another CTA's shared memory, which also holds the barrier.
PAGEWARP_DEVICE void store_in_cluster(uint32_t destination, uint4 words, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(destination),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(barrier)
      : "memory");
}

/// Adds floats in shared memory to global memory, in L2.
PAGEWARP_DEVICE void bulk_add(float* destination, uint32_t source, uint32_t bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   destination),
               "r"(source), "r"(bytes)
               : "memory");
}

/// True in one lane of the warp, always the same. ptxas issues TMA under it without a loop over
/// the lanes.
PAGEWARP_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// Asks for the cache line at `address`, and does not wait.
PAGEWARP_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Brings a descriptor into TMA's cache.
PAGEWARP_DEVICE void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/// Loads four 8 x 8 matrices of 16-bit elements. Lane i gives row i % 8 of matrix i / 8.
PAGEWARP_DEVICE void ldmatrix_x4(uint32_t* x, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row_address)
               : "memory");
}

/// The same, with each matrix transposed.
PAGEWARP_DEVICE void ldmatrix_x4_transposed(uint32_t* x, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row_address)
               : "memory");
}

/// The inverse of `ldmatrix_x4`.
PAGEWARP_DEVICE void stmatrix_x4(uint32_t row_address, const uint32_t* x) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
      : "memory");
}

/// The inverse of `ldmatrix_x4_transposed`.
PAGEWARP_DEVICE void stmatrix_x4_transposed(uint32_t row_address, const uint32_t* x) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
      : "memory");
}

/// For warp specialisation: gives up all but `kRegisters` of each thread's registers. The whole
/// warpgroup calls it.
template <int kRegisters>
PAGEWARP_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Waits until each thread can have `kRegisters`, and takes them. The whole warpgroup calls it.
template <int kRegisters>
PAGEWARP_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Arrives, and waits until `threads` threads have. Barrier 0 belongs to `__syncthreads`.
PAGEWARP_DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Arrives without waiting.
PAGEWARP_DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Under programmatic dependent launch (PDL), nothing that an earlier kernel wrote can be relied on
/// before this.
PAGEWARP_DEVICE void wait_for_earlier_grids() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/// Under PDL, lets the next kernel start once every CTA has called this or exited.
PAGEWARP_DEVICE void allow_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }

/// Emits nothing, but makes the compiler read memory again rather than keep it in registers.
PAGEWARP_DEVICE void forget_memory() { asm volatile("" ::: "memory"); }

/// Emits nothing, but keeps the compiler from moving work on `x` across this point.
PAGEWARP_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
/// The same for an integer. Memory accesses may still move across it.
PAGEWARP_DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)); }

/// The hardware's approximate base-2 logarithm. Subnormals count as 0.
PAGEWARP_DEVICE float log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// The hardware's approximate `1 / x`. Subnormals count as 0.
PAGEWARP_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// The hardware's approximate `2^x`. Subnormal results become 0.
PAGEWARP_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// The hardware's approximate tanh, to about 11 bits.
PAGEWARP_DEVICE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// The lesser of two, or NaN if either is.
PAGEWARP_DEVICE float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

/// `x`, brought within a positive `limit` on both sides. NaN stays.
PAGEWARP_DEVICE float limit_magnitude(float x, float limit) {
  float result;
  asm("min.NaN.xorsign.abs.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(limit));
  return result;
}

/// `__byte_perm` on one word, where a selector's bit 3 asks for that byte's sign in every bit.
PAGEWARP_DEVICE uint32_t permute_bytes(uint32_t word, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(selectors));
  return result;
}

/// The same among the eight bytes of two words.
PAGEWARP_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

/// `word & mask | bits` as one instruction, where the compiler would spend one on each constant.
PAGEWARP_DEVICE uint32_t and_or(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

/// Rounds two neighbours to nearest and packs them, `low` at the lower address.
template <class T>
PAGEWARP_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    static_assert(std::is_same_v<T, __half>);
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

/// The inverse of `pack`, exactly.
template <class T>
PAGEWARP_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

/// Four e4m3 values as four of a 16-bit type, exactly.
template <class T>
PAGEWARP_DEVICE uint2 widen(uint32_t four) {
  uint2 halves;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(halves.x), "=r"(halves.y)
      : "r"(four));
  if constexpr (std::is_same_v<T, __half>) {
    return halves;
  } else {
    const float2 low = unpack<__half>(halves.x);
    const float2 high = unpack<__half>(halves.y);
    return {pack<T>(low.x, low.y), pack<T>(high.x, high.y)};
  }
}

/// Adds a warp's product of 8 x 16 by 16 x 8 to `sums`. Quad q holds row q of `a`, column q of `b`
/// and row q of the sums.
template <class T>
PAGEWARP_DEVICE void mma_8x8x16(float2& sums, uint2 a, uint2 b) {
  static constexpr char kBfloat16[] = "bf16.bf16";
  static constexpr char kHalf[] = "f16.f16";
  float2 unused_rows{};
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.%9.f32 {%0, %1, %2, %3}, {%4, %8, %5, %8}, {%6, %7}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(unused_rows.x), "+f"(unused_rows.y)
      : "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y), "r"(0),
        "C"(std::is_same_v<T, __half> ? kHalf : kBfloat16));
}

/// Adds a warp's product of 16 x 16 by 16 x 8 to `sums`. The four registers of `a` and the sums are
/// laid out as a warp's part of a wgmma's, and quad q holds column q of `b`.
template <class T>
PAGEWARP_DEVICE void mma_16x8x16(float (&sums)[4], const uint32_t* a, const uint32_t* b) {
  static constexpr char kBfloat16[] = "bf16.bf16";
  static constexpr char kHalf[] = "f16.f16";
  asm("mma.sync.aligned.m16n8k16.row.col.f32.%10.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]),
        "C"(std::is_same_v<T, __half> ? kHalf : kBfloat16));
}

}  // namespace pagewarp::ptx
