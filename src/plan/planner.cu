// The kernels that plan. Each is one CTA, with a thread for each sequence.
#include "pagewarp/device/ptx.cuh"
#include "plan/device_plan.hpp"
#include "plan/start_hints.hpp"
#include "plan/survey.hpp"
#include "plan/ticket_sort.cuh"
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

__global__ void __launch_bounds__(kMaxThreads)
    plan_tickets(const __grid_constant__ PlannerParams params) {
  __shared__ CtaSums<int64_t> cost;
  const auto& [problem, schedule, plan] = params;
  const int sequences = sequence_count(problem);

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

  const auto candidate_of = [&params, batch_cost](int i) {
    return Candidate::of(params.problem, params.schedule, read_sequence(params.problem, i),
                         batch_cost);
  };
  sort_into_plan<kMaxWarps>(sequences, candidate_of, plan.entries, plan.counters->tickets);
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
