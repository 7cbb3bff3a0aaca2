// The producer warpgroup: a warp each for the tile scheduler, the queries, the keys and the values.
#pragma once

#include "attention/sm90/general/config.cuh"
#include "attention/sm90/general/queries.cuh"
#include "attention/sm90/general/tile_source.cuh"
#include "attention/sm90/producer/kv_loader.cuh"
#include "attention/sm90/producer/tile_scheduler.cuh"

namespace pagewarp::gpu::fwd::general {

template <class Config>
PAGEWARP_DEVICE void produce(const Params& params, SharedMemory<Config>& shared, int warp) {
  const auto blocks = blocks_of_items(params, shared);
  if (warp == 0) {
    TileScheduler(params.problem, params.schedule, params.plan, shared.queue, blocks)
        .run(params.merger);
  } else if (warp == 1) {
    load_queries(params, shared);
  } else {
    load_blocks<Config>(params, warp == 2 ? Operand::keys : Operand::values, shared, blocks);
  }
}

}  // namespace pagewarp::gpu::fwd::general
