// The operators behind `pagewarp.moe` and `pagewarp.pack_experts`.
#include "pagewarp/moe.hpp"

#include <string>
#include <utility>

#include "moe_arguments.hpp"
#include "scratch.hpp"
#include "stack.hpp"

namespace pagewarp::binding {
namespace {

void moe_op(Stack& stack) {
  LayerArguments call{.stack = &stack};
  MoeArgs args = call.views();
  // This checks the inputs, so it comes before their shapes size the result.
  const Scratch scratch(moe_workspace_bytes(args), args.x.device);
  args.out = contiguous_like(args.x);
  TorchTensor out = allocate(args.out);
  moe(args, scratch.workspace(), current_stream(args.x.device));
  stack.give_tensor(std::move(out));
}

void moe_out_op(Stack& stack) {
  LayerArguments call{.stack = &stack};
  const TorchTensor out = stack.take_tensor();
  MoeArgs args = call.views();
  args.out = view_of(out, "out");
  const Scratch scratch(moe_workspace_bytes(args), args.x.device);
  moe(args, scratch.workspace(), current_stream(args.x.device));
}

void pack_experts_op(Stack& stack) {
  const TorchTensor data = stack.take_tensor();
  const TorchTensor scale = stack.take_tensor();
  const WeightFormat format{saturated(stack.take<int64_t>())};
  const bool interleaved = stack.take<bool>();
  PackArgs args{.format = format,
                .data = view_of(data, "data"),
                .scale = view_of(scale, "scale"),
                .interleaved = interleaved};
  args.packed = packed_layout(args);
  TorchTensor packed = allocate(args.packed);
  pack_experts(args, current_stream(args.data.device));
  stack.give_tensor(std::move(packed));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(pagewarp, library) {
  const std::string schema = LayerArguments::kSchema;
  library.def(("moe(" + schema + ") -> Tensor").c_str());
  library.def(("moe_out(" + schema + ", Tensor(o!) out) -> ()").c_str());
  library.def("pack_experts(Tensor data, Tensor scale, int format, bool interleaved) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(pagewarp, CompositeExplicitAutograd, library) {
  library.impl("moe", boxed<moe_op>);
  library.impl("moe_out", boxed<moe_out_op>);
  library.impl("pack_experts", boxed<pack_experts_op>);
}

}  // namespace pagewarp::binding
