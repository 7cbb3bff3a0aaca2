#include "attention/forward.hpp"

#include <stdexcept>

#include "attention/prefill/choice.hpp"
#include "attention/prefill/launch.hpp"
#include "plan/device_plan.hpp"
#include "runtime/cuda.hpp"

namespace pagewarp::gpu {
namespace {

prefill::Choice choose(const Problem& problem, const Launch& launch) {
  const Hardware hardware = hopper_hardware(launch.device);
  if (launch.sm_margin >= hardware.sms) {
    throw std::invalid_argument("sm_margin is " + std::to_string(launch.sm_margin) +
                                "; it must be less than the GPU's " + std::to_string(hardware.sms) +
                                " SMs");
  }
  return prefill::choose(problem, hardware.sms - launch.sm_margin, hardware.l2_bytes);
}

}  // namespace

size_t forward_workspace_bytes(const Problem& problem) { return DevicePlan::bytes(problem); }

void forward(const Problem& problem, const Launch& launch) {
  const prefill::Choice choice = choose(problem, launch);
  const CurrentDevice current(launch.device);
  auto* stream = static_cast<cudaStream_t>(launch.stream);
  const DevicePlan plan = DevicePlan::in(launch.workspace, problem);

  launch_planner(problem, choice.tiling, plan, stream);
  if (problem.dtype == DType::bfloat16) {
    prefill::launch_bfloat16(problem, choice, plan, stream);
  } else {
    prefill::launch_float16(problem, choice, plan, stream);
  }
}

std::string describe_forward(const Problem& problem, const Launch& launch) {
  return prefill::describe(choose(problem, launch));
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
