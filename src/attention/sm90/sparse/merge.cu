// Split-KV's merge for lists: a warp for each 128 columns of each row of a shared tile.
#include "attention/sm90/common/split_merge_rows.cuh"
#include "attention/sm90/sparse/launch.hpp"
#include "runtime/cuda.hpp"
#include "runtime/sm90/cta.cuh"

namespace pagewarp::gpu::fwd::sparse {
namespace {

/// What an SM has registers for.
PAGEWARP_HOST_DEVICE constexpr int most_warps(int batch) {
  return batch == kSmallMergeBatch ? 32 : 16;
}

struct MergeParams {
  Problem problem;
  ListSchedule schedule;
  States states;
  bool has_margin;
};

PAGEWARP_HOST_DEVICE int row_parts(const Problem& problem) {
  return ceil_div(problem.v.width, kMergeColumns);
}

PAGEWARP_HOST_DEVICE int count_parts(const Problem& problem, const ListSchedule& schedule) {
  return schedule.shared_tiles * schedule.split_states * row_parts(problem);
}

template <class T, int kBatch>
__global__ void __launch_bounds__(most_warps(kBatch) * kWarpThreads, 1)
    merge_kernel(const __grid_constant__ MergeParams params) {
  const auto& [problem, schedule, states, has_margin] = params;
  allow_next_grid_unless(has_margin);
#pragma unroll 1
  for (int part = warp_index() * gridDim.x + blockIdx.x; part < count_parts(problem, schedule);
       part += gridDim.x * (blockDim.x / kWarpThreads)) {
    const int index = part / row_parts(problem);
    const Merge merge = schedule.merge(problem, index / schedule.split_states);
    const int row = index % schedule.split_states;
    ptx::wait_for_earlier_grids();
    if (merge.rows.contains(row)) {
      merge_columns<T, kBatch>(problem, states, merge, row,
                               part % row_parts(problem) * kMergeColumns);
    }
  }
}

/// Under PDL, CTAs that fit beside each other would all crowd onto the few SMs that the attention
/// leaves idle. Asking for this much keeps them apart.
struct MostOfAnSm {
  char unused[120 * 1024];
};

template <class T, int kBatch>
void launch_in_batches(const Call& call) {
  const auto& [problem, schedule, states, sms, has_margin, stream] = call;
  const int parts = count_parts(problem, schedule);
  const int ctas = lesser(parts, sms);
  launch_with_shared<merge_kernel<T, kBatch>, MostOfAnSm>(
      {.ctas = ctas, .threads = lesser(ceil_div(parts, ctas), most_warps(kBatch)) * kWarpThreads},
      MergeParams{problem, schedule, States::of(problem, states), has_margin}, stream);
}

template <class T>
void launch(const Call& call) {
  const bool few_splits =
      call.schedule.sharers.value() <= call.schedule.shared_tiles * kSmallMergeBatch;
  few_splits ? launch_in_batches<T, kSmallMergeBatch>(call)
             : launch_in_batches<T, kLargeMergeBatch>(call);
}

}  // namespace

void launch_merges(const Call& call) {
  call.problem.dtype == DType::bfloat16 ? launch<__nv_bfloat16>(call) : launch<__half>(call);
}

}  // namespace pagewarp::gpu::fwd::sparse
