// Runs the planner on the device, as one CTA with a thread for each sequence.
#include "pagewarp/device/ptx.cuh"
#include "pagewarp/device/warp.cuh"
#include "plan/device_plan.hpp"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu {
namespace {

constexpr int kMaxThreads = 1024;

struct PlannerParams {
  Problem problem;
  Tiling tiling;
  DevicePlan plan;
};

__global__ void __launch_bounds__(kMaxThreads)
    plan_kernel(const __grid_constant__ PlannerParams params) {
  __shared__ Planner::Tally tallies[Planner::kClasses];
  static_assert(Planner::kClasses <= kWarpThreads);
  if (threadIdx.x < Planner::kClasses) tallies[threadIdx.x] = 0;
  __syncthreads();

  // The attention kernel may set itself up now. Its own wait covers this one.
  ptx::allow_next_grid();
  ptx::wait_for_earlier_grids();

  const DevicePlan& plan = params.plan;
  const Planner planner(params.problem, params.tiling, tallies);
  const auto fetch_add = [](Planner::Tally* tally, Planner::Tally amount) {
    return atomicAdd(tally, amount);
  };

  for (int i = threadIdx.x; i < plan.size; i += blockDim.x) {
    planner.count(read_sequence(params.problem, i), fetch_add);
  }
  __syncthreads();
  if (threadIdx.x == 0) *plan.counters = {.drawn = 0, .tickets = planner.turn_counts_into_starts()};
  __syncthreads();
  for (int i = threadIdx.x; i < plan.size; i += blockDim.x) {
    planner.place(read_sequence(params.problem, i), plan.entries, fetch_add);
  }
}

}  // namespace

void launch_planner(const Problem& problem, const Tiling& tiling, const DevicePlan& plan,
                    cudaStream_t stream) {
  PlannerParams params{problem, tiling, plan};
  void* arguments[]{&params};
  const int threads = lesser(ceil_div(plan.size, kWarpThreads) * kWarpThreads, kMaxThreads);
  launch_dependent(reinterpret_cast<const void*>(plan_kernel), {.ctas = 1, .threads = threads},
                   arguments, stream);
}

}  // namespace pagewarp::gpu
