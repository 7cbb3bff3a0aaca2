// Split-KV's merge kernels. Both have a CTA for each of the schedule's merges.
#include "attention/sm90/common/split_merge.hpp"
#include "attention/sm90/common/split_merge_rows.cuh"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu {
namespace {

constexpr int kMaxWarps = 16;

struct MergeParams {
  Problem problem;
  const Merge* merges;
  States states;
};

template <class T, int kBatch>
__global__ void __launch_bounds__(kMaxWarps* kWarpThreads, kBatch == kSmallMergeBatch ? 2 : 1)
    merge_kernel(const __grid_constant__ MergeParams params) {
  ptx::allow_next_grid();
  ptx::wait_for_earlier_grids();

  const auto& [problem, merges, states] = params;
  const Merge merge = merges[blockIdx.x];
  if (merge.splits == 0) return;
  merge_rows<T, kBatch>(problem, states, merge, warp_index(), blockDim.x / kWarpThreads);
}

/// A bit for each merge that has splits: lane i has those from 32 i on.
PAGEWARP_DEVICE unsigned open_merges(const Merge* merges) {
  constexpr int kWords = ceil_div(Schedule::kMaxMerges, kWarpThreads);
  int splits[kWords];
  PAGEWARP_UNROLL
  for (int word = 0; word < kWords; ++word) {
    const unsigned index = word * kWarpThreads + lane_index();
    splits[word] = index < gridDim.x ? merges[index].splits : 0;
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

/// One warp makes the call.
PAGEWARP_DEVICE void find_share(const Merge* merges, Share& share) {
  const unsigned open = open_merges(merges);
  const auto [before, count] = warp_sums(__popc(open));
  share.ctas = 0;
  if (count == 0) return;
  const int nth = blockIdx.x % count;
  const bool has_nth = Range{before, before + __popc(open)}.contains(nth);
  const int own = has_nth ? lane_index() * kWarpThreads + __fns(open, 0, nth - before + 1) : 0;
  copy_as_warp(share.merge, merges[__reduce_max_sync(kWholeWarp, own)]);
  share.rank = blockIdx.x / count;
  share.ctas = ceil_div(gridDim.x - nth, count);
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

  if (warp_index() == 0) find_share(params.merges, share);
  __syncthreads();
  if (share.ctas == 0) return;
  if (share.merge.splits <= kSmallMergeBatch) {
    merge_share<T, kRowChunks>(params, share);
  } else {
    merge_share<T, 1>(params, share);
  }
}

/// The small kernel takes half as many SMs from the launch that follows, while it waits under PDL.
template <class T>
auto kernel_for(const Problem& problem, const Schedule& schedule) {
  if (problem.v.width > 2 * kMergeColumns) return shared_merge_kernel<T>;
  return expects_few_splits(problem, schedule) ? merge_kernel<T, kSmallMergeBatch>
                                               : merge_kernel<T, kLargeMergeBatch>;
}

}  // namespace

void launch_merges(const Problem& problem, const Schedule& schedule, const DevicePlan& plan,
                   cudaStream_t stream) {
  const MergeParams params{problem, plan.merges, States::of(problem, plan.states)};
  const auto kernel = problem.dtype == DType::bfloat16
                          ? kernel_for<__nv_bfloat16>(problem, schedule)
                          : kernel_for<__half>(problem, schedule);
  // Beside the tile queue most merges are empty, and smaller CTAs can all be resident at once.
  const int most_warps = schedule.route == Route::both ? 8 : kMaxWarps;
  const int warps = lesser(expected_rows(problem), most_warps);
  launch_dependent(kernel, {.ctas = schedule.merges(), .threads = warps * kWarpThreads}, stream,
                   params);
}

}  // namespace pagewarp::gpu
