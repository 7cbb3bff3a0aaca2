// Half a warp quantises a head, a strip to each lane.
#include "indexer/problem/queries.hpp"
#include "indexer/sm90/select_keys.hpp"
#include "pagewarp/device/ptx.cuh"
#include "pagewarp/device/warp.cuh"
#include "rowwise/sm90/global_memory.cuh"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu {
namespace {

using indexer::kHeadStrips;

constexpr int kThreads = 256;
constexpr int kRowsPerCta = kThreads / kHeadStrips;

__global__ void __launch_bounds__(kThreads)
    quantise_queries_kernel(const __grid_constant__ indexer::QueryProblem problem) {
  ptx::allow_next_grid();
  ptx::wait_for_earlier_grids();

  const auto row = static_cast<int>(blockIdx.x * kRowsPerCta + threadIdx.x / kHeadStrips);
  const auto strip = static_cast<int>(threadIdx.x % kHeadStrips);
  const bool used = row < problem.rows();
  const Strip values = used ? problem.read<GlobalMemory>(row, strip) : Strip{};
  float peak = indexer::peak_of(values);
  PAGEWARP_UNROLL
  for (int distance = 1; distance < kHeadStrips; distance *= 2) {
    peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, distance));
  }
  if (used) problem.write<GlobalMemory>(row, strip, values, peak);
}

}  // namespace

void quantise_queries(const indexer::QueryProblem& problem, Device device, void* stream) {
  hopper_hardware(device);
  const CurrentDevice current(device);
  launch_dependent(quantise_queries_kernel,
                   {.ctas = ceil_div(problem.rows(), kRowsPerCta), .threads = kThreads},
                   static_cast<cudaStream_t>(stream), problem);
}

}  // namespace pagewarp::gpu
