// The tiled regime's product kernel, for every format and both passes. It is persistent, with one
// CTA an SM, and uses warp specialisation: two consumer warpgroups, and four single warps.
//
//   tile scheduler ──► tiles ──► two loaders ──► TMA ──────────────────────► consumers ──► TMA
//                                     └────────► cp.async ──► forwarder ──────┘
#pragma once

#include <type_traits>

#include "moe/sm90/tiled/consumer.cuh"
#include "moe/sm90/tiled/forwarder.cuh"
#include "moe/sm90/tiled/fp8_consumer.cuh"
#include "moe/sm90/tiled/loader.cuh"
#include "moe/sm90/tiled/tile_scheduler.cuh"

namespace pagewarp::experts::tiled {

template <class Config>
PAGEWARP_DEVICE void init_barriers(const Params& params, SharedMemory<Config>& shared) {
  const int servers = kLoaders + (uses_cp_async<Config>(params) ? 1 : 0);
  const int tile_warps = (Config::kPingPong ? 1 : kConsumers) * kWarpgroupWarps;
  shared.pipeline.init(servers, params.cluster_size * tile_warps);
  for (Barrier& landed : shared.landed) landed.init(kLoaders * kWarpThreads);
  shared.queue.init(servers + kConsumers * kWarpgroupWarps, params.cluster_size * kLoaders);
  fence_barrier_init();
}

/// Only the scheduler waits for earlier grids: every other warp begins with a tile from it.
template <class Config>
__global__ void __launch_bounds__(kRoles.threads(), 1)
    tiled_kernel(const __grid_constant__ Params params) {
  auto& shared = gpu::shared_memory<SharedMemory<Config>>();
  if (threadIdx.x == 0) init_barriers(params, shared);
  __syncwarp();
  sync_cluster();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    ptx::shrink_registers<kRoles.server_registers>();
    if (warp < kLoaders) {
      Loader<Config>(params, shared, warp).run();
    } else if (warp == kLoaders) {
      if (uses_cp_async<Config>(params)) forward_tokens(params, shared);
    } else {
      ptx::wait_for_earlier_grids();
      gpu::allow_next_grid_unless(params.has_margin);
      TileScheduler<Config>(params, shared).run();
    }
  } else {
    ptx::grow_registers<kRoles.consumer_registers()>();
    using Own = std::conditional_t<Config::kIsScaled, Fp8Consumer<Config>, Consumer<Config>>;
    Own(params, shared, warp / kWarpgroupWarps - 1).run();
  }

  // A CTA's shared memory must outlive its partner's last arrival there.
  sync_cluster();
}

template <class Config>
void encode_maps(Params& params) {
  using Subtile = typename Config::Subtiles::Layout;
  const Product& product = params.product;
  const auto places_map = [&]<class Layout>(Layout, const Rows& rows, int parts, int box_rows) {
    return encode_ragged_map<Layout>(rows, product.routes, product.weights.half_rows, parts,
                                     box_rows);
  };

  if constexpr (Config::kSumsPlaces) {
    params.weight_map = product.major == Major::row
                            ? encode_weight_map<typename SubtileByColumns<Config>::Layout>(
                                  product, {kFragmentRows, 1})
                            : encode_weight_map<Subtile>(product, {Config::kSubtileTokens, 1});
    params.halves_map =
        places_map(typename Config::WeightStage::Layout{}, product.halves, kHalves, Config::kDepth);
    return;
  } else if constexpr (Config::kFeed == Feed::widened) {
    params.weight_map =
        encode_chunk_map<Config::kFormat, 1>(product, {Config::kTileFeatures / kChunkRows, 1});
  } else {
    using Layout = typename Config::WeightStage::Layout;
    params.weight_map = encode_weight_map<Layout>(product, {Layout::kBytes / kLineBytes, 1});
  }
  if (params.places.token_at == nullptr) {
    params.token_map = encode_ragged_map<typename Config::TokenStage::Layout>(
        product.in, product.routes, product.weights.depth, 1, Config::kBoxTokens);
  }
  params.halves_map = places_map(Subtile{}, product.halves, kHalves, Config::kSubtileTokens);
  params.gated_map = product.gated.scales != nullptr
                         ? places_map(Fp8Subtile::Layout{}, product.gated, 1, kWarpRows)
                         : places_map(Subtile{}, product.gated, 1, Config::kSubtileTokens);
}

template <class Config>
void launch_config(const Product& product, const Places& places, const Site& site,
                   const GateBackward& gate_backward = {}) {
  // An odd tile leaves its partner idle. Sharing the tokens is worth a fifth of the time under
  // ping-pong, and a sixteenth with the wider tiles.
  constexpr int kLeastOddTiles = Config::kPingPong ? 5 : 17;
  const int tiles = ceil_div(product.weights.half_rows, Config::kTileFeatures);
  const bool pairs = (tiles % 2 == 0 || tiles >= kLeastOddTiles) && site.sms > 1;
  const int cluster_size = pairs ? kMostClusterSize : 1;
  Params params{.weight_map = {},
                .token_map = {},
                .halves_map = {},
                .gated_map = {},
                .product = product,
                .places = places,
                .gate_backward = gate_backward,
                .cluster_size = cluster_size,
                .clusters = site.sms / cluster_size,
                .has_margin = site.has_margin};
  encode_maps<Config>(params);
  gpu::launch_with_shared<tiled_kernel<Config>, SharedMemory<Config>>(
      {.ctas = params.clusters * cluster_size,
       .threads = kRoles.threads(),
       .cluster_size = cluster_size},
      params, site.stream);
}

template <Pass kPass, Schedule kSchedule = Schedule::ping_pong>
void launch_16_bits(const Product& product, const Places& places, const Site& site,
                    const GateBackward& gate_backward = {}) {
  const auto launch =
      product.dtype == DType::bfloat16
          ? launch_config<Config<__nv_bfloat16, WeightFormat::plain, kSchedule, kPass>>
          : launch_config<Config<__half, WeightFormat::plain, kSchedule, kPass>>;
  launch(product, places, site, gate_backward);
}

}  // namespace pagewarp::experts::tiled
