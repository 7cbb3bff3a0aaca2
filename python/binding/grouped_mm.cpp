// The operators behind `pagewarp.grouped_mm`.
#include "pagewarp/grouped_mm.hpp"

#include <torch/headeronly/util/shim_utils.h>

#include <string>
#include <utility>

#include "api/grouped_problem.hpp"
#include "api/matrix_argument.hpp"
#include "scratch.hpp"
#include "stack.hpp"

namespace pagewarp::binding {
namespace {

/// What every operator starts with. The members take them from the stack in this order.
struct ProductArguments {
  static constexpr const char* kSchema =
      "Tensor a, Tensor b, Tensor? offs, Tensor? bias, int activation, int sm_margin, "
      "bool validate";

  Stack* stack;
  TorchTensor a = stack->take_tensor();
  TorchTensor b = stack->take_tensor();
  TorchTensor offs = stack->take_optional_tensor();
  TorchTensor bias = stack->take_optional_tensor();
  int64_t activation = stack->take<int64_t>();
  int64_t sm_margin = stack->take<int64_t>();
  bool validate = stack->take<bool>();

  GroupedMmArgs views() {
    return {.a = view_of(a, "a"),
            .b = view_of(b, "b"),
            .offs = gapless_view_of(offs, "offs"),
            .bias = view_of(bias, "bias"),
            .activation = Activation{saturated(activation)},
            .sm_margin = saturated(sm_margin),
            .validate = validate};
  }
};

void run(const GroupedMmArgs& args) {
  const Device device = args.a.device;
  const Scratch scratch(grouped_mm_workspace_bytes(device), device);
  grouped_mm(args, scratch.workspace(), current_stream(device));
}

TorchTensor product(GroupedMmArgs args, bool float32_out) {
  // This checks the inputs, so it comes before their shapes size an allocation.
  args.out = grouped_result_layout(args, float32_out ? DType::float32 : args.a.dtype);
  TorchTensor out = allocate(args.out);
  run(args);
  return out;
}

void grouped_mm_op(Stack& stack) {
  ProductArguments call{.stack = &stack};
  const bool float32_out = stack.take<bool>();
  stack.give_tensor(product(call.views(), float32_out));
}

void grouped_mm_out_op(Stack& stack) {
  ProductArguments call{.stack = &stack};
  const TorchTensor out = stack.take_tensor();
  const bool accumulate = stack.take<bool>();
  GroupedMmArgs args = call.views();
  args.out = view_of(out, "out");
  args.accumulate = accumulate;
  run(args);
}

/// Replaces matrices that the product cannot read by a copy that it can.
void give_operand_layout(TorchTensor& matrices, Tensor& view) {
  if ((view.rank != 2 && view.rank != 3) || has_operand_layout({"matrices", view})) return;
  view = with_aligned_rows(view);
  TorchTensor copy = allocate(view);
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), matrices.get(), /*non_blocking=*/0));
  matrices = std::move(copy);
}

/// `any_layout` is for gradients, whose layout nobody chose. It is settled here because a tracer
/// does not know their addresses.
void tracked_grouped_mm_op(Stack& stack) {
  ProductArguments call{.stack = &stack};
  const bool float32_out = stack.take<bool>();
  const bool any_layout = stack.take<bool>();
  GroupedMmArgs args = call.views();
  if (any_layout) {
    give_operand_layout(call.a, args.a);
    give_operand_layout(call.b, args.b);
  }
  stack.give_tensor(product(args, float32_out));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) {
  const auto def = [&](const std::string& name, const char* rest) {
    library.def((name + "(" + ProductArguments::kSchema + rest).c_str());
  };
  def("grouped_mm", ", bool float32_out) -> Tensor");
  def("grouped_mm_out", ", Tensor(o!) out, bool accumulate) -> ()");
  def("tracked_grouped_mm", ", bool float32_out, bool any_layout) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("grouped_mm", boxed<grouped_mm_op>);
  library.impl("grouped_mm_out", boxed<grouped_mm_out_op>);
  library.impl("tracked_grouped_mm", boxed<tracked_grouped_mm_op>);
}

}  // namespace pagewarp::binding
