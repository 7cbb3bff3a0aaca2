// The streaming regime's product kernel, for both products and every format: persistent, with eight
// consumer warps and two producer warps.
//
// Under PDL the second product starts once the first has seen the routes. It needs only those to
// load its weights, so memory stays busy from one launch to the next:
//
//   first product    | wait | sort | weights, tokens, multiply ... gate |
//   second product          | sort | weights ...                   wait | tokens, multiply ...
#include <algorithm>
#include <cstdint>

#include "moe/sm90/streaming/consumer.cuh"
#include "moe/sm90/streaming/loaders.cuh"
#include "runtime/sm90/cta.cuh"

namespace pagewarp::experts::streaming {
namespace {

template <class Config>
__global__ void __launch_bounds__(kThreads, kCtasPerSm)
    streaming_kernel(const __grid_constant__ Params params) {
  auto& shared = gpu::shared_memory<SharedMemory<Config>>();
  if (threadIdx.x == 0) {
    shared.pipeline.init(kFillArrivals<Config>, kConsumerWarps);
    fence_barrier_init();
    for (int bits = 0; bits <= params.deepest.bits; ++bits) {
      ptx::prefetch_tensor_map(&params.weight_maps[bits]);
    }
  }
  for (int i = threadIdx.x; i < kMaxExperts; i += kThreads) shared.cursors[i] = 0;
  if (threadIdx.x < kSplitChoices) shared.token_tiles[threadIdx.x] = 0;
  __syncthreads();
  params.routes.are_ready ? ptx::fence_acquire_gpu() : ptx::wait_for_earlier_grids();
  gpu::allow_next_grid_unless(params.has_margin);
  const Split split = sort_routes(params, shared);

  constexpr int kPlacedThreads = kConsumerThreads + kWarpThreads;
  const int warp = warp_index();
  if (warp < kConsumerWarps) {
    ptx::named_barrier_sync(kPlacedBarrier, kPlacedThreads);
    Consumer<Config>(params, split, shared, warp).run();
  } else if (warp == kConsumerWarps) {
    load_weights(params, split, shared);
  } else {
    if (!one_warp_sorts(params)) place_routes(params, shared);
    ptx::named_barrier_arrive(kPlacedBarrier, kPlacedThreads);
    // The consumers write nothing before these tokens come, so this wait covers them too.
    ptx::wait_for_earlier_grids();
    load_tokens(params, split, shared);
  }
}

/// Deeper stages read longer runs of HBM, and narrower tiles end closer together. So the depth may
/// be split as far as it fills its stages. A split for each warp pays only for a token or two.
Split deepest_split(const Routes& routes, int cells) {
  const int most = !routes.may_split ? 1 : routes.tokens <= 2 ? kConsumerWarps : kConsumerWarps / 2;
  Split split{0};
  for (int count = 2; count <= most; count *= 2, ++split.bits) {
    const int idle_cells = ceil_div(cells, count) * count - cells;
    if (8 * idle_cells > cells) break;
  }
  return split;
}

template <class Config>
void launch_config(const Product& product, const Routes& routes, const Site& site) {
  // An SM has 228 KiB, of which CUDA takes one for each CTA.
  static_assert(sizeof(SharedMemory<Config>) <= (228 / kCtasPerSm - 1) * 1024);
  const int cells = ceil_div(product.weights.depth, Config::kCellDepth);
  Params params{.weight_maps = {},
                .feature_tiles = {},
                .deepest = deepest_split(routes, cells),
                .product = product,
                .routes = routes,
                .per_row = Divisor(routes.per_row),
                .cells = cells,
                .has_margin = site.has_margin};
  for (Split split{0}; split.bits <= params.deepest.bits; ++split.bits) {
    params.feature_tiles[split.bits] =
        Divisor(ceil_div(product.weights.half_rows, split.tile_features()));
    CUtensorMap& map = params.weight_maps[split.bits];
    if constexpr (Config::kIsPacked) {
      map =
          encode_chunk_map<Config::kFormat, Config::kCellChunks>(product, {split.warps(), kHalves});
    } else {
      map = encode_weight_map<typename Config::Layout>(product, {split.tile_features(), kHalves});
    }
  }

  // CTAs that could have no tile would only keep the next launch's off the SMs.
  const int most_tiles = product.routes * params.feature_tiles[params.deepest.bits].value();
  // Several CTAs for each SM would spread over a margin too.
  const int slots = site.sms * (site.has_margin ? 1 : kCtasPerSm);
  gpu::launch_with_shared<streaming_kernel<Config>, SharedMemory<Config>>(
      {.ctas = std::min(most_tiles, slots), .threads = kThreads}, params, site.stream);
}

}  // namespace

void launch(const Product& product, const Routes& routes, const Site& site) {
  using Bfloat16 = __nv_bfloat16;
  switch (product.format) {
    case WeightFormat::plain:
      return product.dtype == DType::bfloat16
                 ? launch_config<Config<Bfloat16, WeightFormat::plain>>(product, routes, site)
                 : launch_config<Config<__half, WeightFormat::plain>>(product, routes, site);
    case WeightFormat::fp8_block:
      return launch_config<Config<Bfloat16, WeightFormat::fp8_block>>(product, routes, site);
    case WeightFormat::mxfp4:
      return launch_config<Config<Bfloat16, WeightFormat::mxfp4>>(product, routes, site);
    case WeightFormat::int4:
      return launch_config<Config<Bfloat16, WeightFormat::int4>>(product, routes, site);
  }
}

}  // namespace pagewarp::experts::streaming
