#include "moe/problem/backward_arguments.hpp"

#include "moe/problem/arguments.hpp"
#include "moe/problem/layouts.hpp"
#include "runtime/argument.hpp"
#include "runtime/refuse.hpp"

namespace pagewarp::experts {
namespace {

/// `primal` has passed the forward call's checks, so its rank is 2 or 3.
void require_like(const Argument& gradient, const Argument& primal, const char* axes) {
  if (!primal) {
    refuse(gradient.name(), " is given; expected none, since the forward call has no ",
           primal.name());
  }
  if (primal.rank() == 2) {
    gradient.require_shape({primal.size(0), primal.size(1)}, axes);
  } else {
    gradient.require_shape({primal.size(0), primal.size(1), primal.size(2)}, axes);
  }
  gradient.require_dtype_of(primal);
  gradient.require_device_of(primal);
}

MatrixGradients matrix_gradients(const Argument& gradient, const Argument& primal,
                                 const char* axes) {
  if (!gradient) return {};
  require_like(gradient, primal, axes);
  gradient.require_vector_rows();
  gradient.require_no_overlap();
  return {.data = gradient.data<char>(),
          .expert_stride = expert_stride_of(gradient),
          .row_stride = gradient.byte_stride(1)};
}

void* contiguous_gradient(const Argument& gradient, const Argument& primal, const char* axes) {
  if (!gradient) return nullptr;
  require_like(gradient, primal, axes);
  gradient.require_addressable();
  require_contiguous_from(gradient, 0);
  return gradient.data<void>();
}

}  // namespace

BackwardProblem make_backward_problem(const MoeBackwardArgs& args) {
  const MoeArgs& forward = args.forward;
  BackwardProblem problem{.forward = make_problem_without_out(forward)};
  require_trainable(forward);
  if (!forward.preactivation) {
    refuse("preactivation is absent; expected the one that the forward call wrote");
  }

  const Argument x("x", forward.x);
  const Argument grad_out("grad_out", args.grad_out);
  require_like(grad_out, x, "[tokens, H], as x");
  problem.d_out = gathered_rows(grad_out);
  if (const Argument grad_x{"grad_x", args.grad_x}) problem.d_x = written_rows(grad_x, x);

  problem.d_gate_up = matrix_gradients({"grad_gate_up", args.grad_gate_up},
                                       {"gate_up", forward.gate_up.data}, "[E, 2 I, H]");
  problem.d_down =
      matrix_gradients({"grad_down", args.grad_down}, {"down", forward.down.data}, "[E, H, I]");
  problem.d_weights = contiguous_gradient({"grad_weights", args.grad_weights},
                                          {"weights", forward.weights}, "[tokens, k]");
  problem.d_gate_up_bias = contiguous_gradient({"grad_gate_up_bias", args.grad_gate_up_bias},
                                               {"gate_up_bias", forward.gate_up_bias}, "[E, 2 I]");
  problem.d_down_bias = contiguous_gradient({"grad_down_bias", args.grad_down_bias},
                                            {"down_bias", forward.down_bias}, "[E, H]");
  return problem;
}

}  // namespace pagewarp::experts
