// The general kernel, for any mix of prefill and decode. It is persistent, with one CTA an SM, and
// uses warp specialisation: one producer warpgroup, two or three consumers, and for an FP8 cache a
// widener. Two CTAs may form a cluster on neighbouring tiles, and multicast their loads.
#pragma once

#include <cstddef>

#include "attention/sm90/common/set_up.cuh"
#include "attention/sm90/common/split_merge_last_cta.cuh"
#include "attention/sm90/general/config.cuh"
#include "attention/sm90/general/consumer.cuh"
#include "attention/sm90/general/launch.hpp"
#include "attention/sm90/general/mla_consumer.cuh"
#include "attention/sm90/general/producer.cuh"
#include "attention/sm90/general/widener.cuh"
#include "attention/sm90/producer/head_start.cuh"
#include "attention/sm90/producer/range_finder.cuh"
#include "runtime/cuda.hpp"
#include "runtime/sm90/named_barriers.cuh"
#include "runtime/table_row.hpp"

namespace pagewarp::gpu::fwd::general {

template <class Config>
PAGEWARP_DEVICE void init_barriers(const Params& params, SharedMemory<Config>& shared) {
  const int cluster_size = params.schedule.tiling.cluster_size;
  const int fill_arrivals = arrivals_of_fill<typename Config::KeyTile>(params);

  for (auto& pipeline : shared.query_pipelines)
    pipeline.init(kQueryArrivals<Config>, kWarpgroupWarps);
  if constexpr (Config::kSplitsColumns)
    shared.handover.pipeline.init(kWarpgroupWarps, kWarpgroupWarps);
  if constexpr (Config::kSplitsColumns && !Config::kFp8Cache) {
    init_wide_pipelines<Config>(shared.key_pipeline, shared.value_pipeline, fill_arrivals,
                                cluster_size);
  } else {
    const auto readers = [](bool widened) {
      return widened ? Config::kWidenerWarps : Config::kConsumerWarps;
    };
    shared.key_pipeline.init(fill_arrivals, cluster_size * readers(Config::kWidensKeys));
    shared.value_pipeline.init(fill_arrivals, cluster_size * readers(Config::kFp8Cache));
  }
  if constexpr (Config::kSplitsColumns && Config::kFp8Cache) {
    init_wide_pipelines<Config>(shared.widened_key_pipeline, shared.widened_value_pipeline,
                                Config::kWidenerWarps, /*cluster_size=*/1);
  } else if constexpr (Config::kFp8Cache) {
    shared.widened_key_pipeline.init(Config::kWidenerWarps, Config::kConsumerWarps);
    shared.widened_value_pipeline.init(Config::kWidenerWarps, Config::kConsumerWarps);
  }
  shared.queue.init(kLoaderWarps + Config::kConsumerWarps + Config::kWidenerWarps, cluster_size);
  fence_barrier_init();
}

/// Looking the pages up delays the wait. A range of a few blocks would not repay that.
template <class Config>
PAGEWARP_DEVICE void take_head_start(const Params& params, const WorkItem& item) {
  constexpr Shape kShape = Config::kShape;
  constexpr int kLeastBlocks = 3;
  if constexpr (!Config::kSplitsColumns) {
    if (item.blocks.size() < kLeastBlocks) return;
    prefetch_keys<typename Config::Stored, greater(kShape.head_dim, kShape.value_dim),
                  kShape.block_keys>(params.problem, item, 0, Config::kThreads);
  }
}

template <class Config>
PAGEWARP_DEVICE void consume(const Params& params, SharedMemory<Config>& shared, int index) {
  if constexpr (!Config::kSplitsColumns) {
    Scales<Config> scales(params);
    // Three consumers have no register in which to keep it until here.
    if constexpr (Config::kShape.consumers == 3)
      index = uniform(fresh_thread_index() / kWarpgroupThreads) - 1;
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
  auto& shared = shared_memory<SharedMemory<Config>>();

  set_up_cta<Config::kThreads>(params, [&] { init_barriers(params, shared); });
  if (params.schedule.route == Route::tile_queue) {
    if (threadIdx.x == 0) shared.queue.range = {};
    __syncthreads();  // The scheduler waits for earlier grids, and the others for its first item.
  } else {
    RangeFinder<Problem, Config::kShape.form == Form::latent>(params.problem, params.schedule,
                                                              shared.queue)
        .run([&](const WorkItem& likely_first) { take_head_start<Config>(params, likely_first); });
  }
  // Either way the CTA has seen its own barriers ready. A cluster's two must see each other's.
  if (params.schedule.tiling.cluster_size > 1) sync_cluster();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    ptx::shrink_registers<Config::kRoles.server_registers>();
    produce(params, shared, warp);
  } else if (Config::kFp8Cache && warp >= kWarpgroupWarps + Config::kConsumerWarps) {
    ptx::shrink_registers<Config::kRoles.helper_registers>();
    if constexpr (Config::kFp8Cache) widen_tiles(params, shared);
  } else {
    ptx::grow_registers<Config::kRoles.consumer_registers()>();
    consume(params, shared, warp / kWarpgroupWarps - 1);
    if (params.merger == Merger::last_cta) {
      const Mergers consumers{
          .warp = uniform(fresh_thread_index() / kWarpThreads) - kWarpgroupWarps,
          .warps = Config::kConsumerWarps,
          .barrier = NamedBarriers<Config::kShape.consumers>::kConsumerSync};
      merge_if_last<typename Config::Out, kSmallMergeBatch>(params, shared.queue.range.edges,
                                                            consumers);
    }
  }

  // A CTA's shared memory must outlive its partner's last arrival there.
  if (params.schedule.tiling.cluster_size > 1) sync_cluster();
}

template <class Config>
void move_rows_by_tma(Params& params) {
  const Problem& problem = params.problem;
  params.row_path = LoadPath::tma;
  params.query_map = encode_row_map<typename Config::QueryTile::View>(problem, problem.q);
  if constexpr (Config::kLatent) {
    params.latent_query_map =
        encode_row_map<typename Config::LatentQueryTile::View>(problem, problem.qv);
  }
  if constexpr (Config::kStagesRows) {
    params.out_map = encode_row_map<typename Config::OutTile::View>(problem, problem.out);
  }
}

/// Instantiates the rows of `kShapes` in `kUnit` for queries of type `Query`, and launches the
/// chosen one.
template <class Query, Unit kUnit>
void launch(const Call& call) {
  with_row<kShapes.size()>(call.choice.shape, [&]<size_t kRow>() {
    if constexpr (kShapes[kRow].unit() == kUnit &&
                  (sizeof(Query) == 2 || !kShapes[kRow].is_flex())) {
      using Chosen = Config<Query, kRow>;
      const Schedule& schedule = call.choice.schedule;
      Params params = make_params<typename Chosen::KeyTile, typename Chosen::ValueTile>(call);
      if (rows_fit_boxes(call.problem)) move_rows_by_tma<Chosen>(params);
      launch_with_shared<forward_kernel<Chosen>, SharedMemory<Chosen>>(
          {.ctas = schedule.clusters * schedule.tiling.cluster_size,
           .threads = Chosen::kThreads,
           .cluster_size = schedule.tiling.cluster_size},
          params, call.stream);
    }
  });
}

}  // namespace pagewarp::gpu::fwd::general
