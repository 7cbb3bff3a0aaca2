// The kernel behind `pagewarp::find_prefixes`: one CTA, with a thread for each sequence.
#include "attention/schedule/prefix_finder.hpp"
#include "attention/sm90/planner/device_plan.hpp"
#include "pagewarp/device/ptx.cuh"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu {
namespace {

constexpr int kThreads = 1024;

struct WholeCta {
  template <class Step>
  PAGEWARP_DEVICE static void for_each(int count, Step step) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += kThreads) step(i);
    __syncthreads();
  }

  PAGEWARP_DEVICE static void add(int& place, int value) { atomicAdd(&place, value); }
  PAGEWARP_DEVICE static void lower(int& place, int value) { atomicMin(&place, value); }
  PAGEWARP_DEVICE static void raise(int& place, int value) { atomicMax(&place, value); }
};

__global__ void __launch_bounds__(kThreads)
    find_prefixes(const __grid_constant__ Problem problem, PrefixTree* tree) {
  __shared__ PrefixSearch search;
  ptx::wait_for_earlier_grids();
  PrefixFinder<WholeCta>(problem, *tree, search).run();
}

}  // namespace

void launch_prefix_finder(const Problem& problem, PrefixTree* tree, cudaStream_t stream) {
  launch_dependent(find_prefixes, {.ctas = 1, .threads = kThreads}, stream, problem, tree);
}

}  // namespace pagewarp::gpu
