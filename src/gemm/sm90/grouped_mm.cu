#include "gemm/sm90/grouped_mm.hpp"
#include "gemm/sm90/launch.hpp"
#include "pagewarp/device/ptx.cuh"
#include "runtime/cuda.hpp"
#include "runtime/sm90/collectives.cuh"

namespace pagewarp::gpu {
namespace {

/// A kernel, since a memset would break the chain of dependent launches (PDL).
__global__ void reset_counter(unsigned long long* counter) {
  ptx::allow_next_grid();
  ptx::wait_for_earlier_grids();
  *counter = 0;
}

constexpr int kNarrowTokens = gemm::kShapes[gemm::kNarrow].tile_tokens;
constexpr int kSurveyThreads = kMaxSummingWarps * kWarpThreads;

/// In place of `reset_counter`, where there may be many idle groups.
__global__ void __launch_bounds__(kSurveyThreads)
    survey_groups(const __grid_constant__ gemm::Problem problem, gemm::DeviceWorkspace* workspace) {
  constexpr int kOwn = gemm::kMostSurveyedGroups / kSurveyThreads;
  __shared__ CtaSums<int> scan;
  ptx::allow_next_grid();
  ptx::wait_for_earlier_grids();

  const int first = threadIdx.x * kOwn;
  const int last = problem.groups;  // The group of the tokens past the last offset.
  const int tokens = problem.ends[last - 1];
  Range own[kOwn];
  int live = 0;
  PAGEWARP_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    // Without a branch, all the loads wait for memory together.
    const auto end_of = [&](int group) {
      const int end = clamped(problem.ends[clamped(group, 0, last - 1)], 0, problem.tokens);
      return group < 0 ? 0 : group < problem.groups ? end : problem.tokens;
    };
    own[i] = {end_of(first + i - 1), end_of(first + i)};
    if (first + i >= problem.group_count()) own[i] = {};
    live += own[i].empty() ? 0 : 1;
  }
  const Sums<int> sums = scan.of(live, last / kOwn + 1);

  gemm::Survey& survey = workspace->survey;
  int index = sums.before;
  PAGEWARP_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    if (!own[i].empty()) survey.entries[index++] = {first + i, own[i]};
  }
  if (threadIdx.x == 0) {
    workspace->fetched = 0;
    survey.count = sums.total;
    survey.are_crowded = tokens > sums.total * kNarrowTokens;
  }
}

}  // namespace

size_t grouped_mm_workspace_bytes() { return gemm::DeviceWorkspace::bytes(); }

void grouped_mm(const gemm::Problem& problem, const Launch& launch) {
  const Hardware hardware = hardware_for(launch);
  const CurrentDevice current(launch.device);
  const int sms = hardware.sms - launch.sm_margin;
  gemm::Call call{.problem = problem,
                  .choice = gemm::choose(problem, sms),
                  .workspace = gemm::DeviceWorkspace::in(launch.workspace),
                  .has_margin = launch.sm_margin > 0,
                  .stream = static_cast<cudaStream_t>(launch.stream)};

  if (call.choice.groups == gemm::Groups::all) {
    launch_dependent(reset_counter, {.ctas = 1, .threads = 1}, call.stream,
                     &call.workspace->fetched);
  } else {
    launch_dependent(survey_groups, {.ctas = 1, .threads = kSurveyThreads}, call.stream, problem,
                     call.workspace);
  }
  const auto multiply =
      problem.dtype == DType::bfloat16 ? gemm::launch_bfloat16 : gemm::launch_float16;
  multiply(call);
  if (call.choice.groups == gemm::Groups::if_sparse) {
    call.choice = gemm::choose_for_crowded(problem, sms);
    multiply(call);
  }
}

}  // namespace pagewarp::gpu
