#include "attention/forward.hpp"

#include <algorithm>
#include <stdexcept>

#include "attention/forward/choice.hpp"
#include "attention/forward/launch.hpp"
#include "attention/merge.hpp"
#include "plan/device_plan.hpp"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu {
namespace {

Hardware checked_hardware(const Launch& launch) {
  const Hardware hardware = hopper_hardware(launch.device);
  if (launch.sm_margin >= hardware.sms) {
    throw std::invalid_argument("sm_margin is " + std::to_string(launch.sm_margin) +
                                "; it must be less than the GPU's " + std::to_string(hardware.sms) +
                                " SMs");
  }
  return hardware;
}

}  // namespace

void find_start_hints(const Problem& problem, int32_t* hints, const Launch& launch) {
  hopper_hardware(launch.device);
  const CurrentDevice current(launch.device);
  launch_start_hints(problem, hints, static_cast<cudaStream_t>(launch.stream));
}

size_t forward_workspace_bytes(const Problem& problem) {
  const Tiling tiling = fwd::plain_tiling(problem);
  size_t state_bytes = 0;
  for_each_pass(problem, tiling.keys, [&](const Problem& pass) {
    state_bytes = std::max(state_bytes, make_schedule(pass, tiling, 1).state_bytes());
  });
  return DevicePlan::bytes(problem, state_bytes);
}

void forward(const Problem& problem, const Launch& launch) {
  const Hardware hardware = checked_hardware(launch);
  const CurrentDevice current(launch.device);
  auto* stream = static_cast<cudaStream_t>(launch.stream);
  const DevicePlan plan = DevicePlan::in(launch.workspace, problem);
  const auto attend = problem.dtype == DType::bfloat16 ? fwd::launch_bfloat16 : fwd::launch_float16;

  for_each_pass(problem, fwd::plain_tiling(problem).keys, [&](const Problem& pass) {
    const fwd::Choice choice = fwd::choose(pass, hardware, launch.sm_margin);
    const Schedule& schedule = choice.schedule;
    if (schedule.route != Route::line) launch_ticket_planner(pass, schedule, plan, stream);
    attend(pass, choice, plan, stream);
    if (schedule.may_split()) launch_merges(pass, schedule, plan, stream);
  });
}

std::string describe_forward(const Problem& problem, const Launch& launch) {
  const Hardware hardware = checked_hardware(launch);
  std::string text;
  for_each_pass(problem, fwd::plain_tiling(problem).keys, [&](const Problem& pass) {
    text += fwd::describe(fwd::choose(pass, hardware, launch.sm_margin));
    if (pass.prefix.is_this_pass) text += " on the shared prefix; then ";
  });
  return text;
}

void copy_to_host(void* host, const void* source, size_t row_bytes, size_t rows,
                  size_t stride_bytes, const Launch& launch) {
  hopper_hardware(launch.device);
  const CurrentDevice current(launch.device);
  auto* stream = static_cast<cudaStream_t>(launch.stream);

  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &capture), "asking about the stream");
  if (capture != cudaStreamCaptureStatusNone) {
    throw std::invalid_argument(
        "validate (or PAGEWARP_VALIDATE) is on while the stream captures a CUDA graph; validation "
        "synchronises, so it needs an eager call");
  }
  check(cudaMemcpy2DAsync(host, row_bytes, source, stride_bytes, row_bytes, rows,
                          cudaMemcpyDeviceToHost, stream),
        "copying indices to validate them");
  check(cudaStreamSynchronize(stream), "waiting for the indices to validate");
}

}  // namespace pagewarp::gpu
