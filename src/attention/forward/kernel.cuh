// The forward kernel, for prefill and decode alike: persistent, one CTA an SM, with one producer
// warpgroup, two or three consumers, and for an FP8 cache a widener. Under multicast two CTAs form
// a team, on neighbouring tiles.
#pragma once

#include <cstddef>

#include "attention/forward/consumer.cuh"
#include "attention/forward/last_share.cuh"
#include "attention/forward/launch.hpp"
#include "attention/forward/params.cuh"
#include "attention/forward/producer.cuh"
#include "attention/forward/wide_consumer.cuh"
#include "attention/forward/widener.cuh"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu::fwd {

template <class Config>
PAGEWARP_DEVICE void init_barriers(const Params& params, SharedMemory<Config>& shared) {
  using Gather = PagedGather<typename Config::KeyTile::View>;
  using Tma = PagedTmaLoader<typename Config::KeyTile::View>;
  const int team = params.schedule.tiling.team;
  const int fill_arrivals = params.path == LoadPath::gather ? Gather::kArrivals : Tma::kArrivals;

  for (auto& pipeline : shared.query_pipelines)
    pipeline.init(kQueryArrivals<Config>, kWarpgroupWarps);
  if constexpr (Config::kSplitsColumns) {
    init_wide_pipelines(shared, fill_arrivals, team);
  } else {
    const auto readers = [](bool widened) {
      return widened ? Config::kWidenerWarps : Config::kConsumerWarps;
    };
    shared.key_pipeline.init(fill_arrivals, team * readers(Config::kWidensKeys));
    shared.value_pipeline.init(fill_arrivals, team * readers(Config::kFp8Cache));
  }
  if constexpr (Config::kFp8Cache) {
    shared.widened_key_pipeline.init(Config::kWidenerWarps, Config::kConsumerWarps);
    shared.widened_value_pipeline.init(Config::kWidenerWarps, Config::kConsumerWarps);
  }
  shared.queue.init(kLoaderWarps + Config::kConsumerWarps + Config::kWidenerWarps, team);
  fence_barrier_init();
}

template <class Config>
PAGEWARP_DEVICE void consume(const Params& params, SharedMemory<Config>& shared, int index) {
  if constexpr (!Config::kSplitsColumns) {
    Scales<Config> scales(params);
    Consumer<Config>(params, shared, scales, index).run();
  } else if (index == 0) {
    Scorer<Config>(params, shared).run();
  } else {
    Follower<Config>(params, shared).run();
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    forward_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<Config>*>(shared_bytes);

  // A grid that starts early waits on whatever SMs are free, which a margin is meant to prevent.
  if (!params.has_margin) ptx::allow_next_grid();
  // The last threads, which are the least likely to have a sequence to look at.
  if (threadIdx.x == Config::kThreads - 1) init_barriers(params, shared);
  if (threadIdx.x == Config::kThreads - 1 - kWarpThreads && params.path == LoadPath::tma) {
    params.key_map.prefetch();
    params.value_map.prefetch();
  }
  __syncwarp();
  if (params.schedule.route == Route::tickets) {
    if (threadIdx.x == 0) shared.queue.share = {};
    __syncthreads();
    ptx::wait_for_earlier_grids();
  } else {
    ShareFinder(params.problem, params.schedule, shared.queue).run();
  }
  // Either way the CTA has seen its own barriers ready. A team must see each other's too.
  if (params.schedule.tiling.team > 1) sync_cluster();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    ptx::shrink_registers<Config::kProducerRegisters>();
    produce(params, shared, warp);
  } else if (Config::kFp8Cache && warp >= kWarpgroupWarps + Config::kConsumerWarps) {
    ptx::shrink_registers<Config::kProducerRegisters>();
    if constexpr (Config::kFp8Cache) widen_tiles(params, shared);
  } else {
    ptx::grow_registers<Config::kConsumerRegisters>();
    consume(params, shared, warp / kWarpgroupWarps - 1);
    if (params.merger == Merger::last_share) {
      merge_if_last<Config>(params, shared.queue.share.edges);
    }
  }

  // A CTA's shared memory must outlive its partner's last arrival there.
  if (params.schedule.tiling.team > 1) sync_cluster();
}

template <class Config>
void launch_config(const Problem& problem, const Choice& choice, const DevicePlan& plan,
                   cudaStream_t stream) {
  const Schedule& schedule = choice.schedule;
  Params params{.key_map = {},
                .value_map = {},
                .path = choice.path,
                .merger = choice.merger,
                .has_margin = choice.has_margin,
                .problem = problem,
                .logits = LogitMap::of(problem.scale, problem.softcap),
                .schedule = schedule,
                .plan = plan,
                .states = {plan.states, schedule.state_floats, problem.v.width}};
  if (choice.path == LoadPath::tma) {
    const auto fetch = [&](const PagedTensor& tensor) {
      const size_t run_bytes =
          schedule.tiling.gang * tensor.width * sizeof(typename Config::Stored);
      return run_bytes % 256 == 0 ? L2Fetch::bytes_256 : L2Fetch::bytes_128;
    };
    params.key_map = encode_paged_tensor_map<typename Config::KeyTile::View>(
        problem.k, choice.box_rows, fetch(problem.k));
    params.value_map = encode_paged_tensor_map<typename Config::ValueTile::View>(
        problem.v, choice.box_rows, fetch(problem.v));
  }
  launch_with_shared<forward_kernel<Config>, SharedMemory<Config>>(
      {.ctas = schedule.teams * schedule.tiling.team,
       .threads = Config::kThreads,
       .cluster_ctas = schedule.tiling.team},
      params, stream);
}

/// Instantiates every row of `kShapes` that takes queries of type `Query`, and launches the chosen
/// one.
template <class Query, size_t kIndex = 0>
void launch(const Problem& problem, const Choice& choice, const DevicePlan& plan,
            cudaStream_t stream) {
  if constexpr (sizeof(Query) == 2 || kShapes[kIndex].form == Form::fp8) {
    if (choice.shape == kIndex)
      return launch_config<Config<Query, kIndex>>(problem, choice, plan, stream);
  }
  if constexpr (kIndex + 1 < kShapes.size())
    launch<Query, kIndex + 1>(problem, choice, plan, stream);
}

}  // namespace pagewarp::gpu::fwd
