// The decode kernel, for tiles of up to 16 query rows, where memory is the limit. It runs stream-K
// alone and merges its own splits, so that split-KV (Flash-Decoding) needs no second launch. It
// takes half an SM, so that under PDL the next call's CTA gets ready beside it. Its tile scheduler
// and its key and value loaders are those of the general kernel, in producer/.
#pragma once

#include <cstddef>

#include "attention/sm90/common/set_up.cuh"
#include "attention/sm90/common/split_merge_last_cta.cuh"
#include "attention/sm90/decode/barriers.cuh"
#include "attention/sm90/decode/config.cuh"
#include "attention/sm90/decode/consumer.cuh"
#include "attention/sm90/decode/launch.hpp"
#include "attention/sm90/decode/mask.cuh"
#include "attention/sm90/decode/queries.cuh"
#include "attention/sm90/producer/head_start.cuh"
#include "attention/sm90/producer/kv_loader.cuh"
#include "attention/sm90/producer/range_finder.cuh"
#include "attention/sm90/producer/tile_scheduler.cuh"
#include "runtime/cuda.hpp"
#include "runtime/table_row.hpp"

namespace pagewarp::gpu::fwd::decode {

/// The call as the host has planned it, but with constants wherever this kernel knows them. A small
/// call spends most of its time in the planning code, and the compiler can then drop much of that.
template <class Config>
struct KnownCall {
  Problem problem;
  Schedule schedule;

  PAGEWARP_DEVICE explicit KnownCall(const Params& params)
      : problem(params.problem), schedule(params.schedule) {
    constexpr Divisor kBlockKeys(Config::kShape.block_keys);
    constexpr Divisor kClusterRows(kTileRows);
    problem.batch_invariant = false;
    schedule.route = Route::stream_k;
    schedule.tiling.rows = kTileRows;
    schedule.tiling.cluster_size = 1;
    schedule.block_keys = kBlockKeys;
    schedule.cluster_rows = kClusterRows;
  }
};

template <class Config>
PAGEWARP_DEVICE void produce(const Params& params, SharedMemory<Config>& shared, int warp) {
  if (warp == 0) {
    const KnownCall<Config> call(params);
    TileScheduler(call.problem, call.schedule, params.plan, shared.queue).run_stream_k();
  } else if (warp == 1) {
    load_queries(params.problem, shared);
  } else if (warp == 2) {
    load_blocks<Config, Operand::keys>(params, shared.keys, shared.key_pipeline, shared.queue);
  } else {
    load_blocks<Config, Operand::values>(params, shared.values, shared.value_pipeline,
                                         shared.queue);
  }
}

template <class Config>
__global__ void __launch_bounds__(kThreads, kRoles.ctas_per_sm)
    decode_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_memory<SharedMemory<Config>>();
  WorkQueue& queue = shared.queue;
  const auto prefetch = [&](const WorkItem& item, int part, int threads) {
    prefetch_keys<typename Config::Stored, Config::kShape.width, Config::kShape.block_keys>(
        params.problem, item, part, threads);
  };

  set_up_cta<kThreads>(params, [&] { init_barriers(params, shared); });
  const KnownCall<Config> call(params);
  RangeFinder(call.problem, call.schedule, queue).run([&](const WorkItem& likely_first) {
    prefetch(likely_first, 0, kThreads);
  });

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    ptx::shrink_registers<kRoles.server_registers>();
    produce(params, shared, warp);
  } else {
    ptx::grow_registers<kRoles.consumer_registers()>();
    // The loaders begin with what is in L2 by now, so memory needs more to do meanwhile.
    if (queue.range.has_first_item) {
      prefetch(queue.items[0], 1, kWarpgroupThreads);
    }
    Consumer<Config> consumer(params, shared);
    queue.for_each([&](const WorkItem& item) {
      consumer.attend(
          item, [&](auto& scores, int block) { mask_range(scores, params.problem, item, block); });
    });
  }
  merge_if_last<typename Config::Out, kLargeMergeBatch>(
      params, queue.range.edges,
      {.warp = uniform(fresh_thread_index() / kWarpThreads),
       .warps = kThreads / kWarpThreads,
       .barrier = Barriers::kWholeCta});
}

/// Two CTAs of one call would each get half of an SM's bandwidth, and finish late. So idle CTAs
/// fill the SMs that have no range. After a prefix's merge SMs come free unevenly, and each CTA
/// asks for too much memory to pair up.
inline Grid grid_for(const Call& call) {
  const bool after_merge = call.problem.prefix.keys > 0 && !call.problem.prefix.is_this_pass;
  return {.ctas = call.choice.sms,
          .threads = kThreads,
          .shared_bytes = after_merge ? kSharedBytes + 1024 : 0};
}

/// Instantiates every row of `kShapes` that takes queries of type `Query`, and launches the chosen
/// one.
template <class Query>
void launch(const Call& call) {
  with_row<kShapes.size()>(call.choice.shape, [&]<size_t kRow>() {
    if constexpr (sizeof(Query) == 2 || kShapes[kRow].cache == Cache::fp8) {
      using Chosen = Config<Query, kRow>;
      using Tile = typename Chosen::CacheTile;
      static_assert(sizeof(SharedMemory<Chosen>) <= kSharedBytes);
      const Params params = make_params<Tile, Tile>(call);
      launch_with_shared<decode_kernel<Chosen>, SharedMemory<Chosen>>(grid_for(call), params,
                                                                      call.stream);
    }
  });
}

}  // namespace pagewarp::gpu::fwd::decode
