// The kernel behind `pagewarp::plan`: one CTA, with a thread for each run of sequences.
#include "attention/schedule/start_hints.hpp"
#include "attention/sm90/planner/device_plan.hpp"
#include "pagewarp/device/ptx.cuh"
#include "runtime/cuda.hpp"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gpu {
namespace {

constexpr int kMaxHintThreads = kMaxSummingWarps * kWarpThreads;

__global__ void __launch_bounds__(kMaxHintThreads)
    find_start_hints(const __grid_constant__ Problem problem, int32_t* hints) {
  __shared__ CtaSums<int64_t> lengths;
  ptx::wait_for_earlier_grids();

  // Without the padding, of which a plan knows nothing.
  const int sequences = problem.batch;
  const int run = ceil_div(sequences, blockDim.x);
  const Range own{int(threadIdx.x) * run, lesser((threadIdx.x + 1) * run, sequences)};
  const auto length_of = [&](int i) {
    return stream_k_length(problem, hint_schedule(), read_sequence(problem, i));
  };

  int64_t length = 0;
  for (int i = own.begin; i < own.end; ++i) length += length_of(i);
  const Sums<int64_t> sums = lengths.of(length, blockDim.x);

  int64_t start = sums.before;
  for (int i = own.begin; i < own.end; ++i) {
    length = length_of(i);
    mark_start_hints(i, start, length, sums.total, hints);
    start += length;
  }
  if (sums.total > 0) return;
  for (int i = threadIdx.x; i < kStartHints; i += blockDim.x) hints[i] = 0;
}

}  // namespace

void launch_start_hints(const Problem& problem, int32_t* hints, cudaStream_t stream) {
  const int warps = clamped(ceil_div(problem.batch, kWarpThreads), 1, kMaxSummingWarps);
  launch_dependent(find_start_hints, {.ctas = 1, .threads = warps * kWarpThreads}, stream, problem,
                   hints);
}

}  // namespace pagewarp::gpu
