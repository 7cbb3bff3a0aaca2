// The operators behind `pagewarp.grouped_mm` with FP8 or 4-bit weights.
#include "pagewarp/grouped_mm_packed.hpp"

#include <string>
#include <utility>

#include "moe/problem/product_arguments.hpp"
#include "scratch.hpp"
#include "stack.hpp"

namespace pagewarp::binding {
namespace {

/// What both operators start with. The members take them from the stack in this order.
struct PackedArguments {
  static constexpr const char* kSchema =
      "Tensor a, Tensor b, Tensor? scale, int format, bool interleaved, int features, "
      "Tensor offs, Tensor? bias, int activation, int sm_margin, bool validate";

  Stack* stack;
  TorchTensor a = stack->take_tensor();
  TorchTensor b = stack->take_tensor();
  TorchTensor scale = stack->take_optional_tensor();
  WeightFormat format{saturated(stack->take<int64_t>())};
  bool interleaved = stack->take<bool>();
  int32_t features = saturated(stack->take<int64_t>());
  TorchTensor offs = stack->take_tensor();
  TorchTensor bias = stack->take_optional_tensor();
  Activation activation{saturated(stack->take<int64_t>())};
  int32_t sm_margin = saturated(stack->take<int64_t>());
  bool validate = stack->take<bool>();

  PackedMmArgs views() {
    return {.a = view_of(a, "a"),
            .b = {.format = format,
                  .data = view_of(b, "b"),
                  .scale = view_of(scale, "b.scale"),
                  .interleaved = interleaved},
            .features = features,
            .offs = gapless_view_of(offs, "offs"),
            .bias = view_of(bias, "bias"),
            .activation = activation,
            .sm_margin = sm_margin,
            .validate = validate};
  }
};

/// Allocates the result if `out` is null.
void run(PackedArguments& call, TorchTensor& out) {
  PackedMmArgs args = call.views();
  const Device device = args.a.device;
  // This checks the inputs, so it comes before their shapes size the result.
  const Scratch scratch(grouped_mm_packed_workspace_bytes(args), device);
  if (out) {
    args.out = view_of(out, "out");
  } else {
    args.out = Tensor::contiguous(nullptr, DType::bfloat16, device,
                                  {args.a.shape[0], experts::result_width(args)});
    out = allocate(args.out);
  }
  grouped_mm_packed(args, scratch.workspace(), current_stream(device));
}

void grouped_mm_packed_op(Stack& stack) {
  PackedArguments call{.stack = &stack};
  TorchTensor out;
  run(call, out);
  stack.give_tensor(std::move(out));
}

void grouped_mm_packed_out_op(Stack& stack) {
  PackedArguments call{.stack = &stack};
  TorchTensor out = stack.take_tensor();
  run(call, out);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) {
  const std::string schema = PackedArguments::kSchema;
  library.def(("grouped_mm_packed(" + schema + ") -> Tensor").c_str());
  library.def(("grouped_mm_packed_out(" + schema + ", Tensor(o!) out) -> ()").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("grouped_mm_packed", boxed<grouped_mm_packed_op>);
  library.impl("grouped_mm_packed_out", boxed<grouped_mm_packed_out_op>);
}

}  // namespace pagewarp::binding
