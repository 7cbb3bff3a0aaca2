// The persistent kernels' warp specialisation. A warp that both loads and multiplies leaves the
// tensor cores idle while it waits. So a producer warpgroup only schedules and moves data, and
// gives most of its registers to the consumer warpgroups, which do the arithmetic.
#pragma once

#include <type_traits>

#include "pagewarp/device/ptx.cuh"
#include "pagewarp/device/warp.cuh"

namespace pagewarp::gpu {

/// A CTA's warpgroups, in order: one whose warps serve the rest, the consumers, and perhaps a
/// helper. All start with equal registers, and the consumers then take what the others give up.
struct Roles {
  int consumers;
  int server_registers = 40;
  int helper_registers = 0;  ///< 0 for no helper.
  int ctas_per_sm = 1;

  PAGEWARP_HOST_DEVICE constexpr int warpgroups() const {
    return 1 + consumers + (helper_registers > 0 ? 1 : 0);
  }
  PAGEWARP_HOST_DEVICE constexpr int threads() const { return warpgroups() * kWarpgroupThreads; }

  PAGEWARP_HOST_DEVICE constexpr int consumer_registers() const {
    constexpr int kSmRegisters = 64 * 1024;
    const auto in_eights = [](int registers) { return registers / 8 * 8; };
    const int at_launch = in_eights(kSmRegisters / ctas_per_sm / threads());
    return in_eights((at_launch * warpgroups() - server_registers - helper_registers) / consumers);
  }
};

struct Absent {};

/// A member that only some kernels have.
template <bool kPresent, class T>
using MemberIf = std::conditional_t<kPresent, T, Absent>;

/// What `launch_with_shared` has reserved.
template <class Shared>
PAGEWARP_DEVICE Shared& shared_memory() {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

/// Under PDL, a grid that starts early waits on whatever SMs are free, which a margin is meant to
/// prevent.
PAGEWARP_DEVICE void allow_next_grid_unless(bool has_margin) {
  if (!has_margin) ptx::allow_next_grid();
}

}  // namespace pagewarp::gpu
