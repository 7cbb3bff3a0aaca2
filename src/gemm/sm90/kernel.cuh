// The grouped GEMM kernel, for the experts of an MoE layer. It is persistent, with one CTA an SM,
// and uses warp specialisation: two consumer warpgroups, and four single warps that serve them.
//
//   tile scheduler ──► items, maps ──► loader ──► blocks ──► consumers ──► subtiles ──► storers
#pragma once

#include "gemm/sm90/consumer.cuh"
#include "gemm/sm90/launch.hpp"
#include "gemm/sm90/loader.cuh"
#include "gemm/sm90/storer.cuh"
#include "gemm/sm90/tile_scheduler.cuh"
#include "pagewarp/device/tensor_map.cuh"
#include "runtime/cuda.hpp"
#include "runtime/sm90/cta.cuh"
#include "runtime/table_row.hpp"

namespace pagewarp::gemm {

inline constexpr gpu::Roles kRoles{.consumers = kConsumers};

template <class Config>
PAGEWARP_DEVICE void init_barriers(SharedMemory<Config>& shared, int cluster_size) {
  const int tile_warps = kTileSlabs / Config::kConsumerSlabs * kWarpgroupWarps;
  shared.pipeline.init(1, cluster_size * tile_warps);
  for (auto& pipeline : shared.subtile_pipelines) pipeline.init(1, kWarpgroupWarps);
  shared.queue.init(kRoles.threads() / kWarpThreads - 1, cluster_size);
  fence_barrier_init();
}

/// Only the scheduler waits for earlier grids: every other warp begins with an item from it.
template <class Config>
__global__ void __launch_bounds__(kRoles.threads(), 1)
    grouped_kernel(const __grid_constant__ Params params) {
  auto& shared = gpu::shared_memory<SharedMemory<Config>>();

  gpu::allow_next_grid_unless(params.has_margin);
  if (threadIdx.x == 0) init_barriers(shared, params.tiling.cluster_size);
  __syncwarp();
  sync_cluster();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    ptx::shrink_registers<kRoles.server_registers>();
    if (warp < kConsumers) {
      with_subtile_view<typename Config::Element>(params.problem, [&](auto view) {
        Storer<Config, decltype(view)>(params.problem, shared, warp).run();
      });
    } else if (warp == kConsumers) {
      Loader<Config>(params, shared).run();
    } else {
      TileScheduler(params, shared.queue).run();
    }
  } else {
    ptx::grow_registers<kRoles.consumer_registers()>();
    Consumer<Config>(params, shared, warp / kWarpgroupWarps - 1).run();
  }

  // A CTA's shared memory must outlive its partner's last arrival there.
  sync_cluster();
}

/// A descriptor for boxes of a whole panel of `View`. Its tensor is a placeholder.
template <class View>
CUtensorMap model_map(void* anywhere) {
  using Layout = typename View::Layout;
  constexpr int kLines = Layout::kPanelBytes / Layout::kSpanBytes;
  return encode_tensor_map<Layout>(anywhere, {Layout::kPanelWidth, kLines}, {Layout::kSpanBytes},
                                   kLines);
}

template <class Config>
void launch_config(const Call& call) {
  const Choice& choice = call.choice;
  Params params{.models = {model_map<typename Config::InputTile::View>(call.workspace),
                           model_map<typename Config::WeightTile::View>(call.workspace)},
                .problem = call.problem,
                .tiling = choice.tiling,
                .clusters = choice.clusters,
                .groups = choice.groups,
                .workspace = call.workspace,
                .has_margin = call.has_margin};
  with_subtile_view<typename Config::Element>(call.problem, [&](auto view) {
    params.models[kOutMap] = model_map<decltype(view)>(call.workspace);
  });

  gpu::launch_with_shared<grouped_kernel<Config>, SharedMemory<Config>>(
      {.ctas = choice.clusters * choice.tiling.cluster_size,
       .threads = kRoles.threads(),
       .cluster_size = choice.tiling.cluster_size},
      params, call.stream);
}

template <class T, int kShapeIndex, Major kInputMajor>
void launch_by_weights(const Call& call) {
  call.problem.weights.major == Major::row
      ? launch_config<Config<T, kShapeIndex, kInputMajor, Major::row>>(call)
      : launch_config<Config<T, kShapeIndex, kInputMajor, Major::column>>(call);
}

template <class T, int kShapeIndex>
void launch_shape(const Call& call) {
  call.problem.inputs.major == Major::row ? launch_by_weights<T, kShapeIndex, Major::row>(call)
                                          : launch_by_weights<T, kShapeIndex, Major::column>(call);
}

/// Instantiates every row of `kShapes` for `T`, and launches the chosen one.
template <class T>
void launch(const Call& call) {
  gpu::with_row<kShapes.size()>(call.choice.shape,
                                [&]<size_t kRow>() { launch_shape<T, kRow>(call); });
}

}  // namespace pagewarp::gemm
