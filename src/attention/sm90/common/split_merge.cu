// Split-KV's merge kernels. They have at most one CTA an SM. Under PDL all then start early and
// wait together, and none holds up the launch that follows.
#include "attention/sm90/common/split_merge.hpp"
#include "attention/sm90/common/split_merge_rows.cuh"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu {
namespace {

constexpr int kMaxWarps = 16;

struct MergeParams {
  Problem problem;
  const Merge* merges;
  int count;
  States states;
};

/// Of every `gridDim.x` merges a CTA has one. Each lane looks at one of those.
template <class T, int kBatch>
__global__ void __launch_bounds__(kMaxWarps* kWarpThreads, kBatch == kSmallMergeBatch ? 2 : 1)
    merge_kernel(const __grid_constant__ MergeParams params) {
  ptx::allow_next_grid();
  ptx::wait_for_earlier_grids();

  const auto& [problem, merges, count, states] = params;
  const int own = blockIdx.x + lane_index() * gridDim.x;
  unsigned open = __ballot_sync(kWholeWarp, own < count && merges[own].splits > 0);
#pragma unroll 1
  for (; open != 0; open &= open - 1) {
    const Merge merge = merges[blockIdx.x + (__ffs(open) - 1) * gridDim.x];
    merge_rows<T, kBatch>(problem, states, merge, warp_index(), blockDim.x / kWarpThreads);
  }
}

/// A bit for each merge that has splits: lane i has those from 32 i on.
PAGEWARP_DEVICE unsigned open_merges(const Merge* merges, int count) {
  constexpr int kWords = ceil_div(Schedule::kMaxMerges, kWarpThreads);
  int splits[kWords];
  PAGEWARP_UNROLL
  for (int word = 0; word < kWords; ++word) {
    const int index = word * kWarpThreads + lane_index();
    splits[word] = index < count ? merges[index].splits : 0;
  }
  unsigned own = 0;
  PAGEWARP_UNROLL
  for (int word = 0; word < kWords; ++word) {
    const unsigned open = __ballot_sync(kWholeWarp, splits[word] > 0);
    if (lane_index() == word) own = open;
  }
  return own;
}

/// A CTA's merge, and its place among the CTAs that have the same.
struct Share {
  Merge merge;
  int rank;
  int ctas;
};

/// The CTAs go round the open merges, or the merges round the CTAs. `place` counts along, and past
/// the end the share has no CTAs. One warp makes the call.
PAGEWARP_DEVICE void find_share(const Merge* merges, unsigned open, int place, Share& share) {
  const auto [before, count] = warp_sums(__popc(open));
  const int places = greater(count, gridDim.x);
  share.ctas = 0;
  if (count == 0 || place >= places) return;
  const int nth = place % count;
  const bool has_nth = Range{before, before + __popc(open)}.contains(nth);
  const int own = has_nth ? lane_index() * kWarpThreads + __fns(open, 0, nth - before + 1) : 0;
  copy_as_warp(share.merge, merges[__reduce_max_sync(kWholeWarp, own)]);
  share.rank = place / count;
  share.ctas = ceil_div(places - nth, count);
}

/// The CTA's part of its merge. A warp has a large batch of loads in flight, of `kChunks` chunks.
template <class T, int kChunks>
PAGEWARP_DEVICE void merge_share(const MergeParams& params, const Share& share) {
  constexpr int kColumns = kChunks * kMergeColumns;
  const Range rows = share.merge.rows;
  const int row_parts = kColumns >= kMaxHeadDim ? 1 : ceil_div(params.states.width, kColumns);
#pragma unroll 1
  for (int part = warp_index() * share.ctas + share.rank; part < rows.size() * row_parts;
       part += share.ctas * (blockDim.x / kWarpThreads)) {
    merge_columns<T, kLargeMergeBatch / kChunks, kChunks>(
        params.problem, params.states, share.merge, rows.begin + part / row_parts,
        part % row_parts * kColumns);
  }
}

/// At MLA's width a merge is hundreds of kilobytes, or megabytes. So all CTAs share those that are
/// open, at the cost of one more trip to memory.
template <class T>
__global__ void __launch_bounds__(kMaxWarps* kWarpThreads, 1)
    shared_merge_kernel(const __grid_constant__ MergeParams params) {
  constexpr int kRowChunks = kMaxHeadDim / kMergeColumns;
  __shared__ Share share;
  ptx::allow_next_grid();
  ptx::wait_for_earlier_grids();

  const unsigned open = warp_index() == 0 ? open_merges(params.merges, params.count) : 0;
#pragma unroll 1
  for (int place = blockIdx.x; place < params.count; place += gridDim.x) {
    if (warp_index() == 0) find_share(params.merges, open, place, share);
    __syncthreads();
    if (share.ctas == 0) return;
    if (share.merge.splits <= kSmallMergeBatch) {
      merge_share<T, kRowChunks>(params, share);
    } else {
      merge_share<T, 1>(params, share);
    }
    __syncthreads();
  }
}

bool shares_merges(const Problem& problem) { return problem.v.width > 2 * kMergeColumns; }

/// The small kernel takes half as many SMs from the launch that follows, while it waits under PDL.
template <class T>
auto kernel_for(const Problem& problem, const Schedule& schedule) {
  if (shares_merges(problem)) return shared_merge_kernel<T>;
  return expects_few_splits(problem, schedule) ? merge_kernel<T, kSmallMergeBatch>
                                               : merge_kernel<T, kLargeMergeBatch>;
}

/// A smaller CTA starts and ends sooner, so it has only the warps that its rows keep busy. The tile
/// queue leaves most merges empty, and a warp that shares one takes whole rows at a time.
int count_warps(const Problem& problem, const Schedule& schedule) {
  const int rows = expected_rows(problem);
  if (!shares_merges(problem)) return lesser(rows, schedule.route == Route::both ? 8 : kMaxWarps);
  if (schedule.route == Route::tile_queue) return 4;
  return lesser(rows, schedule.route == Route::stream_k && rows > 32 ? kMaxWarps : 8);
}

}  // namespace

void launch_merges(const fwd::Call& call) {
  const auto& [problem, choice, plan, stream] = call;
  const Schedule& schedule = choice.schedule;
  const MergeParams params{problem, plan.merges, schedule.merges(),
                           States::of(problem, plan.states)};
  const auto kernel = problem.dtype == DType::bfloat16
                          ? kernel_for<__nv_bfloat16>(problem, schedule)
                          : kernel_for<__half>(problem, schedule);
  launch_dependent(kernel,
                   {.ctas = lesser(params.count, choice.sms),
                    .threads = count_warps(problem, schedule) * kWarpThreads},
                   stream, params);
}

}  // namespace pagewarp::gpu
