#include "attention/sm90/forward.hpp"

#include "attention/sm90/choice.hpp"
#include "attention/sm90/common/split_merge.hpp"
#include "attention/sm90/decode/launch.hpp"
#include "attention/sm90/general/launch.hpp"
#include "attention/sm90/planner/device_plan.hpp"
#include "attention/sm90/short/launch.hpp"
#include "attention/sm90/single/launch.hpp"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu {
namespace {

void attend(const fwd::Call& call, const CacheWrite& write) {
  using namespace fwd;
  const bool decodes = call.choice.kernel == Kernel::decode;
  const Cascade cascade = cascade_for(call.problem, call.choice);
  if (call.choice.kernel == Kernel::single) {
    single::launch(call, write);
  } else if (call.problem.fp8_cache && !call.problem.is_latent()) {
    decodes ? decode::launch_float8(call, cascade) : general::launch_float8(call);
  } else if (call.problem.is_flex()) {
    call.problem.dtype == DType::bfloat16 ? general::launch_flex_bfloat16(call)
                                          : general::launch_flex_float16(call);
  } else if (call.problem.dtype == DType::bfloat16) {
    decodes ? decode::launch_bfloat16(call, cascade) : general::launch_bfloat16(call);
  } else {
    decodes ? decode::launch_float16(call, cascade) : general::launch_float16(call);
  }
}

}  // namespace

void find_start_hints(const Problem& problem, int32_t* hints, const Launch& launch) {
  hopper_hardware(launch.device);
  const CurrentDevice current(launch.device);
  launch_start_hints(problem, hints, static_cast<cudaStream_t>(launch.stream));
}

void find_prefixes(const Problem& problem, PrefixTree* tree, const Launch& launch) {
  hopper_hardware(launch.device);
  const CurrentDevice current(launch.device);
  launch_prefix_finder(problem, tree, static_cast<cudaStream_t>(launch.stream));
}

size_t forward_workspace_bytes(const Problem& problem) {
  return DevicePlan::bytes(problem, fwd::most_state_bytes(problem), fwd::list_capacity(problem));
}

void forward(const Problem& problem, const Launch& launch, const CacheWrite& write) {
  const Hardware hardware = hardware_for(launch);
  const CurrentDevice current(launch.device);
  auto* stream = static_cast<cudaStream_t>(launch.stream);
  const DevicePlan plan = DevicePlan::in(launch.workspace, problem, fwd::list_capacity(problem));

  for_each_pass(problem, fwd::prefix_block_keys(problem), [&](const Problem& pass) {
    const fwd::Choice choice = fwd::choose(pass, hardware, launch.sm_margin, submission_to(stream));
    if (choice.kernel == fwd::Kernel::short_seq) {
      short_seq::launch_forward(pass, choice.sms, stream);
      return;
    }
    const Schedule& schedule = choice.schedule;
    if (schedule.route != Route::stream_k) launch_queue_planner(pass, schedule, plan, stream);
    const fwd::Call call{pass, choice, plan, stream};
    attend(call, write);
    if (schedule.may_split() && choice.merger == fwd::Merger::kernel) launch_merges(call);
  });
}

std::string describe_forward(const Problem& problem, const Launch& launch) {
  const Hardware hardware = hardware_for(launch);
  std::string text;
  for_each_pass(problem, fwd::prefix_block_keys(problem), [&](const Problem& pass) {
    const fwd::Choice choice = fwd::choose(pass, hardware, launch.sm_margin, Submission::eager);
    text += fwd::describe(choice);
    if (fwd::cascade_for(pass, choice).tree != nullptr) text += ", with shared prefixes";
    if (pass.prefix.is_this_pass) text += " on the shared prefix; then ";
  });
  return text;
}

}  // namespace pagewarp::gpu
