// The kernels that plan. Each is one CTA, with a thread for each sequence.
#include "pagewarp/device/ptx.cuh"
#include "plan/device_plan.hpp"
#include "plan/start_hints.hpp"
#include "plan/survey.hpp"
#include "runtime/collectives.cuh"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kMaxThreads = kMaxWarps * kWarpThreads;

struct PlannerParams {
  Problem problem;
  Schedule schedule;
  DevicePlan plan;
};

// Lane i keeps the running claim of the i-th costliest class.
static_assert(Claim::kClasses == kWarpThreads);

/// Adds the warp's candidates to their classes, and returns what was there before this lane's.
/// Atomics would do, but those of 64 bits spin in shared memory, and most lanes share a class.
PAGEWARP_DEVICE Claim reserve(const Candidate& candidate, Claim& running) {
  Claim before{};
  const int keeper = candidate.claim.entries > 0 ? Claim::kClasses - 1 - candidate.cost_class : -1;
  for (unsigned waiting = __ballot_sync(kWholeWarp, keeper >= 0); waiting != 0;) {
    const int served = from_lane(keeper, __ffs(waiting) - 1);
    const Sums<Claim> sums = warp_sums(keeper == served ? candidate.claim : Claim{});
    const Claim start = from_lane(running, served);
    if (keeper == served) before = start + sums.before;
    if (lane_index() == served) running = running + sums.total;
    waiting &= __ballot_sync(kWholeWarp, keeper != served);
  }
  return before;
}

__global__ void __launch_bounds__(kMaxThreads)
    plan_tickets(const __grid_constant__ PlannerParams params) {
  __shared__ CtaSums<int64_t> cost;
  __shared__ Claim counts[kMaxWarps][Claim::kClasses];
  const auto& [problem, schedule, plan] = params;
  const int sequences = sequence_count(problem);
  const int warp = warp_index();

  // The attention kernel may set itself up now. Its own wait covers this one.
  ptx::allow_next_grid();
  ptx::wait_for_earlier_grids();

  int64_t batch_cost = 1;
  if (schedule.ticket_pieces > 0) {
    for (int i = schedule.teams + threadIdx.x; i < schedule.merges(); i += blockDim.x) {
      plan.merges[i].pieces = 0;
    }
    batch_cost = cost.over(sequences, [&params](int i) {
      return Survey::of(params.problem, params.schedule, i, 0).cost(params.schedule);
    });
  }

  // Once to count each warp's claims, and again from the starts that the counts give.
  Claim running{};
#pragma unroll 1
  for (bool placing = false;; placing = true) {
    for (int first = warp * kWarpThreads; first < sequences; first += blockDim.x) {
      const int i = first + lane_index();
      Candidate candidate{};
      if (i < sequences) {
        candidate = Candidate::of(problem, schedule, read_sequence(problem, i), batch_cost);
      }
      const Claim before = reserve(candidate, running);
      if (placing) candidate.place(before, plan.entries);
    }
    if (placing) return;

    counts[warp][lane_index()] = running;
    __syncthreads();
    Claim whole_class{};
#pragma unroll 1
    for (int other = 0; other < blockDim.x / kWarpThreads; ++other) {
      if (other == warp) running = whole_class;
      whole_class = whole_class + counts[other][lane_index()];
    }
    const Sums<Claim> classes = warp_sums(whole_class);
    running = running + classes.before;
    if (threadIdx.x == 0) *plan.counters = {.drawn = 0, .tickets = classes.total.tickets};
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    find_start_hints(const __grid_constant__ Problem problem, int32_t* hints) {
  __shared__ CtaSums<int64_t> lengths;
  ptx::wait_for_earlier_grids();

  // Without the padding, of which a plan knows nothing.
  const int sequences = problem.batch;
  const int run = ceil_div(sequences, blockDim.x);
  const Range own{int(threadIdx.x) * run, lesser((threadIdx.x + 1) * run, sequences)};
  const auto length_of = [&](int i) {
    return line_length(problem, hint_schedule(), read_sequence(problem, i));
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

Grid grid_for(const Problem& problem) {
  const int warps = clamped(ceil_div(sequence_count(problem), kWarpThreads), 1, kMaxWarps);
  return {.ctas = 1, .threads = warps * kWarpThreads};
}

}  // namespace

void launch_ticket_planner(const Problem& problem, const Schedule& schedule, const DevicePlan& plan,
                           cudaStream_t stream) {
  PlannerParams params{problem, schedule, plan};
  void* arguments[]{&params};
  launch_dependent(reinterpret_cast<const void*>(plan_tickets), grid_for(problem), arguments,
                   stream);
}

void launch_start_hints(const Problem& problem, int32_t* hints, cudaStream_t stream) {
  Problem copy = problem;
  void* arguments[]{&copy, &hints};
  launch_dependent(reinterpret_cast<const void*>(find_start_hints), grid_for(problem), arguments,
                   stream);
}

}  // namespace pagewarp::gpu
