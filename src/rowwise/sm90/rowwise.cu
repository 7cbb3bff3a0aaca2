// Appending and merging are both independent steps of one strip, so they share one kernel shape.
#include <algorithm>

#include "pagewarp/device/ptx.cuh"
#include "pagewarp/device/warp.cuh"
#include "pagewarp/merge.hpp"
#include "rowwise/problem/append.hpp"
#include "rowwise/sm90/global_memory.cuh"
#include "rowwise/sm90/rowwise.hpp"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxCtasPerSm = 32;  // Several waves, so that a partial last one costs little.
constexpr int kFewParts = 8;
constexpr int kMaxMergeWarps = kMaxMergeParts / kFewParts;

struct Append {
  AppendProblem problem;

  PAGEWARP_DEVICE void operator()(int64_t step) const {
    run_step<GlobalMemory, Grain::strip>(problem, step);
  }
};

/// The parts travel as kernel parameters, since a call has no device memory of its own.
template <int kCapacity>
struct Merge {
  MergeProblem problem;
  MergeOperand parts[kCapacity];

  PAGEWARP_DEVICE void operator()(int64_t step) const {
    merge_strip<GlobalMemory>(problem, parts, step);
  }
};

template <class Job>
__global__ void __launch_bounds__(kThreads)
    strip_kernel(const __grid_constant__ Job job, const int64_t steps) {
  // The next kernel may set itself up now. Its own wait covers this one.
  ptx::allow_next_grid();
  ptx::wait_for_earlier_grids();

  const int64_t threads = int64_t{gridDim.x} * kThreads;
  for (int64_t step = int64_t{blockIdx.x} * kThreads + threadIdx.x; step < steps; step += threads) {
    job(step);
  }
}

/// With many parts, a thread would wait for each in turn. So a CTA has a strip for each lane, and
/// a warp for each `kFewParts`.
__global__ void __launch_bounds__(kMaxMergeWarps* kWarpThreads)
    many_parts_kernel(const __grid_constant__ Merge<kMaxMergeParts> job, const int64_t strips) {
  __shared__ float peaks[kMaxMergeWarps][kWarpThreads];
  __shared__ WeightedStrip sums[kMaxMergeWarps][kWarpThreads];
  ptx::allow_next_grid();
  // As constants, the parts would miss their cache one line at a time. So their address is hidden
  // from the compiler, and they are read as ordinary memory.
  const MergeOperand* parts = job.parts;
  asm volatile("" : "+l"(parts));
  ptx::wait_for_earlier_grids();

  const int warp = warp_index();
  const int warps = blockDim.x / kWarpThreads;
  const int lane = lane_index();
  const Range own{warp * kFewParts, lesser((warp + 1) * kFewParts, job.problem.parts)};
  for (int64_t first = int64_t{blockIdx.x} * kWarpThreads; first < strips;
       first += int64_t{gridDim.x} * kWarpThreads) {
    const bool exists = first + lane < strips;
    const StripMerge<GlobalMemory> merge(job.problem, parts, exists ? first + lane : first);
    peaks[warp][lane] = merge.peak_of(own);
    __syncthreads();
    float peak = -INFINITY;
    for (int i = 0; i < warps; ++i) peak = fmaxf(peak, peaks[i][lane]);
    WeightedStrip all = sums[warp][lane] = merge.weigh(own, peak);
    __syncthreads();
    if (warp > 0 || !exists) continue;
    for (int i = 1; i < warps; ++i) all.add(1, sums[i][lane].sum, sums[i][lane].total);
    merge.write(all, peak);
  }
}

/// Each CTA of `threads` takes `cta_steps` at a time.
template <class Job>
void launch(const Job& job, int64_t steps, Device device, void* stream,
            void (*kernel)(Job, int64_t) = strip_kernel<Job>, int threads = kThreads,
            int cta_steps = kThreads) {
  const int64_t most_ctas = int64_t{hopper_hardware(device).sms} * kMaxCtasPerSm;
  if (steps == 0) return;
  const auto ctas = static_cast<int>(std::min((steps + cta_steps - 1) / cta_steps, most_ctas));
  const CurrentDevice current(device);
  launch_dependent(kernel, {.ctas = ctas, .threads = threads}, static_cast<cudaStream_t>(stream),
                   job, steps);
}

template <int kCapacity>
Merge<kCapacity> job_for(const MergeProblem& problem, std::span<const MergeOperand> parts) {
  Merge<kCapacity> job{problem, {}};
  std::copy(parts.begin(), parts.end(), job.parts);
  return job;
}

}  // namespace

void append(const AppendProblem& problem, Device device, void* stream) {
  Append job{problem};
  launch(job, step_count<Grain::strip>(problem), device, stream);
}

void merge(const MergeProblem& problem, std::span<const MergeOperand> parts, Device device,
           void* stream) {
  const int64_t strips = problem.grid.strips();
  // A launch copies all of its parameters, and room for every part is 20 KB of them.
  if (problem.parts <= kFewParts) {
    launch(job_for<kFewParts>(problem, parts), strips, device, stream);
  } else {
    launch(job_for<kMaxMergeParts>(problem, parts), strips, device, stream, many_parts_kernel,
           ceil_div(problem.parts, kFewParts) * kWarpThreads, kWarpThreads);
  }
}

}  // namespace pagewarp::gpu
