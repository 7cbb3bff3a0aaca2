// The indexer's scores, for prefill and decode: a persistent kernel that reads the FP8 pages in
// place by TMA and multiplies them on the FP8 tensor cores.
#include <numeric>

#include "indexer/sm90/scores/consumer.cuh"
#include "indexer/sm90/scores/loaders.cuh"
#include "pagewarp/device/tensor_map.cuh"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu::index {
namespace {

/// `kHeads` is the queries' heads, padded.
template <int kHeads>
__global__ void __launch_bounds__(kRoles.threads(), 1)
    score_kernel(const __grid_constant__ ScoreParams params) {
  auto& shared = shared_memory<ScoreMemory>();
  const Pass& pass = params.pass;
  if (threadIdx.x == kRoles.threads() - 1) {
    shared.key_pipeline.init(1, kConsumerWarps);
    shared.query_pipeline.init(kQueryArrivals, kConsumerWarps);
    fence_barrier_init();
    ptx::prefetch_tensor_map(&params.key_map);
  }
  ptx::wait_for_earlier_grids();
  allow_next_grid_unless(pass.has_margin);  // Only now, so that the top-k may read the lengths.
  TileScheduler<kTileColumns / kHeads>(pass, shared).count_blocks();

  const int warp = warp_index();
  if (warp < kWarpgroupWarps) {
    ptx::shrink_registers<kRoles.server_registers>();
    warp < kKeyWarps ? load_keys<kHeads>(params, shared, warp) : load_queries<kHeads>(pass, shared);
  } else {
    ptx::grow_registers<kRoles.consumer_registers()>();
    Consumer<kHeads>(pass, shared, warp / kWarpgroupWarps - 1).run();
  }
}

template <int kHeads>
void launch_for_heads(const ScoreParams& params, cudaStream_t stream) {
  if constexpr (kHeads < indexer::kMaxHeads) {
    if (params.pass.problem.q.heads > kHeads) return launch_for_heads<2 * kHeads>(params, stream);
  }
  launch_with_shared<score_kernel<kHeads>, ScoreMemory>(
      {.ctas = params.pass.sms, .threads = kRoles.threads()}, params, stream);
}

}  // namespace

void launch_scores(const Pass& pass, cudaStream_t stream) {
  constexpr int kLeastHeads = 32;
  const PagedTensor& codes = pass.problem.codes;
  const int box_rows = std::gcd(codes.page_size, kBlockKeys);
  const CUtensorMap key_map = encode_tensor_map<KeyTile::Layout>(
      codes.data, {codes.width, codes.page_size, 1, codes.pages},
      {codes.token_stride, 0, codes.page_stride}, box_rows, L2Fetch::bytes_128);
  launch_for_heads<kLeastHeads>({key_map, pass, box_rows}, stream);
}

}  // namespace pagewarp::gpu::index
