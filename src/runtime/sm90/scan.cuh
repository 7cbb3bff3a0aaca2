// Prefix sums of counts, for kernels that wait for each. Unlike those in collectives.cuh, they are
// unrolled and serve a CTA of any size.
#pragma once

#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gpu {

/// The sum over the lower lanes.
PAGEWARP_DEVICE int warp_prefix(int value) {
  int inclusive = value;
  PAGEWARP_UNROLL
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const int lower = __shfl_up_sync(kWholeWarp, inclusive, distance);
    inclusive += lane_index() >= distance ? lower : 0;
  }
  return inclusive - value;
}

/// Over a CTA, in one barrier, since calls take turns at two sets of places.
class CtaScan {
 public:
  using Storage = int[2][kWarpThreads];

  PAGEWARP_DEVICE explicit CtaScan(Storage& storage) : storage_(storage) {}

  PAGEWARP_DEVICE Sums<int> of(int value) {
    const int warp = threadIdx.x / kWarpThreads;
    int* warps = storage_[turn_ ^= 1];
    warps[warp] = __reduce_add_sync(kWholeWarp, value);
    const int before = warp_prefix(value);
    __syncthreads();
    const int part = lane_index() < blockDim.x / kWarpThreads ? warps[lane_index()] : 0;
    return {before + __reduce_add_sync(kWholeWarp, lane_index() < warp ? part : 0),
            __reduce_add_sync(kWholeWarp, part)};
  }

 private:
  Storage& storage_;
  int turn_ = 0;
};

}  // namespace pagewarp::gpu
