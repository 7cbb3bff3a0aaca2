// Copies between the two CTAs of a cluster, through distributed shared memory.
#pragma once

#include <cstdint>

#include "pagewarp/device/pipeline.cuh"

namespace pagewarp::gpu {

/// Copies to the same place in the other CTA, where the bytes count towards the twin of `full`. One
/// thread calls it, after a `fence_tile_writes` that follows their writes.
PAGEWARP_DEVICE void send_to_partner(uint32_t address, uint32_t bytes, Barrier& full) {
  const int partner = cluster_rank() ^ 1;
  ptx::copy_in_cluster(ptx::map_to_rank(address, partner), address, bytes,
                       ptx::map_to_rank(ptx::shared_address(&full), partner));
}

/// The same for a thread's registers, to `offset` bytes after the twin of `address`.
PAGEWARP_DEVICE void store_in_partner(uint32_t address, uint32_t offset, uint4 words,
                                      Barrier& full) {
  const int partner = cluster_rank() ^ 1;
  ptx::store_in_cluster(ptx::map_to_rank(address, partner) + offset, words,
                        ptx::map_to_rank(ptx::shared_address(&full), partner));
}

}  // namespace pagewarp::gpu
