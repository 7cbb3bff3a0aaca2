// The operators of attention's backward pass. Each takes the forward call's arguments first.
#include "pagewarp/attention_backward.hpp"

#include <torch/headeronly/util/shim_utils.h>

#include <cstdint>
#include <string>
#include <utility>

#include "attention_arguments.hpp"
#include "runtime/argument.hpp"
#include "scratch.hpp"

namespace pagewarp::binding {
namespace {

struct BackwardArguments {
  /// It follows all those of the forward call.
  static constexpr const char* kSchema =
      ", Tensor out, Tensor lse, Tensor? grad_out, Tensor? grad_lse";

  Stack* stack;
  Flex flex;
  AttentionArguments forward{*stack, {.last = Group::uncommon, .flex = flex}};
  TorchTensor out = stack->take_tensor();
  TorchTensor lse = stack->take_tensor();
  TorchTensor grad_out = stack->take_optional_tensor();
  TorchTensor grad_lse = stack->take_optional_tensor();

  AttentionBackwardArgs views() {
    const AttentionCall& call = forward.views();
    AttentionBackwardArgs args{.forward = static_cast<const AttentionArgs&>(call),
                               .grad_out = view_of(grad_out, "grad_out"),
                               .grad_lse = view_of(grad_lse, "grad_lse"),
                               .deterministic = call.deterministic};
    args.forward.out = view_of(out, "out");
    args.forward.lse = view_of(lse, "lse");
    return args;
  }

  /// Nobody chose the layout of `grad_out`, and it is absent if only the LSE was used. That is
  /// settled here because a tracer does not know addresses.
  void make_grad_out_readable(AttentionBackwardArgs& args) {
    if (grad_out && Argument("grad_out", args.grad_out).has_vector_rows()) return;
    args.grad_out = contiguous_like(grad_out ? args.grad_out : args.forward.out);
    TorchTensor readable = allocate(args.grad_out);
    TORCH_ERROR_CODE_CHECK(
        grad_out ? aoti_torch_copy_(readable.get(), grad_out.get(), /*non_blocking=*/0)
                 : aoti_torch_zero_(readable.get()));
    grad_out = std::move(readable);
  }
};

/// Returns the gradients of q, k, v and the sinks. The last has no elements unless it is wanted.
template <Flex kFlex>
void attention_backward_op(Stack& stack) {
  BackwardArguments call{.stack = &stack, .flex = kFlex};
  const bool wants_sinks = stack.take<bool>();
  AttentionBackwardArgs args = call.views();
  const AttentionArgs& forward = args.forward;
  const Device device = forward.q.device;

  // This checks the inputs, so it comes before their shapes size an allocation.
  const Scratch scratch(attention_backward_workspace_bytes(forward), device);
  call.make_grad_out_readable(args);
  TorchTensor grad_q = allocate(args.grad_q = contiguous_like(forward.q));
  TorchTensor grad_k = allocate(args.grad_k = contiguous_like(forward.k));
  TorchTensor grad_v = allocate(args.grad_v = contiguous_like(forward.v));
  TorchTensor grad_sinks = wants_sinks && forward.sinks
                               ? allocate(args.grad_sinks = contiguous_like(forward.sinks))
                               : allocate_nothing(device);

  attention_backward(args, scratch.workspace(), current_stream(device));
  for (TorchTensor* gradient : {&grad_q, &grad_k, &grad_v, &grad_sinks}) {
    stack.give_tensor(std::move(*gradient));
  }
}

/// The C++ call as it is: the caller owns all memory, and nothing is copied.
template <Flex kFlex>
void attention_backward_out_op(Stack& stack) {
  BackwardArguments call{.stack = &stack, .flex = kFlex};
  const TorchTensor grad_q = stack.take_tensor();
  const TorchTensor grad_k = stack.take_tensor();
  const TorchTensor grad_v = stack.take_tensor();
  const TorchTensor grad_sinks = stack.take_optional_tensor();
  const TorchTensor workspace = stack.take_tensor();

  AttentionBackwardArgs args = call.views();
  args.grad_q = view_of(grad_q, "grad_q");
  args.grad_k = view_of(grad_k, "grad_k");
  args.grad_v = view_of(grad_v, "grad_v");
  args.grad_sinks = view_of(grad_sinks, "grad_sinks");

  const Tensor view = view_of(workspace, "workspace");
  const Argument memory("workspace", view);
  memory.require_rank(1, "[elements]");
  memory.require_device_of({"q", args.forward.q});
  memory.require_contiguous_rows();
  const auto bytes = static_cast<size_t>(memory.size(0) * element_bytes(memory.dtype()));
  attention_backward(args, {.data = view.data, .bytes = bytes}, current_stream(view.device));
}

template <Flex kFlex>
void workspace_bytes_op(Stack& stack) {
  AttentionArguments arguments(stack, {.last = Group::uncommon, .flex = kFlex});
  stack.give(static_cast<int64_t>(attention_backward_workspace_bytes(arguments.views())));
}

template <Flex kFlex>
void implement(auto& library) {
  const auto impl = [&](const char* base, auto kernel) {
    library.impl(AttentionArguments::name(base, kFlex).c_str(), kernel);
  };
  impl("attention_backward", boxed<attention_backward_op<kFlex>>);
  impl("attention_backward_out", boxed<attention_backward_out_op<kFlex>>);
  impl("attention_backward_workspace_bytes", boxed<workspace_bytes_op<kFlex>>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) {
  const std::string backward = BackwardArguments::kSchema;
  for (const Flex flex : {Flex::without, Flex::with}) {
    const std::string forward = AttentionArguments::schema({.last = Group::uncommon, .flex = flex});
    const auto def = [&](const char* base, const std::string& rest) {
      library.def(
          AttentionArguments::name(base, flex).append("(").append(forward).append(rest).c_str());
    };
    def("attention_backward", backward + ", bool wants_sinks) -> (Tensor, Tensor, Tensor, Tensor)");
    def("attention_backward_out",
        backward +
            ", Tensor(a!) grad_q, Tensor(b!) grad_k, Tensor(c!) grad_v, Tensor(d!)? grad_sinks, "
            "Tensor(w!) workspace) -> ()");
    def("attention_backward_workspace_bytes", ") -> int");
  }
}

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  implement<Flex::without>(library);
  implement<Flex::with>(library);
}

}  // namespace pagewarp::binding
