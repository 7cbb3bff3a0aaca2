// The producer warpgroup: a warp each for the schedule, the queries, the keys and the values.
#pragma once

#include "attention/forward/blocks.cuh"
#include "attention/forward/config.cuh"
#include "attention/forward/queries.cuh"
#include "attention/forward/scheduler.cuh"

namespace pagewarp::gpu::fwd {

inline constexpr int kLoaderWarps = 3;

template <class Config>
PAGEWARP_DEVICE void produce(const Params& params, SharedMemory<Config>& shared, int warp) {
  if (warp == 0) {
    Scheduler(params.problem, params.schedule, params.plan, shared.queue).run(params.merger);
  } else if (warp == 1) {
    load_queries(params, shared);
  } else if (warp == 2) {
    load_blocks<Config, Operand::keys>(params, shared.keys, shared.key_pipeline, shared.queue);
  } else {
    load_blocks<Config, Operand::values>(params, shared.values, shared.value_pipeline,
                                         shared.queue);
  }
}

}  // namespace pagewarp::gpu::fwd
