// Who arrives on the barriers of a CTA that runs the decode kernel's consumer.
#pragma once

#include "attention/sm90/decode/config.cuh"
#include "attention/sm90/decode/queries.cuh"
#include "attention/sm90/producer/kv_loader.cuh"

namespace pagewarp::gpu::fwd::decode {

template <class Config>
PAGEWARP_DEVICE void init_barriers(const Params& params, SharedMemory<Config>& shared) {
  const int fill_arrivals = arrivals_of_fill<typename Config::CacheTile>(params);
  shared.query_pipeline.init(kQueryArrivals<Config>, kWarpgroupWarps);
  shared.key_pipeline.init(fill_arrivals, kWarpgroupWarps);
  shared.value_pipeline.init(fill_arrivals, kWarpgroupWarps);
  shared.queue.init(kLoaderWarps + kWarpgroupWarps, /*cluster_size=*/1);
  fence_barrier_init();
}

}  // namespace pagewarp::gpu::fwd::decode
