// Sparse MLA, for prefill and decode: a persistent CTA takes up to 64 heads of one row at a time
// through that row's lists. The queries live in registers. That halves what the score product reads
// from shared memory, and leaves room for a third stage of keys.
#include "attention/sm90/sparse/mla/consumers.cuh"
#include "attention/sm90/sparse/mla/loader.cuh"
#include "runtime/cuda.hpp"
#include "runtime/sm90/cta.cuh"

namespace pagewarp::gpu::fwd::sparse::mla {
namespace {

template <class Config>
__global__ void __launch_bounds__(kThreads, 1)
    sparse_mla_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_memory<SharedMemory>();
  allow_next_grid_unless(params.has_margin);
  if (threadIdx.x == 0) {
    shared.pipeline.init(Loader<Config>::kArrivals, Config::kClusterSize * 2 * kWarpgroupWarps);
    for (Barrier& barrier : shared.passed_on) barrier.init(kWarpgroupWarps);
    fence_barrier_init();
  }
  // The loaders wait for earlier grids, and the consumers for the loaders.
  Config::kClusterSize > 1 ? sync_cluster() : __syncthreads();

  const int warpgroup = warp_index() / kWarpgroupWarps;
  if (warpgroup == 0) {
    ptx::shrink_registers<Config::kLoaderRegisters>();
    Loader<Config>(params, shared).run();
  } else if (warpgroup == 1) {
    ptx::grow_registers<Config::kScorerRegisters>();
    Scorer<Config>(params, shared).run();
  } else {
    ptx::grow_registers<Config::kFollowerRegisters>();
    Follower<Config>(params, shared).run();
  }
  if (Config::kClusterSize > 1) sync_cluster();  // The partner may still signal this CTA.
}

template <class Config>
void launch_config(const Params& params, cudaStream_t stream) {
  launch_with_shared<sparse_mla_kernel<Config>, SharedMemory>(
      {.ctas = params.schedule.ctas * Config::kClusterSize,
       .threads = kThreads,
       .cluster_size = Config::kClusterSize},
      params, stream);
}

template <int kWidth>
void launch_for_width(const Params& params, cudaStream_t stream) {
  if (params.schedule.tile_tokens > 1) {
    launch_config<Config<kWidth, Sharing::tokens>>(params, stream);
  } else if (params.schedule.tile_rows > kTileRows) {
    launch_config<Config<kWidth, Sharing::cluster>>(params, stream);
  } else {
    launch_config<Config<kWidth, Sharing::none>>(params, stream);
  }
}

}  // namespace

void launch(const Call& call, const std::array<SlotLists, 2>& sources, const ListUnions& unions) {
  const Problem& problem = call.problem;
  const int tile_tokens = call.schedule.tile_tokens;
  const auto source = [&](int index) {
    SlotLists slots = sources.at(index);
    if (tile_tokens == 1) return slots;
    const int room = tile_tokens * slots.lists.top;
    slots.lists = {.entries = unions.entries[index],
                   .token_stride = room,
                   .top = room,
                   .counts = unions.counts[index]};
    return slots;
  };
  const Params params{.problem = problem,
                      .sources = {source(0), source(1)},
                      .unions = unions,
                      .schedule = call.schedule,
                      .logits = LogitMap::of(problem.scale, problem.softcap),
                      .states = States::of(problem, call.states),
                      .has_margin = call.has_margin,
                      .reads_keys_once = !looks_like_a_prompt(problem)};
  problem.k.width > 0 ? launch_for_width<kLatentDim + kRotaryDim>(params, call.stream)
                      : launch_for_width<kLatentDim>(params, call.stream);
}

}  // namespace pagewarp::gpu::fwd::sparse::mla
