// The backward kernel: persistent, one CTA an SM, and with warp specialisation. It has two consumer
// warpgroups and four single warps that serve them.
//
//   tile scheduler ──► items ──► loader ──► tiles ──► consumers ──► dK, dV
//                                                         └──► parts of dQ ──► adders
#pragma once

#include "attention/sm90/backward/narrow_consumer.cuh"
#include "attention/sm90/backward/producer.cuh"
#include "attention/sm90/backward/wide_consumer.cuh"
#include "runtime/cuda.hpp"
#include "runtime/sm90/cta.cuh"
#include "runtime/table_row.hpp"

namespace pagewarp::gpu::bwd {

template <class Config>
PAGEWARP_DEVICE void init_barriers(SharedMemory<Config>& shared) {
  constexpr int kClusterWarps = Config::kClusterSize * kConsumerWarps;
  shared.key_pipeline.init(Loader<Config>::kKeyArrivals, kConsumerWarps);
  shared.query_pipeline.init(Loader<Config>::kQueryArrivals, kClusterWarps);
  shared.logit_pipeline.init(Config::kClusterSize == 1 ? kConsumerWarps : 1, kClusterWarps);
  for (Barrier& handed : shared.weights_handed) handed.init(kWarpgroupWarps);
  shared.sum_pipeline.init(kConsumerWarps, 1);
  shared.queue.init(Config::kRoles.threads() / kWarpThreads - 1, Config::kClusterSize);
  fence_barrier_init();
}

template <class Config>
PAGEWARP_DEVICE void consume(const Params& params, SharedMemory<Config>& shared, int index) {
  if constexpr (Config::kClusterSize == 1) {
    const bool is_plain = params.logits.shape == LogitMap::Shape::none &&
                          !(Config::kFlex && params.problem.alibi) &&
                          !uniform(params.scratch.has_far_rows());
    if (is_plain && !(Config::kFlex && params.problem.dropout)) {
      NarrowConsumer<Config, Logits::plain>(params, shared, index).run();
    } else if (Config::kFlex && is_plain) {
      if constexpr (Config::kFlex) {
        NarrowConsumer<Config, Logits::dropped>(params, shared, index).run();
      }
    } else {
      NarrowConsumer<Config, Logits::any>(params, shared, index).run();
    }
  } else if (index == kKeepsValues) {
    WideConsumer<Config, kKeepsValues>(params, shared).run();
  } else {
    WideConsumer<Config, kKeepsKeys>(params, shared).run();
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kRoles.threads(), 1)
    backward_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_memory<SharedMemory<Config>>();

  if (threadIdx.x == 0) init_barriers(shared);
  __syncwarp();
  sync_cluster();
  ptx::wait_for_earlier_grids();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    ptx::shrink_registers<Config::kRoles.server_registers>();
    if (warp < kAdders) {
      Adder<Config>(params, shared, warp).run();
    } else if (warp == kAdders) {
      Loader<Config>(params, shared).run();
    } else {
      schedule_tiles<Config>(params, shared.queue);
    }
  } else {
    ptx::grow_registers<Config::kRoles.consumer_registers()>();
    consume(params, shared, warp / kWarpgroupWarps - 1);
  }

  // A CTA's shared memory must outlive its partner's last arrival there.
  if constexpr (Config::kClusterSize > 1) sync_cluster();
}

template <class Tile>
PagedTensorMap whole_tile_map(const PagedTensor& tensor) {
  return encode_paged_tensor_map<typename Tile::View>(tensor, Tile::View::kRows);
}

template <class Config>
void launch_config(const Call& call, cudaStream_t stream) {
  const BackwardProblem& problem = call.problem;
  const Params params{call, whole_tile_map<typename Config::KeyTile>(problem.k),
                      whole_tile_map<typename Config::ValueTile>(problem.v),
                      whole_tile_map<typename Config::QueryTile>(problem.q),
                      whole_tile_map<typename Config::GradOutTile>(problem.grad_out)};
  launch_with_shared<backward_kernel<Config>, SharedMemory<Config>>(
      {.ctas = call.tiling.workers * Config::kClusterSize,
       .threads = Config::kRoles.threads(),
       .cluster_size = Config::kClusterSize},
      params, stream);
}

/// Instantiates every row of `kShapes` for `T`, and launches the chosen one.
template <class T>
void launch(const Call& call, cudaStream_t stream) {
  with_row<kShapes.size()>(call.shape,
                           [&]<size_t kRow>() { launch_config<Config<T, kRow>>(call, stream); });
}

}  // namespace pagewarp::gpu::bwd
