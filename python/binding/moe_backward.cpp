// The operators that train the expert layer. Each takes the arguments of `moe` first.
#include "pagewarp/moe_backward.hpp"

#include <array>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include "moe_arguments.hpp"
#include "runtime/argument.hpp"

namespace pagewarp::binding {
namespace {

/// Call it before the inputs' shapes size an allocation.
void check_inputs(const MoeArgs& args) { moe_workspace_bytes(args); }

/// Returns the result and the pre-activation.
void moe_for_backward_op(Stack& stack) {
  LayerArguments call{.stack = &stack};
  MoeArgs args = call.views();
  check_inputs(args);
  const Device device = args.x.device;
  const int64_t routes = args.ids.shape[0] * args.ids.shape[1];
  args.preactivation =
      Tensor::contiguous(nullptr, args.x.dtype, device, {routes, args.gate_up.data.shape[1]});
  TorchTensor preactivation = allocate(args.preactivation);
  TorchTensor out = allocate(args.out = contiguous_like(args.x));
  const Scratch scratch(moe_workspace_bytes(args), device);
  moe(args, scratch.workspace(), current_stream(device));
  stack.give_tensor(std::move(out));
  stack.give_tensor(std::move(preactivation));
}

/// Nobody chose the layout of `grad_out`. It is settled here because a tracer does not know
/// addresses.
Tensor readable_view_of(TorchTensor& grad_out) {
  Tensor view = view_of(grad_out, "grad_out");
  const Argument given("grad_out", view);
  if (!given.has_vector_rows() || given.byte_stride(0) > std::numeric_limits<uint32_t>::max()) {
    view = contiguous_like(view);
    copy_to_layout(grad_out, view);
  }
  return view;
}

/// Returns the gradients in the order of the `wants_` flags. One that is not wanted, or whose
/// tensor is absent, has no elements.
void moe_backward_op(Stack& stack) {
  constexpr int kGradients = 6;
  LayerArguments call{.stack = &stack};
  const TorchTensor preactivation = stack.take_tensor();
  TorchTensor grad_out = stack.take_tensor();
  std::array<bool, kGradients> wanted{};
  for (bool& wants : wanted) wants = stack.take<bool>();

  MoeBackwardArgs args{.forward = call.views()};
  MoeArgs& forward = args.forward;
  forward.preactivation = view_of(preactivation, "preactivation");
  check_inputs(forward);
  args.grad_out = readable_view_of(grad_out);

  const Device device = forward.x.device;
  const std::array<std::pair<Tensor*, const Tensor*>, kGradients> pairs{{
      {&args.grad_x, &forward.x},
      {&args.grad_gate_up, &forward.gate_up.data},
      {&args.grad_down, &forward.down.data},
      {&args.grad_weights, &forward.weights},
      {&args.grad_gate_up_bias, &forward.gate_up_bias},
      {&args.grad_down_bias, &forward.down_bias},
  }};
  std::array<TorchTensor, kGradients> gradients;
  for (int i = 0; i < kGradients; ++i) {
    const auto [gradient, primal] = pairs[i];
    gradients[i] = wanted[i] && *primal ? allocate(*gradient = contiguous_like(*primal))
                                        : allocate_nothing(device);
  }

  const Scratch scratch(moe_backward_workspace_bytes(args), device);
  moe_backward(args, scratch.workspace(), current_stream(device));
  for (TorchTensor& gradient : gradients) stack.give_tensor(std::move(gradient));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) {
  const std::string schema = LayerArguments::kSchema;
  library.def(("moe_for_backward(" + schema + ") -> (Tensor, Tensor)").c_str());
  library.def(("moe_backward(" + schema +
               ", Tensor preactivation, Tensor grad_out, bool wants_x, bool wants_gate_up, "
               "bool wants_down, bool wants_weights, bool wants_gate_up_bias, "
               "bool wants_down_bias) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("moe_for_backward", boxed<moe_for_backward_op>);
  library.impl("moe_backward", boxed<moe_backward_op>);
}

}  // namespace pagewarp::binding
