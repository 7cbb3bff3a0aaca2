// The first launch of a product whose rows come sorted by expert. A warp has a row.
#include "moe/sm90/launch.hpp"
#include "moe/sm90/quantise.cuh"
#include "runtime/sm90/cta.cuh"

namespace pagewarp::experts {
namespace {

constexpr int kDispatchWarps = 16;

struct DispatchParams {
  ProductProblem problem;
  Routing routing;
  int* ids;
  Activations quantised;
  bool has_margin;
};

/// The running maximum of the caller's ends, within the rows. So whatever they hold, no two experts
/// share a row. One warp makes the call.
PAGEWARP_DEVICE void clamp_ends(const ProductProblem& problem, int* ends) {
  int earlier = 0;
  for (int first = 0; first < problem.experts; first += kWarpThreads) {
    const int expert = first + lane_index();
    int end = clamped(problem.ends[lesser(expert, problem.experts - 1)], earlier, problem.rows);
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      end = greater(end, __shfl_up_sync(kWholeWarp, end, distance));
    }
    ends[expert] = end;
    earlier = __shfl_sync(kWholeWarp, end, kWarpThreads - 1);
  }
}

__global__ void __launch_bounds__(kDispatchWarps* kWarpThreads)
    dispatched_kernel(const __grid_constant__ DispatchParams params) {
  __shared__ int ends[kMaxExperts];
  const ProductProblem& problem = params.problem;
  gpu::allow_next_grid_unless(params.has_margin);
  ptx::wait_for_earlier_grids();
  if (warp_index() == 0) clamp_ends(problem, ends);
  __syncthreads();

  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) params.routing.counters[0] = 0;
    for (int i = threadIdx.x; i <= problem.experts; i += blockDim.x) {
      params.routing.offsets[i] = i == 0 ? 0 : ends[i - 1];
    }
  }
  for (int row = blockIdx.x * kDispatchWarps + warp_index(); row < problem.rows;
       row += gridDim.x * kDispatchWarps) {
    if (params.ids != nullptr) {
      int ended = 0;
      for (int i = lane_index(); i < problem.experts; i += kWarpThreads) ended += ends[i] <= row;
      params.ids[row] = __reduce_add_sync(kWholeWarp, ended);
    }
    if (row >= ends[problem.experts - 1]) {
      const int width = problem.weights.half_rows * (problem.is_gated ? 1 : kHalves);
      for (int i = lane_index(); i < width / kVectorFeatures; i += kWarpThreads) {
        vectors_of(problem.out, row)[i] = {};
      }
    } else if (params.quantised.scales != nullptr) {
      quantise_row(problem.x, params.quantised, row, problem.weights.depth);
    }
  }
}

}  // namespace

void launch_dispatched(const ProductProblem& problem, const Routing& routing, int* ids,
                       const Activations& quantised, const Site& site) {
  constexpr int kCtasPerSm = 4;
  gpu::launch_dependent(
      dispatched_kernel,
      {.ctas = lesser(ceil_div(problem.rows, kDispatchWarps), kCtasPerSm * site.sms),
       .threads = kDispatchWarps * kWarpThreads},
      site.stream, DispatchParams{problem, routing, ids, quantised, site.has_margin});
}

}  // namespace pagewarp::experts
