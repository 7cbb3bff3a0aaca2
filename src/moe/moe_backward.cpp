// The expert layer's backward pass: check the call, then hand it to the back end of its device.
#include "pagewarp/moe_backward.hpp"

#include <cstring>

#include "moe/cpu/backward.hpp"
#include "moe/problem/backward_arguments.hpp"
#include "moe/sm90/moe.hpp"
#include "runtime/argument.hpp"

namespace pagewarp {
namespace {

bool has_work(const MoeBackwardArgs& args) {
  return args.forward.x.shape[0] > 0 &&
         (args.grad_x || args.grad_gate_up || args.grad_down || args.grad_weights ||
          args.grad_gate_up_bias || args.grad_down_bias);
}

size_t workspace_bytes(const MoeBackwardArgs& args, const experts::BackwardProblem& problem) {
  const bool needs_any = args.forward.x.device != kCpu && has_work(args);
  return needs_any ? gpu::moe_backward_workspace_bytes(problem) : 0;
}

/// Of a stack of matrices or of biases, whose rows are contiguous.
void zero_gradient(const Argument& gradient, const gpu::Launch& launch) {
  const size_t row_bytes = gradient.size(-1) * element_bytes(gradient.dtype());
  const size_t stride = gradient.byte_stride(-2);
  int64_t stacked = gradient.rank() == 3 ? gradient.size(0) : 1;
  size_t rows = gradient.size(-2);
  if (stacked > 1 && gradient.stride(0) == gradient.size(1) * gradient.stride(1)) {
    rows *= stacked;
    stacked = 1;
  }
  for (int64_t i = 0; i < stacked; ++i) {
    char* first = gradient.data<char>() + i * gradient.byte_stride(0);
    if (launch.device == kCpu) {
      for (size_t row = 0; row < rows; ++row) std::memset(first + row * stride, 0, row_bytes);
    } else {
      gpu::zero_rows(first, row_bytes, rows, stride, launch);
    }
  }
}

}  // namespace

size_t moe_backward_workspace_bytes(const MoeBackwardArgs& args) {
  return workspace_bytes(args, experts::make_backward_problem(args));
}

void moe_backward(const MoeBackwardArgs& args, Workspace workspace, void* stream) {
  const experts::BackwardProblem problem = experts::make_backward_problem(args);
  require_workspace(workspace, workspace_bytes(args, problem));
  const gpu::Launch launch{.device = args.forward.x.device,
                           .stream = stream,
                           .workspace = workspace.data,
                           .sm_margin = args.forward.sm_margin};
  if (!has_work(args)) {
    for (const Tensor* gradient :
         {&args.grad_gate_up, &args.grad_down, &args.grad_gate_up_bias, &args.grad_down_bias}) {
      if (*gradient) zero_gradient({"a gradient", *gradient}, launch);
    }
  } else if (launch.device == kCpu) {
    cpu::moe_backward(problem, cpu::best_instruction_set());
  } else {
    gpu::moe_backward(problem, launch);
  }
}

}  // namespace pagewarp
