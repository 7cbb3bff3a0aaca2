// The tiled regime's sort of the routes by expert. Further CTAs beside it quantise the tokens.
//
// It is a counting sort, and a stable one, since the weights' gradients are sums in this order. So
// each CTA takes a run of the routes, and each warp a run of those, with counters of its own in
// shared memory. If there are several CTAs, a launch before gives each the others' totals.
#include <algorithm>

#include "moe/sm90/claim.cuh"
#include "moe/sm90/launch.hpp"
#include "moe/sm90/quantise.cuh"
#include "runtime/sm90/collectives.cuh"
#include "runtime/sm90/cta.cuh"

namespace pagewarp::experts {
namespace {

constexpr int kRoutingWarps = gpu::kMaxSummingWarps;
constexpr int kRoutingThreads = kRoutingWarps * kWarpThreads;
constexpr int kRouteBatch = 4;  ///< Loads that wait for memory together.

struct RoutingParams {
  Problem problem;
  Routing routing;
  Activations quantised;
  int sorters;
  bool has_margin;
};

/// Each warp's count of each expert follows it.
struct SharedMemory {
  gpu::CtaSums<int> scan;

  PAGEWARP_DEVICE int* counts(int warp, int experts) {
    return reinterpret_cast<int*>(this + 1) + warp * experts;
  }
};

struct Route {
  int index;
  int expert;    ///< -1 for none.
  float weight;  ///< Only if it is asked for.
};

PAGEWARP_DEVICE float weight_of(const Problem& problem, int route) {
  const int token = route / problem.top_k;
  const int choice = route - token * problem.top_k;
  return problem.dtype == DType::bfloat16 ? read<__nv_bfloat16>(problem.weights, token, choice)
                                          : read<__half>(problem.weights, token, choice);
}

/// Calls `visit(route)` for the warp's routes in order, 32 at a time, and a few past the last.
template <class Visit>
PAGEWARP_DEVICE void for_own_routes(const RoutingParams& params, bool with_weights, Visit visit) {
  const Problem& problem = params.problem;
  const int length = ceil_div(problem.routes(), params.sorters * kRoutingThreads) * kWarpThreads;
  const int begin = (blockIdx.x * kRoutingWarps + warp_index()) * length;
  const int end = lesser(begin + length, problem.routes());
#pragma unroll 1
  for (int first = begin; first < end; first += kRouteBatch * kWarpThreads) {
    const auto index = [&](int i) { return first + i * kWarpThreads + lane_index(); };
    int64_t ids[kRouteBatch];
    float weights[kRouteBatch];
    PAGEWARP_UNROLL
    for (int i = 0; i < kRouteBatch; ++i) {
      ids[i] = index(i) < end ? problem.choices.id_of(index(i)) : -1;
      weights[i] = index(i) < end && with_weights ? weight_of(problem, index(i)) : 0;
    }
    PAGEWARP_UNROLL
    for (int i = 0; i < kRouteBatch; ++i) {
      if (first + i * kWarpThreads >= end) break;
      visit(Route{index(i), problem.choices.expert_for(ids[i]), weights[i]});
    }
  }
}

PAGEWARP_DEVICE void count_routes(const RoutingParams& params, int* counts) {
  for_own_routes(params, false, [&](const Route& route) {
    if (route.expert >= 0) atomicAdd(&counts[route.expert], 1);
  });
  __syncthreads();
}

__global__ void __launch_bounds__(kRoutingThreads)
    count_kernel(const __grid_constant__ RoutingParams params) {
  __shared__ int counts[kMaxExperts];
  const int experts = params.problem.choices.experts;
  gpu::allow_next_grid_unless(params.has_margin);
  for (int expert = threadIdx.x; expert < experts; expert += kRoutingThreads) counts[expert] = 0;
  __syncthreads();
  ptx::wait_for_earlier_grids();
  count_routes(params, counts);
  for (int expert = threadIdx.x; expert < experts; expert += kRoutingThreads) {
    params.routing.counts[blockIdx.x * experts + expert] = counts[expert];
  }
}

/// Turns each warp's counts into the places at which its routes start. A thread has an expert.
PAGEWARP_DEVICE void find_first_places(const RoutingParams& params, SharedMemory& shared) {
  const int experts = params.problem.choices.experts;
  int placed = 0;
  for (int first = 0; first < experts; first += kRoutingThreads) {
    const int expert = first + threadIdx.x;
    int total = 0;
    int earlier = 0;  // In the CTAs before this one.
    if (expert < experts && params.sorters == 1) {
      for (int warp = 0; warp < kRoutingWarps; ++warp)
        total += shared.counts(warp, experts)[expert];
    } else if (expert < experts) {
#pragma unroll 16
      for (int sorter = 0; sorter < params.sorters; ++sorter) {
        if (sorter == blockIdx.x) earlier = total;
        total += params.routing.counts[sorter * experts + expert];
      }
    }
    const gpu::Sums<int> sums = shared.scan.of(total, lesser(experts - first, kRoutingThreads));
    if (expert < experts) {
      if (blockIdx.x == 0) params.routing.offsets[expert + 1] = placed + sums.before + total;
      int place = placed + sums.before + earlier;
      for (int warp = 0; warp < kRoutingWarps; ++warp) {
        int& count = shared.counts(warp, experts)[expert];
        place += count;
        count = place - count;
      }
    }
    placed += sums.total;
    __syncthreads();
  }
}

PAGEWARP_DEVICE void sort_routes(const RoutingParams& params) {
  auto& shared = gpu::shared_memory<SharedMemory>();
  const Problem& problem = params.problem;
  const Routing& routing = params.routing;
  int* const counts = shared.counts(warp_index(), problem.choices.experts);

  for (int i = lane_index(); i < problem.choices.experts; i += kWarpThreads) counts[i] = 0;
  __syncwarp();
  ptx::wait_for_earlier_grids();
  if (blockIdx.x == 0 && threadIdx.x < kMostProducts) {
    routing.offsets[0] = 0;
    routing.counters[threadIdx.x] = 0;
  }
  count_routes(params, counts);
  find_first_places(params, shared);

  for_own_routes(params, routing.weight_at != nullptr, [&](const Route& route) {
    const int place = claim_next(counts, route.expert);
    if (route.index < problem.routes()) routing.place_of[route.index] = place;
    if (place < 0) return;
    routing.token_at[place] = route.index / problem.top_k;
    if (routing.weight_at != nullptr) routing.weight_at[place] = route.weight;
  });
}

__global__ void __launch_bounds__(kRoutingThreads)
    routing_kernel(const __grid_constant__ RoutingParams params) {
  gpu::allow_next_grid_unless(params.has_margin);
  if (blockIdx.x < params.sorters) return sort_routes(params);

  ptx::wait_for_earlier_grids();
  const Problem& problem = params.problem;
  const int token = (blockIdx.x - params.sorters) * kRoutingWarps + warp_index();
  if (token < problem.tokens) quantise_row(problem.x, params.quantised, token, problem.hidden());
}

}  // namespace

void launch_routing(const Problem& problem, const Routing& routing, const Activations& quantised,
                    const Site& site) {
  // Up to two batches, a second launch would cost more than it saves.
  const int batches = ceil_div(problem.routes(), kRouteBatch * kRoutingThreads);
  const int sorters = batches <= 2 ? 1 : std::min(batches, kMostSorters);
  const RoutingParams params{problem, routing, quantised, sorters, site.has_margin};
  if (sorters > 1) {
    gpu::launch_dependent(count_kernel, {.ctas = sorters, .threads = kRoutingThreads}, site.stream,
                          params);
  }
  gpu::launch_with_shared<routing_kernel, SharedMemory>(
      {.ctas =
           sorters + (quantised.scales != nullptr ? ceil_div(problem.tokens, kRoutingWarps) : 0),
       .threads = kRoutingThreads,
       .shared_bytes =
           sizeof(SharedMemory) + sizeof(int) * kRoutingWarps * problem.choices.experts},
      params, site.stream);
}

}  // namespace pagewarp::experts
