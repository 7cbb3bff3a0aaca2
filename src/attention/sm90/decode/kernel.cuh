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
#include "attention/sm90/decode/empty_rows.cuh"
#include "attention/sm90/decode/launch.hpp"
#include "attention/sm90/decode/prefixes.cuh"
#include "attention/sm90/producer/head_start.cuh"
#include "attention/sm90/producer/kv_loader.cuh"
#include "attention/sm90/producer/range_finder.cuh"
#include "attention/sm90/producer/tile_scheduler.cuh"
#include "runtime/cuda.hpp"
#include "runtime/table_row.hpp"

namespace pagewarp::gpu::fwd::decode {

/// The call as the host has planned it, but with constants wherever this kernel knows them. A small
/// call spends most of its time in the planning code, and the compiler can then drop much of that.
template <class Config, class Prefixes>
struct KnownCall {
  OwnKeys problem;
  Schedule schedule;

  PAGEWARP_DEVICE explicit KnownCall(const CascadeParams& params)
      : problem{params.problem, params.cascade}, schedule(params.schedule) {
    constexpr Divisor kBlockKeys(Config::kShape.block_keys);
    constexpr Divisor kClusterRows(kTileRows);
    problem.batch_invariant = false;
    if constexpr (!Prefixes::kHasTree) problem.cascade.tree = nullptr;
    schedule.route = Route::stream_k;
    schedule.tiling.rows = kTileRows;
    schedule.tiling.cluster_size = 1;
    schedule.block_keys = kBlockKeys;
    schedule.cluster_rows = kClusterRows;
  }
};

template <class Config, class Prefixes>
struct KernelMemory : SharedMemory<Config> {
  Prefixes prefixes;
};

template <class Config, class Prefixes>
PAGEWARP_DEVICE void produce(const CascadeParams& params, KernelMemory<Config, Prefixes>& shared,
                             int warp) {
  WorkQueue& queue = shared.queue;
  if (warp == 0) {
    const KnownCall<Config, Prefixes> call(params);
    TileScheduler(call.problem, call.schedule, params.plan, queue).run_stream_k([&](auto& writer) {
      shared.prefixes.schedule(params, queue, writer);
    });
    shared.prefixes.redirect(params, queue.range.edges);
    // From the last CTA down, since those are the ones that may have no range.
    write_empty_rows<typename Config::Out>(params.problem, gridDim.x - 1 - blockIdx.x, gridDim.x);
  } else if (warp == 1) {
    QueryLoader<Config> loader(params.problem, shared);
    queue.for_each(
        [&](const QueuedItem& item) { shared.prefixes.load_queries(params, queue, item, loader); });
  } else {
    load_blocks<Config>(params, warp == 2 ? Operand::keys : Operand::values, shared);
  }
}

/// `Prefixes` is `NoPrefixes` or `FoundPrefixes`.
template <class Config, class Prefixes>
__global__ void __launch_bounds__(kThreads, kRoles.ctas_per_sm)
    decode_kernel(const __grid_constant__ CascadeParams params) {
  auto& shared = shared_memory<KernelMemory<Config, Prefixes>>();
  WorkQueue& queue = shared.queue;
  const auto prefetch = [&](const WorkItem& item, int part, int threads) {
    prefetch_keys<typename Config::Stored, Config::kShape.width, Config::kShape.block_keys>(
        params.problem, item, part, threads);
  };

  set_up_cta<kThreads>(params, [&] {
    init_barriers<Config>(params, shared);
    shared.prefixes.init();
  });
  const KnownCall<Config, Prefixes> call(params);
  RangeFinder(call.problem, call.schedule, queue).run([&](const WorkItem& likely_first) {
    prefetch(likely_first, 0, kThreads);
  });

  // For shared tiles the consumer borrows registers that the producers need only to merge.
  constexpr int kBorrowed = Prefixes::kHasTree ? Config::kShape.borrowed_registers : 0;
  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    ptx::shrink_registers<kRoles.server_registers - kBorrowed>();
    produce(params, shared, warp);
    if constexpr (kBorrowed > 0) {
      ptx::named_barrier_sync(Barriers::kWholeCta, kThreads);  // Or it would spin for them.
      ptx::grow_registers<kRoles.server_registers>();
    }
  } else {
    ptx::grow_registers<kRoles.consumer_registers() + kBorrowed>();
    // The loaders begin with what is in L2 by now, so memory needs more to do meanwhile.
    if (queue.range.has_first_item) {
      prefetch(queue.items[0], 1, kWarpgroupThreads);
    }
    Consumer<Config> consumer(params, shared);
    queue.for_each(
        [&](const QueuedItem& item) { shared.prefixes.attend(params, queue, item, consumer); });
    if constexpr (kBorrowed > 0) {
      ptx::shrink_registers<kRoles.consumer_registers()>();
      ptx::named_barrier_sync(Barriers::kWholeCta, kThreads);
    }
  }
  const Mergers mergers{.warp = uniform(fresh_thread_index() / kWarpThreads),
                        .warps = kThreads / kWarpThreads,
                        .barrier = Barriers::kWholeCta};
  merge_if_last<typename Config::Out, kLargeMergeBatch>(params, queue.range.edges, mergers);
  shared.prefixes.finish(params, queue.range.edges, mergers);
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

template <class Config, class Prefixes>
void launch_with(const Call& call, const Cascade& cascade) {
  using Memory = KernelMemory<Config, Prefixes>;
  using Tile = typename Config::CacheTile;
  static_assert(sizeof(Memory) <= kSharedBytes);
  auto* arrivals = reinterpret_cast<uint64_t*>(reinterpret_cast<char*>(call.plan.states) +
                                               cascade.state_bytes(call.problem));
  launch_with_shared<decode_kernel<Config, Prefixes>, Memory>(
      grid_for(call), CascadeParams{make_params<Tile, Tile>(call), cascade, arrivals}, call.stream);
}

/// Instantiates every row of `kShapes` for a cache of type `Stored`, and launches the chosen one.
template <class Stored>
void launch(const Call& call, const Cascade& cascade) {
  with_row<kShapes.size()>(call.choice.shape, [&]<size_t kRow>() {
    if constexpr ((sizeof(Stored) == 1) == (kShapes[kRow].cache == Cache::fp8)) {
      using Chosen = Config<Stored, kRow>;
      cascade.tree == nullptr ? launch_with<Chosen, NoPrefixes<Chosen>>(call, cascade)
                              : launch_with<Chosen, FoundPrefixes<Chosen>>(call, cascade);
    }
  });
}

}  // namespace pagewarp::gpu::fwd::decode
